"""The CTC loss against Optax and known values, and on labels and lengths that are wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from contract.test_values import check_row
from hypothesis import given
from hypothesis import strategies as st
from support import alignments, oracles
from support.harness import (
    REFERENCE,
    TOLERANCES,
    assert_close,
    launches,
    lower_for_cuda,
    normal,
    on_gpu,
    targets,
    wide,
)
from support.rows import BY_NAME

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import kernels

NATIVE = on_gpu("native")  # Each shape compiles three kernels.
everywhere = pytest.mark.parametrize("implementation", [REFERENCE, "cudnn", NATIVE], indirect=True)
on_kernels = pytest.mark.parametrize("implementation", ["cudnn", NATIVE], indirect=True)
SMALL = (3, 7, 4)  # With two labels in each row. The tests share its programs.


def paddings(lengths, size):
    return np.float32(np.arange(size) >= np.array(lengths)[:, None])


@partial(jax.jit, static_argnames=["f", "blank_id"])
def step(logits, *rest, f=jco.ctc_loss, blank_id=0, **options):
    losses, pullback = jax.vjp(lambda x: f(x, *rest, blank_id=blank_id, **options), logits)
    return losses, *pullback(jnp.ones_like(losses))


def losses_and_gradient(*arguments, **options):
    return jax.device_get(step(*arguments, **options))


def in_optax(logits, gaps, labels, ends, blank_id=0):
    """The losses and the gradient, in float64."""
    arguments = np.maximum(wide(logits), -1e7), wide(gaps), labels, wide(ends)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return losses_and_gradient(
            *arguments, f=optax.ctc_loss, blank_id=blank_id, log_epsilon=-1e9
        )


def check_against_optax(logits, *rest, blank_id=0, tolerance=2e-5):
    losses, gradient = losses_and_gradient(logits, *rest, blank_id=blank_id)
    expected = in_optax(logits, *rest, blank_id)
    assert (losses.dtype, gradient.dtype) == (jnp.promote_types(logits.dtype, "f"), logits.dtype)
    assert_close(losses, expected[0])
    np.testing.assert_allclose(wide(gradient), expected[1], atol=tolerance)


def unpadded(label):
    """The other arguments for `SMALL` logits."""
    return np.zeros(SMALL[:2], bool), np.array([label] * 3), np.zeros((3, 2), "f")


def uniform(frames, label, impossible_loss=1e5):
    """One row of equal logits. Short ones are padded to one shape, and share a program."""
    size, length = max(frames, 4), max(len(label), 2)
    labels = np.array([[*label, 0, 0][:length]])
    rest = paddings([frames], size), labels, paddings([len(label)], length)
    losses, gradient = losses_and_gradient(
        np.zeros((1, size, 3), "f"), *rest, impossible_loss=impossible_loss
    )
    return losses[0], gradient[0]


@everywhere
def test_known_values(implementation):
    loss, gradient = uniform(2, [1])
    assert_close(loss, np.log(3))
    assert_close(gradient[:2], [[0, -1 / 3, 1 / 3]] * 2)
    assert not gradient[2:].any()
    assert_close(uniform(3, [1, 1])[0], 3 * np.log(3))
    assert_close(uniform(2, [])[0], 2 * np.log(3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "loss"), [(255, 176.188), (256, 178.535), (257, 180.911), (300, 329.584)]
)
def test_labels_around_cudnns_two_algorithms(length, loss, cudnn):
    assert_close(uniform(300, np.arange(length) % 2 + 1)[0], loss)


@everywhere
@pytest.mark.parametrize("impossible_loss", [1e5, 0.0, np.inf])
def test_no_alignment_fits(impossible_loss, implementation):
    loss, gradient = uniform(2, [1, 1], impossible_loss=impossible_loss)
    assert loss == impossible_loss
    assert not gradient.any()


@everywhere
def test_wrong_labels_and_lengths_spoil_only_their_rows(implementation):
    logits = normal((9, 6, 4))
    labels = np.array([[1, 2, 3]] * 9)
    labels[1:5, 1] = [4, -1, 0, 2**32 + 2]
    labels[5, 2] = 10**9  # In padding, so harmless.
    frames, counts = [6, 6, 6, 6, 6, 10**6, 2, -3, 0], [3, 3, 3, 3, 3, 2, 10**6, 1, -1]

    def total(logits):
        gaps, ends = jco.lengths_to_paddings(frames, 6), jco.lengths_to_paddings(counts, 3)
        losses = jco.ctc_loss(logits, gaps, labels, ends)
        return losses.sum(), losses

    gradient, losses = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(logits))
    good = np.array([0, 5])
    expected = in_optax(logits[good], np.zeros((2, 6)), labels[good], paddings([3, 2], 3))
    np.testing.assert_allclose(
        losses, [expected[0][0], *[np.nan] * 4, expected[0][1], 1e5, 1e5, 0], 1e-5
    )
    np.testing.assert_allclose(gradient[good], expected[1], atol=2e-5)
    assert not np.delete(gradient, good, 0).any()


@everywhere
def test_padded_frames_lie_anywhere_and_hold_anything(implementation):
    logits, gaps = normal(SMALL), np.array([[1, 0, 0, 1, 0, 0, 1], [0] * 7, [1] * 6 + [0]], bool)
    rest = gaps, np.array([[1, 1], [3, 2], [2, 0]]), paddings([2, 2, 1], 2)
    check_against_optax(logits, *rest)
    clean = losses_and_gradient(logits, *rest)
    spoilt = losses_and_gradient(np.where(gaps[..., None], np.float32("nan"), logits), *rest)
    assert_close(spoilt, clean)
    assert not spoilt[1][gaps].any()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "uint8"])
def test_labels_and_paddings_of_any_type(dtype):
    logits, rest = normal((1, 4, 3)), ([[0, 0, 0, 1]], [[1, 2, 0]], [[0, 0, 1]])
    expected = [oracles.ctc(wide(logits[0, :3]), [1, 2], 0)]
    rest = [np.array(x, dtype) for x in rest]
    assert_close(jax.jit(lambda: jco.ctc_loss(logits, *(x.tolist() for x in rest)))(), expected)
    assert_close(jax.jit(jco.ctc_loss)(logits, *rest), expected)


def test_labels_that_are_not_whole():
    """In padding they are harmless. Elsewhere a known one is an error, and a traced one invalid."""
    logits, frames = np.zeros((4, 2, 3), "f"), np.zeros((4, 2))
    labels, ends = np.float32([[1, 1.5], [1, np.nan], [1, np.inf], [1, 2]]), np.tile([0, 1], (4, 1))
    assert_close(
        jax.jit(lambda: jco.ctc_loss(logits, frames, labels, ends))(), np.full(4, np.log(3))
    )
    with pytest.raises(ValueError, match=r"whole numbers, got 1\.5"):
        jco.ctc_loss(logits, frames, jnp.asarray(labels), 0 * ends)
    losses, gradient = losses_and_gradient(logits, frames, labels, 0 * ends)
    assert_close(losses, [np.nan, np.nan, np.nan, np.log(9)])
    assert not gradient[:3].any()


def test_lengths_of_any_type():
    def count(lengths, size=4):
        return np.sum(wide(jco.lengths_to_paddings(lengths, size)) == 0, -1).tolist()

    assert count([2.0, 1e30, -1e30]) == count([2, 2**32 + 1, -(2**32) + 1]) == [2, 4, 0]
    assert count(np.array([255], "bfloat16"), 300) == [255]
    traced = jax.jit(partial(jco.lengths_to_paddings, size=4))
    for dtype in ("float32", "bfloat16"):
        lengths = np.array([2, 2.5, 1e30, np.inf, -np.inf, np.nan], dtype)
        np.testing.assert_array_equal(traced(lengths) == 0, np.arange(4) < wide(lengths)[:, None])


@everywhere
def test_a_nan_logit_shows_in_its_row(implementation):
    logits = normal(SMALL)
    logits[0, 1, 1] = logits[1, 2, 3] = np.nan  # A class in the label, and one that is not.
    losses, _ = losses_and_gradient(logits, *unpadded([1, 2]))
    assert np.isnan(losses).tolist() == [True, True, False]


@everywhere
def test_a_frame_with_no_softmax_shows_in_its_row(implementation):
    logits = normal(SMALL)
    logits[0, 1, 3], logits[1, 2] = np.inf, -np.inf
    losses, gradient = losses_and_gradient(logits, *unpadded([1, 2]))
    assert np.isnan(losses).tolist() == [True, True, False]
    assert np.isfinite(gradient[2]).all()


@on_kernels
@pytest.mark.parametrize("scale", [10, 30, 300])
@pytest.mark.parametrize("length", [3, on_gpu(260)])
def test_confident_logits(scale, length, implementation):
    """The probabilities underflow in float32, which is where cuDNN works."""
    logits = normal((4, 12, 6)) * np.float32([scale, scale, scale, 1])[:, None, None]
    labels = np.random.default_rng(0).integers(1, 6, (4, length))
    check_against_optax(
        logits,
        paddings([12, 9, 12, 12], 12),
        labels,
        paddings([3, 2, 0, 3], length),
        tolerance=2e-4,
    )


@everywhere
def test_masked_classes_and_certain_labels(implementation):
    paths = np.pad([[1, 0, 2], [1, 1, 1], [1, 0, 2]], [(0, 0), (0, 4)])
    logits = np.where(np.eye(4)[paths], 0, -np.inf).astype("f")
    logits[2, 1, 1] = 0
    losses, gradient = losses_and_gradient(logits, *unpadded([1, 2]))
    np.testing.assert_allclose(losses, [0, 1e5, 0], atol=1e-6)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)
    assert (losses >= 0).all()


@on_kernels
@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("classes", [on_gpu(2), 7, on_gpu(300)])
@given(st.integers(0, 2**16))
def test_any_labels_and_lengths(classes, seed):
    batch, frames = 5, 20
    rng = np.random.default_rng(seed)
    blank, length = classes // 2, frames // 2 + 1
    labels = (blank + rng.integers(1, classes, (batch, length))) % classes
    frame_counts = rng.integers(1, frames + 1, batch)
    rest = (
        paddings(frame_counts, frames),
        labels,
        paddings(rng.integers(0, (frame_counts + 3) // 2), length),
    )
    check_against_optax(
        normal((batch, frames, classes), seed=seed), *rest, blank_id=blank, tolerance=2e-4
    )


@on_kernels
@pytest.mark.parametrize("dtype", ["bfloat16", on_gpu("float16")])
def test_16_bit_logits_give_a_float32_loss(dtype, implementation):
    check_against_optax(normal(SMALL, dtype), *unpadded([3, 3]), tolerance=4e-3)


@everywhere
def test_empty_axes(implementation):
    for batch, frames, expected in [(0, 3, []), (2, 0, [1e5, 0])]:
        rest = np.zeros((batch, frames)), np.ones((batch, 1), int), np.arange(batch)[:, None]
        losses, gradient = losses_and_gradient(np.zeros((batch, frames, 3), "f"), *rest)
        assert_close(losses, np.array(expected))
        assert gradient.shape == (batch, frames, 3)
    assert jax.jit(lambda x: jco.ctc_loss(x, [[0, 0, 0]], [[0]], [[1]]))(normal((1, 3, 1))) == 0


@pytest.mark.gpu
@on_kernels
def test_batch_of_65536(implementation):
    labels = np.arange(65_536)[:, None] % 2 + 1
    check_against_optax(normal((65_536, 2, 3)), np.zeros((65_536, 2)), labels, 0 * labels)


@pytest.mark.gpu
def test_cudnns_longest_label(cudnn):
    labels = np.random.default_rng(0).integers(1, 3000, (2, 2047))
    rest = paddings([2100, 500], 2100), labels, paddings([2047, 300], 2047)
    check_against_optax(normal((2, 2100, 3000)), *rest, tolerance=5e-2)  # Losses near 2e4.


@pytest.mark.parametrize(
    ("length", "deterministic", "limit"),
    [
        (2047, False, None),
        (2048, False, "up to 2047"),
        (255, True, None),
        (256, True, "deterministic"),
    ],
)
def test_cudnns_limits(length, deterministic, limit):
    shapes = [((1, 5, 3), "f"), ((1, 5), "f"), ((1, length), "i"), ((1, length), "f")]
    types = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    with jco.options(implementation="cudnn", deterministic=deterministic):
        if limit:
            with pytest.raises(jco.UnsupportedError, match=limit):
                jax.eval_shape(jco.ctc_loss, *types)
        else:
            text = lower_for_cuda(partial(step), *types)
            assert targets(text) == ["cudnn_ctc_v1", "native_kernel_v1"]
            assert "stablehlo.while" not in text, "nothing waits for the device"
            assert "stablehlo.case" not in text


def check_ragged(shape, length, dtype="float32", blank=0):
    """Optax gets each row's live labels first, and no junk."""
    logits, gaps, labels, ends = problem = alignments.problem(shape, length, dtype, blank)
    losses, gradient = losses_and_gradient(*problem, blank_id=blank)
    first = np.arange(len(ends))[:, None], np.argsort(ends, 1, kind="stable")
    expected = in_optax(
        np.nan_to_num(wide(logits)), gaps, labels[first].clip(0), ends[first], blank
    )
    assert (losses.dtype, gradient.dtype) == (jnp.promote_types(dtype, "f"), dtype)
    assert_close(losses, expected[0])
    tolerance = max(TOLERANCES[gradient.dtype.name], 1e-10)
    np.testing.assert_allclose(wide(gradient), expected[1], atol=tolerance)
    np.testing.assert_array_equal(gradient, losses_and_gradient(*problem, blank_id=blank)[1])


