"""The CTC loss against Optax and known values, and on labels and lengths that are wrong."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, lower_for_cuda, normal, skip_auto, targets, wide

import jax_cudnn_ops as jco

paddings = jco.lengths_to_paddings


@partial(jax.jit, static_argnames=["f", "blank_id"])
def losses_and_gradient(logits, *rest, f=jco.ctc_loss, blank_id=0, **options):
    losses, pullback = jax.vjp(lambda x: f(x, *rest, blank_id=blank_id, **options), logits)
    return losses, *pullback(jnp.ones_like(losses))


def check_against_optax(logits, *rest, blank_id=0, tolerance=2e-5):
    losses, gradient = losses_and_gradient(logits, *rest, blank_id=blank_id)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        floats = [np.maximum(wide(logits), -1e7), wide(rest[0]), np.asarray(rest[1]), wide(rest[2])]
        expected = losses_and_gradient(
            *floats, f=optax.ctc_loss, blank_id=blank_id, log_epsilon=-1e9
        )
        expected = jax.device_get(expected)
    assert (losses.dtype, gradient.dtype) == (np.float32, logits.dtype)
    assert_close(losses, expected[0])
    np.testing.assert_allclose(wide(gradient), expected[1], atol=tolerance)


def uniform(frames, label, valid_frames=None, **options):
    labels = np.array([label], int)
    gaps = paddings([frames if valid_frames is None else valid_frames], frames)
    losses, gradient = losses_and_gradient(
        np.zeros((1, frames, 3), "f"), gaps, labels, 0 * labels, **options
    )
    return losses[0], gradient[0]


@skip_auto
def test_known_values(implementation):
    loss, gradient = uniform(4, [1], valid_frames=2)
    assert_close(loss, np.log(3))
    assert_close(gradient[:2], [[0, -1 / 3, 1 / 3]] * 2)
    assert not gradient[2:].any()
    assert_close(uniform(3, [1, 1])[0], 3 * np.log(3))
    assert_close(uniform(2, [])[0], 2 * np.log(3))


@skip_auto
@pytest.mark.parametrize(
    ("length", "loss"), [(255, 176.188), (256, 178.535), (257, 180.911), (300, 329.584)]
)
def test_labels_around_cudnns_two_algorithms(length, loss, implementation):
    assert_close(uniform(300, np.arange(length) % 2 + 1)[0], loss)


@skip_auto
@pytest.mark.parametrize("impossible_loss", [1e5, 0.0, np.inf])
def test_no_alignment_fits(impossible_loss, implementation):
    loss, gradient = uniform(2, [1, 1], impossible_loss=impossible_loss)
    assert loss == impossible_loss
    assert not gradient.any()


@skip_auto
def test_wrong_labels_and_lengths_spoil_only_their_rows(implementation):
    logits = normal((9, 6, 4))
    labels = np.array([[1, 2, 3]] * 9)
    labels[1:5, 1] = [4, -1, 0, 2**32 + 2]
    labels[5, 2] = 10**9  # In padding, so harmless.
    frames, counts = [6, 6, 6, 6, 6, 10**6, 2, -3, 0], [3, 3, 3, 3, 3, 2, 10**6, 1, -1]

    def total(logits):
        losses = jco.ctc_loss(logits, paddings(frames, 6), labels, paddings(counts, 3))
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(logits)
    good = np.array([0, 5])
    expected = losses_and_gradient(
        logits[good], np.zeros((2, 6)), labels[good], paddings([3, 2], 3)
    )
    np.testing.assert_allclose(
        losses, [expected[0][0], *[np.nan] * 4, expected[0][1], 1e5, 1e5, 0], 1e-5
    )
    np.testing.assert_allclose(gradient[good], expected[1], atol=2e-5)
    assert not np.delete(gradient, good, 0).any()


@skip_auto
def test_padded_frames_lie_anywhere_and_hold_anything(implementation):
    logits, gaps = (
        normal((3, 7, 4)),
        np.array([[1, 0, 0, 1, 0, 0, 1], [0] * 7, [1] * 6 + [0]], bool),
    )
    rest = gaps, np.array([[1, 1], [3, 2], [2, 0]]), paddings([2, 2, 1], 2)
    check_against_optax(logits, *rest)
    clean = losses_and_gradient(logits, *rest)
    spoilt = losses_and_gradient(np.where(gaps[..., None], np.float32("nan"), logits), *rest)
    assert_close(spoilt, clean)
    assert not spoilt[1][gaps].any()


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "uint8"])
def test_labels_and_paddings_of_any_type(dtype):
    logits, rest = normal((1, 4, 3)), ([[0, 0, 0, 1]], [[1, 2, 0]], [[0, 0, 1]])
    expected = jax.jit(optax.ctc_loss)(logits, *map(np.array, rest))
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
        return (paddings(lengths, size) == 0).sum(-1).tolist()

    assert count([2.0, 1e30, -1e30]) == count([2, 2**32 + 1, -(2**32) + 1]) == [2, 4, 0]
    assert count(np.array([255], "bfloat16"), 300) == [255]
    traced = jax.jit(partial(paddings, size=4))
    for dtype in ("float32", "bfloat16"):
        lengths = np.array([2, 2.5, 1e30, np.inf, -np.inf, np.nan], dtype)
        np.testing.assert_array_equal(traced(lengths) == 0, np.arange(4) < wide(lengths)[:, None])


@skip_auto
def test_a_nan_logit_shows_in_its_row(implementation):
    logits = normal((3, 4, 5))
    logits[0, 1, 1] = logits[1, 2, 4] = np.nan  # A class in the label, and one that is not.
    losses = jco.ctc_loss(logits, np.zeros((3, 4)), np.ones((3, 1), int), np.zeros((3, 1)))
    assert np.isnan(losses).tolist() == [True, True, False]


@pytest.mark.parametrize("scale", [10, 30, 300])
@pytest.mark.parametrize("length", [3, 260])
def test_confident_logits(scale, length, cudnn):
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


@skip_auto
def test_masked_classes_and_certain_labels(implementation):
    logits = np.where(np.eye(3)[[[1, 0, 2], [1, 1, 1], [1, 0, 2]]], np.float32(0), -np.inf).astype(
        "f"
    )
    logits[2, 1, 1] = 0
    losses, gradient = losses_and_gradient(
        logits, np.zeros((3, 3)), np.array([[1, 2]] * 3), np.zeros((3, 2))
    )
    np.testing.assert_allclose(losses, [0, 1e5, 0], atol=1e-6)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)
    assert (losses >= 0).all()


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("classes", [2, 7, 300])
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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_logits_give_a_float32_loss(dtype, cudnn):
    rest = np.zeros((2, 9)), np.array([[1, 2], [3, 3]]), np.zeros((2, 2))
    check_against_optax(normal((2, 9, 4), dtype), *rest, tolerance=4e-3)


@skip_auto
def test_empty_axes(implementation):
    for batch, frames, expected in [(0, 3, []), (2, 0, [1e5, 0])]:
        rest = np.zeros((batch, frames)), np.ones((batch, 1), int), np.arange(batch)[:, None]
        losses, gradient = losses_and_gradient(np.zeros((batch, frames, 3), "f"), *rest)
        assert_close(losses, np.array(expected))
        assert gradient.shape == (batch, frames, 3)
    assert jco.ctc_loss(normal((1, 3, 1)), [[0, 0, 0]], [[0]], [[1]]) == 0


def test_batch_of_65536(cudnn):
    labels = np.arange(65_536)[:, None] % 2 + 1
    check_against_optax(normal((65_536, 2, 3)), np.zeros((65_536, 2)), labels, 0 * labels)


@pytest.mark.gpu
def test_the_longest_label(cudnn):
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
def test_limits(length, deterministic, limit):
    shapes = [((1, 5, 3), "f"), ((1, 5), "f"), ((1, length), "i"), ((1, length), "f")]
    types = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    with jco.options(deterministic=deterministic):
        text = lower_for_cuda(partial(losses_and_gradient), *types)
        assert targets(text) == ([] if limit else ["cudnn_ctc_v1", "native_kernel_v1"])
        if limit:
            with pytest.raises(jco.UnsupportedError, match=limit):
                jax.eval_shape(partial(jco.ctc_loss, implementation="cudnn"), *types)
        else:
            assert "while" not in text, "nothing waits for the device"
            assert "stablehlo.case" not in text
