"""Arithmetic and activations at special values, and under any broadcast."""

from functools import partial

import hypothesis.extra.numpy as hnp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import (
    assert_close,
    lower_for_cuda,
    normal,
    value_and_pullback,
    wide,
    wide_dtypes,
)
from support.rows.pointwise import ACTIVATIONS, BINARIES, NOT_IN_FLOAT64
from support.strategies import dtypes, shapes

import jax_cudnn_ops as jco

nan, inf = np.nan, np.inf
SPECIAL = [nan, inf, -inf, 0, -0.0, 6, 1e-6, -1e-6, 1e-3, -1e-3, 20, -20, 60, -60, -5, 1e4]
SPECIAL += [3, -3, -2.4, -2.6, -9, 1, -1, 100]
JAX_ACTIVATIONS = {
    "clipped_relu": jax.nn.relu6,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "sqrt": jnp.sqrt,
    "complement": lambda x: 1 - x,
}


@wide_dtypes
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_at_special_values(kind, dtype, implementation):
    if dtype == "float64" and kind in NOT_IN_FLOAT64 and implementation == "cudnn":
        pytest.skip("cuDNN has no routine")
    x, dy = np.array(SPECIAL, dtype), np.ones(len(SPECIAL), dtype)
    y, (dx,) = jax.jit(partial(value_and_pullback, partial(jco.activation, kind=kind)))([x], dy)
    reference = JAX_ACTIVATIONS.get(kind) or getattr(jax.nn, kind)
    expected, (expected_dx,) = jax.jit(partial(value_and_pullback, reference))([x], dy)
    # Small results must keep their digits: a softplus of 0 would be no scale to divide by.
    np.testing.assert_allclose(y, expected, rtol=2e-5, atol=1e-6 if kind == "gelu" else 0)
    np.testing.assert_allclose(dx, expected_dx, rtol=2e-5, atol=2e-6)


def test_other_names_and_a_leaky_slope(implementation):
    x = np.float32([-2, 0, 1, 7] * 2)
    assert_close(jco.activation(x, "relu6"), jax.nn.relu6(x))
    assert_close(jco.band_bias(x, 0 * x, activation="swish"), jax.nn.swish(x))
    y, (dx,) = value_and_pullback(partial(jco.activation, kind="leaky_relu", coef=-3), [x], x + 1)
    assert_close([y, dx], [[6, 0, 1, 7] * 2, [3, 1, 2, 8] * 2])
    with pytest.raises(ValueError, match="got 'swish'"):
        jco.activation(x, "swish", coef=2)


def test_relu_blocks_a_non_finite_cotangent(implementation):
    x, dy = np.float32([-1, -1, 1, 1] * 2), np.float32([nan, inf, nan, inf] * 2)
    _, (dx,) = value_and_pullback(partial(jco.activation, kind="relu"), [x], dy)
    np.testing.assert_array_equal(dx, [0, 0, nan, inf] * 2)


@wide_dtypes
@pytest.mark.parametrize("op", BINARIES)
def test_binary_at_special_values(op, dtype, implementation):
    x, y = np.meshgrid(*[np.array([nan, inf, -inf, 0, 1, -2, 3, 4], dtype)] * 2)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(jco.binary(x, y, op), BINARIES[op](x, y))


def test_traced_coef_is_differentiable():
    x = np.float32([-1, 0.5, 2, 3] * 2)
    assert jax.jit(jax.grad(lambda c: jco.activation(x, "clipped_relu", coef=c).sum()))(1.0) == 4


def test_custom_activation_blocks_infinite_slopes(implementation):
    root = jco.custom_activation(jnp.sqrt, lambda x: 0.5 / jnp.sqrt(x))
    x = np.float32([0, 4, -1])
    assert_close(jax.vmap(jax.grad(root))(x), [0, 0.25, 0])
    assert_close(jax.vmap(jax.grad(jax.grad(root)))(x), [0, -1 / 32, 0])
    straight_through = jco.custom_activation(jnp.round, lambda x: 1.0)
    assert jax.grad(straight_through)(0.3) == 1


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("op", ["add", "mul", "max"])
@given(shapes, dtypes, st.data())
def test_any_broadcast(op, shape, dtype, data):
    masks = hnp.arrays(bool, len(shape), elements=st.booleans(), fill=st.nothing())
    x, y = (normal(np.where(data.draw(masks), 1, shape), dtype, seed) for seed in range(2))
    assert_close(jax.jit(partial(jco.binary, op=op))(x, y), BINARIES[op](wide(x), wide(y)))


def test_a_16_bit_product_has_no_casts_but_its_derivative_is_float32():
    f = partial(jco.binary, op="mul", implementation="xla")
    x, gate = np.array([300, -300, 1], "e"), np.ones(1, "e")
    assert "f32" not in lower_for_cuda(f, x, gate)
    # Each of the first two products would overflow.
    assert value_and_pullback(f, (x, gate), abs(x))[1][1] == 1
    assert jax.jvp(lambda x: f(x, gate), [gate * np.inf], [gate])[1] == 1
    assert_close(jax.linear_transpose(lambda x: f(x, 2 * gate), x)(x)[0], 2 * x)
