"""Ties, empty and huge arrays, and inputs as people pass them, across the families."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import assert_close, normal, value_and_pullback, wide
from support.rows.band import join

import jax_cudnn_ops as jco


def test_ties_share_the_gradient(implementation):
    x = np.float32([1, 3, 3, -3] * 2)
    assert_close(jax.grad(jco.reduce)(x, "max"), np.array([0, 1, 1, 0] * 2) / 4)
    assert_close(jax.grad(jco.reduce)(x, "abs_max"), np.array([0, 1, 1, -1] * 2) / 6)
    _, gradients = value_and_pullback(partial(jco.binary, op="min"), [x, x], np.ones(8))
    assert_close(gradients, np.full((2, 8), 0.5))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sums_accumulate_in_float32(dtype, implementation):
    ones = np.ones((1, 70_000, 8), dtype)
    for mean in (jco.reduce(ones[..., 0], "mean"), jco.band_mean(ones), jco.item_mean(ones)):
        assert mean.dtype == dtype
        assert np.all(mean == 1)
    big = np.full(8, 40_000, dtype)
    assert np.all(jco.weighted_sum([big, big, -big]) == big)


def test_empty_arrays(implementation):
    x, bias = np.ones((0, 3, 8), np.float32), np.ones(8, np.float32)
    y, (dx, dbias) = value_and_pullback(partial(jco.band_bias, activation="tanh"), [x, bias], x)
    assert y.shape == dx.shape == x.shape
    assert_close(dbias, np.zeros(8))
    assert jco.band_mean(x).shape == (0, 8)
    assert jco.space_to_depth(x, 1).shape == x.shape
    assert_close(join(bias[:0], bias, bias[:0]), bias)
    assert_close(jco.transform(bias[:0], padding=[(1, 2)]), np.zeros(3))
    assert_close(jax.grad(lambda b: jco.band_select(b, 2, 2).sum())(bias), np.zeros(8))


def test_batch_of_65536(dtype, implementation):
    x, gate = normal((65_536, 2, 8), dtype), normal((65_536, 1, 8), dtype, 1)
    assert_close(jco.gate_bias(x, gate), wide(x) + wide(gate))
    assert_close(jco.band_mean(x), wide(x).mean(1))
    assert_close(jco.reduce(x, "max", 1), wide(x).max(1))
    assert_close(join(x, x), np.concatenate([x, x], -1))
    assert_close(jco.transform(x, permutation=(0, 2, 1)), x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    "shape",
    [(2, 16_384, 3), (2, 2_000, 24), (1, 8_191, 16), (3, 100, 1_000), (1, 1, 100_003)],
    ids=str,
)
def test_long_and_narrow_arrays(shape, cudnn):
    x, gate = normal(shape, "bfloat16"), normal((shape[0], 1, shape[2]), "bfloat16", 1)
    assert_close(jco.band_bias(x, gate[0, 0]), wide(x) + wide(gate[0]))
    assert_close(jco.binary(x, gate, "mul"), wide(x) * wide(gate))
    assert_close(jco.square(x, scale=3.0), 3 * wide(x) ** 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
@pytest.mark.parametrize("run", [2**21, 2**21 + 3])
def test_rows_longer_than_the_launch_grid(run, dtype, cudnn):
    x, column = normal((2, run), dtype), normal((2, 1), dtype, 1)
    assert_close(jco.gate_bias(x, column), wide(x) + wide(column))
    assert_close(jco.band_bias(x, x[0]), wide(x) + wide(x[0]))
    assert_close(jco.reduce(x, "sum", 0), wide(x).sum(0))
    assert_close(join(x, x), np.concatenate([x, x], -1))
    assert_close(join(x[0], x[1]), x.ravel())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
def test_tall_arrays(dtype, cudnn):
    x, column = normal((17_408, 136), dtype), normal((17_408, 1), dtype, 1)
    assert_close(jco.band_bias(x, x[0]), wide(x) + wide(x[0]))
    assert_close(jco.gate_bias(x, column), wide(x) + wide(column))
    assert_close(join(x, x), np.concatenate([x, x], -1))
    assert_close(jco.transform(x[5:], padding=[(0, 0), (8, 3)]), np.pad(x[5:], [(0, 0), (8, 3)]))
    assert_close(jco.band_mean(x.reshape(2176, -1, 8)), wide(x).reshape(2176, -1, 8).mean(1))
    for length in (136, 49, 2):
        assert_close(jco.item_mean(x[:, :length]), wide(x[:, :length]).mean(1))


def test_a_long_narrow_float64_sum(cudnn):
    x = normal((2, 10_007, 3), "float64")
    with jax.enable_x64():
        assert_close(jco.band_mean(x), x.mean(1))


def test_many_arrays(implementation):
    arrays = [normal((2, 8), seed=seed) for seed in range(40)]
    assert_close(jco.band_concat(arrays), np.concatenate(arrays, -1))
    assert_close(jco.weighted_sum(arrays, range(40)), np.tensordot(np.arange(40), arrays, 1))


def test_mixed_dtypes_promote(implementation):
    x, bias = normal((2, 3, 8), "bfloat16"), normal(8)
    y, (dx, dbias) = value_and_pullback(partial(jco.band_bias, activation="tanh"), [x, bias], x)
    assert (y.dtype, dx.dtype, dbias.dtype) == (jnp.float32, jnp.bfloat16, jnp.float32)
    assert_close(y, np.tanh(wide(x) + bias))
    assert_close(dx, wide(x) / np.cosh(wide(x) + bias) ** 2)
    assert join(x, x.astype("float16")).dtype == jnp.float32
    assert jco.band_bias(x, np.arange(8)).dtype == jnp.bfloat16
    assert jax.jit(lambda s: jco.square(x, scale=s))(0.3).dtype == jnp.bfloat16
    assert jco.band_mean(x, scale=jnp.float32(2)).dtype == jnp.float32


def test_scalars_and_lists(implementation):
    assert_close(jco.square(3.0, scale=np.float32(2)), 18)
    assert_close(jco.binary(2.0, [1.0, 3.0], "max"), [2, 3])
    assert_close(jco.gate_bias(np.zeros((2, 8)), 1), np.ones((2, 8)))
    assert_close(jco.reduce(np.ones((2, 3, 4)), "sum", [np.int64(0), -1]), [8, 8, 8])
    assert_close(jco.reduce(5.0, "sum"), 5)
    assert_close(jax.grad(lambda s: jco.square(np.ones(8), scale=s).sum())(2.0), 8)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool"])
def test_integers_behave_as_in_jax_numpy(dtype):
    x = jnp.asarray(np.arange(48).reshape(2, 3, 8) * 5 % 7, dtype)
    for actual, expected in [
        (jco.band_bias(x, x[0, 0]), x + x[0, 0]),
        (jco.band_mean(x), x.mean(1)),
        (jco.band_concat([x, x]), jnp.concatenate([x, x], -1)),
        (jco.square(x), x * x),
        (jco.square(x, scale=0.5), 0.5 * x * x),
        (jco.weighted_sum([x, x], [2, 3]), 2 * x + 3 * x),
        (jco.binary(x, x[0], "min"), jnp.minimum(x, x[0])),
        (jco.reduce(x, "sum"), x.sum()),
        (jco.reduce(x, "prod", 1), x.prod(1)),
        (jco.reduce(x, "norm2"), jnp.linalg.vector_norm(x)),
        (jco.arg_reduce(x, "max", 1), x.argmax(1)),
        (jco.activation(x, "relu"), jax.nn.relu(x)),
        (jco.activation(x, "tanh"), jnp.tanh(x)),
        (jco.activation(x, "complement"), 1 - x),
        (jco.transform(x, padding=[(0, 1)] * 3), jnp.pad(x, (0, 1))),
    ]:
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)


def test_complex_data_takes_the_reference():
    z, x = jnp.asarray(normal(8) + 1j * normal(8, seed=1)), normal(8, seed=2)
    np.testing.assert_allclose(jco.binary(x, z, "mul"), x * z, rtol=1e-6)
    assert_close(jco.reduce(z, "norm2"), np.linalg.norm(z))