def test_our_kernels_on_many_labels_and_classes(native):
    """There are two tiles of labels, and two bands of classes."""
    check_ragged((3, 50, 1030), 35, blank=1029)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "length"),
    [((3, 1, 2), 1), ((5, 96, 2), 31), ((4, 64, 5001), 32), ((3, 900, 32), 400)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"], indirect=True)
def test_our_kernels_in_each_type(shape, length, dtype, native):
    check_ragged(shape, length, dtype, blank=1)


@pytest.mark.gpu
def test_our_kernels_keep_their_digits_past_cudnns_limits(native):
    check_ragged((2, 3500, 40), 2100)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [-1e9, np.finfo("f").min])
def test_large_finite_masks(mask, native):
    """The second row must take a masked class once. Only one path does no worse than that."""
    logits = np.where(np.eye(3)[[[1, 0, 2], [1, 0, 0]]], 0, mask).astype("f")
    logits[1, 2, 2] = mask / 2
    rest = np.zeros((2, 3)), np.array([[1, 2]] * 2), np.zeros((2, 2))
    losses, gradient = losses_and_gradient(logits, *rest)
    expected = np.zeros(logits.shape)
    expected[1, 2] = [1, 0, -1] if mask == -1e9 else 0
    np.testing.assert_allclose(losses, [0, 5e8 if mask == -1e9 else 1e5], 1e-6, 1e-6)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@pytest.mark.gpu
