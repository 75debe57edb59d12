"""`quantize`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.eight_bits import FP8, assert_equal, eight_bits, rounded
from support.harness import (
    normal,
    skip_auto,
    wide,
)

import jax_cudnn_ops as jco


@skip_auto
def test_quantize_rounds_ties_to_even_and_saturates(implementation):
    x = np.array([0.5, 1.5, -2.5, 126.5, 127.5, -128.5, 1e30, np.inf, -np.inf, np.nan], "f")
    expected = np.array([0, 2, -2, 126, 127, -128, 127, 127, -128, 0], "int8")
    assert_equal(jco.quantize(x, 1), expected)
    assert_equal(jco.quantize(np.array([0, 1, -1], "f"), 0), np.array([0, 127, -128], "int8"))


def test_a_scale_that_is_no_power_of_two_keeps_the_ties():
    """XLA would multiply by the constant's reciprocal."""
    ties = np.arange(-128, 127, dtype="f") + 0.5
    scales = np.arange(1, 200, dtype="f")[:, None]
    found = jax.jit(lambda x: jco.quantize(x, scales))(ties * scales)
    assert_equal(found, np.broadcast_to(np.rint(ties), found.shape).astype("int8"))


def test_tiny_operands_keep_their_quotient_and_their_sign():
    x = np.arange(-128, 127, dtype="f") + 0.48
    assert_equal(jco.quantize(x * np.float32(1e-37), 1e-37), np.rint(x).astype("int8"))
    assert np.signbit(wide(jco.quantize(-0.0, 1, FP8)))


def test_a_quotient_near_a_tie_rounds_as_in_numpy():
    scales = np.random.default_rng(0).uniform(1e-3, 3, (100, 1)).astype("f")
    x = (np.arange(-128, 127, dtype="f") + 0.5) * scales
    found = jax.jit(lambda x: jco.quantize(x, scales))(x)
    assert_equal(found, np.rint(x / scales).astype("int8"))


@skip_auto
def test_quantize_to_fp8_rounds_once_at_every_tie(implementation):
    values = np.arange(127, dtype="uint8").view(FP8).astype("f")
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, *(np.nextafter(ties, np.float32(to)) for to in (0, 999))])
    x = np.concatenate([x, -x, [464, 480, 1e30, np.inf, -np.inf, np.nan]], dtype="f")
    found = jax.jit(lambda x: jco.quantize(x, 1, FP8).astype("f"))(x)
    assert_equal(wide(found), rounded(x, FP8))


@eight_bits
@pytest.mark.parametrize("scale", [(), (8,), (2, 1, 1), (2, 5, 8)], ids=str)
@pytest.mark.parametrize("given_as", ["bfloat16", "int32", FP8])
def test_quantize_takes_any_real_array_and_broadcasts(narrow, scale, given_as, implementation):
    x = (9 * normal((2, 5, 8))).astype(given_as)
    scale = 2.0 ** np.random.default_rng(0).integers(-4, 3, scale)
    found = jax.jit(partial(jco.quantize, dtype=narrow))(x, scale)
    assert found.dtype == narrow
    assert_equal(wide(found), rounded(wide(x) / scale, narrow))


def test_a_python_scale_is_not_rounded_to_the_dtype_of_x():
    assert jco.quantize(jnp.bfloat16(101), 1 / 1.2525) == 127  # 1.25 would give 126.


@skip_auto
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 0)], ids=str)
def test_quantize_under_vmap(in_axes, implementation):
    pairs = list(zip((normal((3, 3, 8)), np.array([0.5, 0.25, 0.125], "f")), in_axes, strict=True))
    inputs = [a[0] if axis is None else a for a, axis in pairs]
    items = [[a[0] if axis is None else a.take(i, axis) for a, axis in pairs] for i in range(3)]
    found = jax.jit(jax.vmap(jco.quantize, in_axes))(*inputs)
    assert_equal(wide(found), np.stack([rounded(x / scale, "int8") for x, scale in items]))


@skip_auto
def test_the_gradient_of_quantize(implementation):
    def total(x, dtype):
        return jco.quantize(x, 0.5, dtype).astype("f").sum()

    x = np.array([1e-4, 0.3, -224, 1000], "f")
    assert_equal(jax.grad(total)(x, FP8), np.array([2, 2, 2, 0], "f"))
    assert_equal(jax.grad(total)(x, "int8"), 0 * np.abs(x))


@pytest.mark.parametrize("scale", [0.5, 2.0**-80])
def test_what_saturates_gives_the_scale_no_gradient(scale, implementation):
    x = np.array([3 * scale, 3e38, np.inf, -np.inf], "f")
    found = jax.grad(lambda scale: jco.quantize(x, scale, FP8).astype("f").sum())(scale)
    assert found == -3 / scale
