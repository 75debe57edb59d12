"""The transducer's loss against sums over all paths and torchaudio, and on rows that are wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import alignments
from support.harness import (
    TOLERANCES,
    assert_close,
    launches,
    lower_for_cuda,
    normal,
    wide,
    without_cudnn,
)

import jax_cudnn_ops as jco

SMALL = (6, 5, 4, 6)  # The tests share its kernels.


@partial(jax.jit, static_argnames="blank_id")
def step(logits, *rest, blank_id=0):
    """Row `b` has the cotangent `1 / (b + 1)`."""
    losses, pullback = jax.vjp(lambda x: jco.transducer_loss(x, *rest, blank_id=blank_id), logits)
    return losses, *pullback(1 / jnp.arange(1, len(logits) + 1, dtype=losses.dtype))


def losses_and_gradient(*arguments, **options):
    return jax.device_get(step(*arguments, **options))


def check(logits, gaps, labels, label_gaps, blank=0, tolerance=None):
    found = losses_and_gradient(logits, gaps, labels, label_gaps, blank_id=blank)
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for b, label in enumerate(row[~ends] for row, ends in zip(labels, label_gaps, strict=True)):
        live = b, ~gaps[b], slice(len(label) + 1)
        losses[b], slopes = alignments.transducer(logits[live], label, blank)
        gradient[live] = slopes / (b + 1)
    assert [x.dtype for x in found] == [jnp.promote_types(logits.dtype, "f"), logits.dtype]
    assert_close(found[0], losses)
    tolerance = tolerance or max(TOLERANCES[logits.dtype.name] / 2, 1e-10)
    np.testing.assert_allclose(wide(found[1]), gradient, atol=tolerance)
    assert not wide(found[1])[np.isnan(wide(logits))].any()


def test_a_known_value():
    """Two paths each emit a label and two blanks."""
    loss = jax.jit(lambda x: jco.transducer_loss(x, [[0, 0]], [[1]], [[0]]))(np.zeros((1, 2, 2, 3)))
    assert_close(loss, [np.log(27 / 2)])


@without_cudnn
@pytest.mark.usefixtures("implementation")
@given(st.integers(0, 2**16))
def test_gaps_lie_anywhere_and_hold_anything(seed):
    logits, gaps, labels, ends = problem = alignments.problem(SMALL, 3, seed=seed)
    check(*problem)
    expected = [
        alignments.transducer_over_all_paths(x[~gap, : sum(~end) + 1], label[~end], 0)
        for x, gap, label, end in zip(logits, gaps, labels, ends, strict=True)
    ]
    assert_close(losses_and_gradient(*problem)[0], expected)


@without_cudnn
def test_wrong_rows_spoil_only_themselves(implementation):
    logits, labels = normal(SMALL), np.array([[1, 2, 2]] * 6)
    gaps, ends = np.zeros(SMALL[:2], bool), np.zeros(labels.shape, bool)
    clean = losses_and_gradient(logits, gaps, labels, ends)
    labels[1:4, 1] = [6, -(2**31), 0]
    gaps[4:], ends[5] = True, True
    losses, gradient = losses_and_gradient(logits, gaps, labels, ends)
    np.testing.assert_array_equal(losses, [clean[0][0], *[np.nan] * 3, 1e5, 0])
    np.testing.assert_array_equal(gradient[0], clean[1][0])
    assert not gradient[1:].any()


@without_cudnn
def test_logits_that_are_not_finite(implementation):
    logits, labels = normal(SMALL), np.array([[1, 2, 2]] * 6)
    gaps, ends = np.zeros(SMALL[:2], bool), np.zeros(labels.shape, bool)
    logits[0, 2, 1, 5], logits[1, 0, 3, 1] = np.nan, np.inf
    logits[2, ..., 2] = -np.inf  # No path is left.
    logits[3, 1:, :, 1] = logits[4, :2, :3, 0] = logits[5, ..., 3:] = -np.inf
    losses, gradient = losses_and_gradient(logits, gaps, labels, ends)
    expected = [alignments.transducer_over_all_paths(x, labels[0], 0) for x in logits[3:]]
    assert_close(losses, [np.nan, np.nan, 1e5, *expected])
    assert np.isnan(gradient).any((1, 2, 3)).tolist() == [True] * 2 + [False] * 4
    assert not gradient[2].any()


@pytest.mark.parametrize(("scale", "offset"), [(30, 0), (300, 0), (1, 1e4), (1e8, 0)])
def test_extreme_logits(scale, offset, native):
    logits, *rest = alignments.problem(SMALL, 3)
    logits = np.float32(scale * logits + offset)
    if scale < 1e8:
        check(logits, *rest, tolerance=1e-4)
    else:  # Past the oracle's digits. One path has all the weight.
        gradient = losses_and_gradient(logits, *rest)[1][0]
        np.testing.assert_allclose(gradient, gradient.round(), atol=1e-6)
        assert 0 < gradient.clip(0).sum() <= 5 + 3


def test_a_row_wider_than_a_block(native):
    check(*alignments.problem((2, 3, 401, 3), 400, blank=2), blank=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(3, 1, 2, 2), (5, 40, 33, 29), (3, 9, 64, 1024), (2, 5, 3, 5001), (2, 20, 1000, 8)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"], indirect=True)
def test_shapes_and_types(shape, dtype, native):
    blank = shape[3] - 1
    check(*alignments.problem(shape, shape[2] - 1, dtype, blank), blank=blank)


@pytest.mark.gpu
def test_long_rows_keep_their_digits_and_their_bits(native):
    problem = alignments.problem((3, 2000, 301, 16), 300)
    check(*problem, tolerance=2e-5)
    np.testing.assert_array_equal(*(losses_and_gradient(*problem)[1] for _ in range(2)))


@pytest.mark.gpu
def test_against_torchaudio(torch, native):
    functional = pytest.importorskip("torchaudio.functional")
    logits, labels = normal((3, 30, 41, 20)), np.random.default_rng(0).integers(0, 19, (3, 40))
    frames, counts = [30, 1, 17], [40, 9, 0]
    tensor = torch.tensor(logits, requires_grad=True)
    rest = (torch.tensor(x, dtype=torch.int32) for x in (labels, frames, counts))
    expected = functional.rnnt_loss(tensor, *rest, blank=-1, reduction="none")
    (expected / torch.arange(1, 4)).sum().backward()
    gaps, ends = jco.lengths_to_paddings(frames, 30), jco.lengths_to_paddings(counts, 40)
    losses, gradient = losses_and_gradient(logits, gaps, labels, ends, blank_id=-1)
    assert_close(losses, expected.detach().numpy())
    np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=2e-4)


@pytest.mark.gpu
def test_over_2_to_the_31_logits(native):
    """All rows are alike, and the last lies past what 32 bits can index."""
    row = normal((1, 64, 33, 2048), "bfloat16")
    rest = np.zeros((1, 64)), np.arange(1, 33)[None], np.zeros((1, 32))

    @jax.jit
    def first_and_last(*arguments):
        tiled = (jnp.repeat(x, 500, 0) for x in arguments)
        gradient = jax.grad(lambda *xs: jco.transducer_loss(*xs).sum())(*tiled)
        return gradient[0], gradient[-1]

    first, last = map(wide, first_and_last(row, *rest))
    np.testing.assert_array_equal(first, last)
    np.testing.assert_allclose(last, alignments.transducer(row[0], rest[1][0], 0)[1], atol=8e-3)


@pytest.mark.gpu
def test_empty_axes(native):
    for batch, frames, length, expected in [(0, 2, 1, []), (2, 0, 1, [1e5, 0]), (1, 2, 0, [2])]:
        logits = np.zeros((batch, frames, length + 1, 3), "f") + np.float32(
            [0, -99, np.log(np.e - 1)]
        )
        labels, ends = np.ones((batch, length), int), np.indices((batch, length))[0]
        losses, gradient = losses_and_gradient(logits, np.zeros((batch, frames)), labels, ends)
        assert_close(losses, np.array(expected))
        assert gradient.shape == logits.shape


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 2, 3), r"must have shape \(batch, frames, labels \+ 1, classes\), got \(1, 2, 3\)"),
        ((1, 2, 1, 3), r"must have 2 places on axis 2 to match labels \(1, 1\)"),
        ((1, 3, 2, 3), r"logit_paddings must have shape \(1, 3\)"),
    ],
)
def test_wrong_shapes(shape, message):
    with pytest.raises(ValueError, match=f"transducer_loss: .*{message}"):
        jco.transducer_loss(np.zeros(shape), [[0, 0]], [[1]], [[0]])


def test_a_step_is_three_launches_and_no_loop():
    text = lower_for_cuda(partial(step), *alignments.problem((4, 50, 9, 8), 8))
    names = [launch["name"].removeprefix("transducer_") for launch in launches(text)]
    assert (names, "stablehlo.while" in text) == (["emissions", "lattice", "gradient"], False)


@pytest.mark.cpu
def test_every_size_may_be_symbolic():
    shapes = jax.export.symbolic_args_specs(
        problem := alignments.problem(SMALL, 3), ["b, t, u + 1, v + 1", "b, t", "b, u", "b, u"]
    )
    f = jax.export.export(jax.jit(jco.transducer_loss))(*shapes).call
    assert_close(f(*problem), losses_and_gradient(*problem)[0])
