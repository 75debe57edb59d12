"""Forced alignment and greedy decoding, against searches of all paths and torchaudio."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import alignments
from support.harness import assert_close, normal, wide, without_cudnn

import jax_cudnn_ops as jco

SMALL = (6, 6, 4)  # The tests share its kernels.
align = jax.jit(jco.ctc_align, static_argnames="blank_id")
decode = jax.jit(jco.ctc_greedy_decode, static_argnames="blank_id")


def check_alignment(logits, gaps, labels, ends, blank=0):
    """Each path spells its label, has its score, and is as likely as the best."""
    paths, scores = jax.device_get(align(logits, gaps, labels, ends, blank_id=blank))
    assert (paths.dtype, scores.dtype) == (np.int32, jnp.promote_types(logits.dtype, "f"))
    assert (paths[gaps] == blank).all()
    for b, score in enumerate(scores):
        x, path, label = logits[b, ~gaps[b]], paths[b, ~gaps[b]], labels[b, ~ends[b]]
        best = alignments.best_score(x, label, blank)
        assert_close(score, best)
        assert alignments.spelling(path, blank) == (label.tolist() if best > -np.inf else [])
        assert best == -np.inf or alignments.path_score(x, path) == pytest.approx(best, 1e-7)


def check_decoding(logits, gaps, blank=0):
    labels, ends = jax.device_get(decode(logits, gaps, blank_id=blank))
    assert (labels.dtype, ends.dtype) == (np.int32, np.float32)
    for x, gap, label, end in zip(wide(logits), gaps, labels, ends, strict=True):
        expected = alignments.spelling(x[~gap].argmax(1), blank)
        assert label.tolist() == expected + [0] * (len(x) - len(expected))
        assert end.tolist() == [0] * len(expected) + [1] * (len(x) - len(expected))


@without_cudnn
@pytest.mark.usefixtures("implementation")
@given(st.integers(0, 2**16))
def test_the_best_of_all_paths(seed):
    problem = alignments.problem(SMALL, 3, seed=seed)
    for x, gaps, label, ends, path, score in zip(
        *problem, *jax.device_get(align(*problem)), strict=True
    ):
        expected = alignments.best_of_all_paths(x[~gaps], label[~ends], 0)
        assert path[~gaps].tolist() == list(expected[0])
        assert not path[gaps].any()
        assert_close(score, np.float64(expected[1]))


@without_cudnn
def test_ties_and_rows_that_are_wrong(implementation):
    """Of equally likely paths, the one that moves on soonest is taken."""
    logits, labels = np.zeros(SMALL, "f"), np.array([[1, 1, 2]] * 6)
    gaps, ends = np.zeros(SMALL[:2], bool), np.zeros(labels.shape, bool)
    labels[1:3, 2] = [4, 0]
    gaps[3, 3:], logits[4, :, 2], logits[5, 1, 3] = True, -np.inf, np.nan
    paths, scores = align(logits, gaps, labels, ends)
    assert paths.tolist() == [[1, 0, 1, 2, 0, 0]] + [[0] * 6] * 5
    assert_close(scores, [-6 * np.log(4), np.nan, np.nan, -np.inf, -np.inf, np.nan])


def test_the_score_has_the_gradient_of_its_path(native):
    logits, gaps, labels, ends = alignments.problem(SMALL, 3)
    gaps[0, 2:] = True  # Too few frames.

    def total(logits):
        paths, scores = jco.ctc_align(logits, gaps, labels, ends)
        return scores.sum(), (paths, scores)

    gradient, (paths, scores) = jax.jit(jax.grad(total, has_aux=True))(logits)
    counts = ~gaps & np.isfinite(scores)[:, None]
    expected = np.eye(4)[paths] - np.exp(alignments.log_softmax(logits))
    assert_close(gradient, np.where(counts[..., None], expected, 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "length"), [((3, 1, 2), 1), ((4, 64, 5001), 40), ((3, 4000, 29), 1500)], ids=str
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"], indirect=True)
def test_shapes_and_types(shape, length, dtype, native):
    logits, gaps, *rest = alignments.problem(shape, length, dtype, blank=1)
    check_alignment(logits, gaps, *rest, blank=1)
    check_decoding(logits, gaps, blank=1)


@pytest.mark.gpu
def test_against_torchaudio(torch, native):
    functional = pytest.importorskip("torchaudio.functional")
    logits, gaps, labels, ends = alignments.problem((1, 200, 30), 70)
    tensors = torch.tensor(logits).log_softmax(2), torch.tensor(labels, dtype=torch.int32)
    expected, scores = functional.forced_align(*tensors)
    path, score = align(logits, gaps, labels, ends)
    np.testing.assert_array_equal(path, expected.numpy())
    assert_close(score, scores.sum(1).numpy())


def test_a_known_decoding():
    labels, ends = decode(np.eye(3)[[[1, 1, 0, 1, 2, 2]]], np.zeros((1, 6)))
    assert (labels.tolist(), ends.tolist()) == ([[1, 1, 2, 0, 0, 0]], [[0, 0, 0, 1, 1, 1]])


@without_cudnn
@pytest.mark.usefixtures("implementation")
@given(st.integers(0, 2**16))
def test_decoding_skips_gaps_and_takes_the_first_of_a_tie(seed):
    logits, gaps, *_ = alignments.problem((5, 9, 70), 1, seed=seed)
    logits = logits.round()
    logits[0, 0], logits[0, 1, [9, 40]], logits[0, 2:5, 7] = -np.inf, np.nan, np.inf
    check_decoding(logits, gaps, blank=7)


@pytest.mark.gpu
def test_a_decoding_aligns_to_the_best_classes(native):
    logits, gaps = normal(SMALL), np.zeros(SMALL[:2])

    def realigned(logits, gaps):
        return jco.ctc_align(logits, gaps, *jco.ctc_greedy_decode(logits, gaps))[0]

    mapped = jax.jit(jax.vmap(realigned, (1, None)))(np.stack([logits, -logits], 1), gaps)
    np.testing.assert_array_equal(mapped, [logits.argmax(2), logits.argmin(2)])


@pytest.mark.gpu
def test_empty_axes(native):
    for batch, frames, length, expected in [
        (0, 2, 1, []),
        (2, 0, 1, [-np.inf, 0]),
        (1, 2, 0, [-2]),
    ]:
        logits = np.zeros((batch, frames, 2), "f") + np.float32([0, np.log(np.e - 1)])
        gaps, labels = np.zeros((batch, frames)), np.ones((batch, length), int)
        paths, scores = align(logits, gaps, labels, np.indices(labels.shape)[0])
        assert_close([paths, scores], [gaps, np.array(expected)])
        assert decode(logits, gaps)[0].shape == gaps.shape


@pytest.mark.every_case
@pytest.mark.parametrize(
    "f",
    [partial(jco.ctc_align, labels=[[1]], label_paddings=[[0]]), partial(jco.ctc_greedy_decode)],
)
def test_errors_name_the_op(f):
    name = f.func.__name__
    with pytest.raises(ValueError, match=f"{name}: logits must have shape"):
        f(np.zeros((2, 3)), [[0, 0]])
    with pytest.raises(ValueError, match=f"{name}: logit_paddings must have shape"):
        f(np.zeros((1, 2, 3)), [2])
    with pytest.raises(ValueError, match=f"{name}: blank_id must be one of the 3 classes"):
        f(np.zeros((1, 2, 3)), [[0, 0]], blank_id=3)


@pytest.mark.cpu
def test_every_size_may_be_symbolic():
    shapes = jax.export.symbolic_args_specs(
        problem := alignments.problem(SMALL, 3), ["b, t, v + 1", "b, t", "b, u", "b, u"]
    )
    f = jax.jit(lambda *xs: (*jco.ctc_align(*xs), *jco.ctc_greedy_decode(*xs[:2])))
    expected = *align(*problem), *decode(*problem[:2])
    assert_close(jax.export.export(f)(*shapes).call(*problem), expected)