def test_against_pytorch(torch, native):
    logits, labels = normal((3, 120, 20)), np.random.default_rng(0).integers(1, 20, (3, 50))
    frames, counts = [120, 7, 64], [50, 3, 0]
    tensor = torch.tensor(wide(logits), requires_grad=True)
    arguments = tensor.log_softmax(2).transpose(0, 1), torch.tensor(labels), frames, counts
    expected = torch.nn.functional.ctc_loss(*arguments, reduction="none")
    expected.sum().backward()
    losses, gradient = losses_and_gradient(
        logits, paddings(frames, 120), labels, paddings(counts, 50)
    )
    assert_close(losses, expected.detach().numpy())
    np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=1e-5)


def test_auto_takes_three_launches_and_no_loop():
    shapes = [((4, 6000, 30), "f"), ((4, 6000), "f"), ((4, 5000), "i"), ((4, 5000), "f")]
    with jco.options(deterministic=True):
        text = lower_for_cuda(partial(step), *(jax.ShapeDtypeStruct(*s) for s in shapes))
    names = [launch["name"].removeprefix("ctc_") for launch in launches(text)]
    assert (names, "stablehlo.while" in text) == (["emissions", "lattice", "gradient"], False)


@pytest.mark.cpu
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("shape", "length", "taken"),
    [
        ((1, 30_000, 32), 10_000, "native"),
        ((1, 30_000, 32), 20_000, "xla"),
        ((256, 30_000, 32), 20_000, "native"),
        ((1, 20, 200_000), 4, "xla"),
        ((1, 200, 200_000), 4, "native"),
    ],
    ids=str,
)
def test_auto_leaves_a_few_huge_rows_to_xla(shape, length, taken):
    shapes = shape, shape[:2], (shape[0], length), (shape[0], length)
    types = [jax.ShapeDtypeStruct(s, t) for s, t in zip(shapes, "ffif", strict=True)]
    for f in (jco.ctc_loss, jco.ctc_align):
        assert [entry.implementation for entry in jco.explain(f, *types)] == [taken]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["ctc_loss-blank_2-native", "transducer_loss", "ctc_greedy_decode"]
)
def test_64_bit_indices(name, native, monkeypatch):
    monkeypatch.setattr(kernels, "_NARROW_INDICES", 0)
    jax.clear_caches()
    row = BY_NAME[name]
    assert "using Index = long long" in lower_for_cuda(row.call, *row.inputs())
    check_row(row, "float32")
    jax.clear_caches()
