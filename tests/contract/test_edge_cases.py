"""Special values, ties, empty and huge arrays, and inputs as people pass them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import assert_close, normal, value_and_pullback, wide
from support.rows.band import join
from support.rows.pointwise import ACTIVATIONS, BINARIES
from support.rows.reduction import REDUCTIONS

import jax_cudnn_ops as jco

nan, inf = np.nan, np.inf
SPECIAL = [nan, inf, -inf, 0, -0.0, 6, 1e-6, -1e-6, 1e-3, -1e-3, 20, -20, 60, -60, -5, 1e4]
JAX_ACTIVATIONS = {
    "clipped_relu": jax.nn.relu6,
    "sqrt": jnp.sqrt,
    "complement": lambda x: 1 - x,
}
wide_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)


@wide_dtypes
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_at_special_values(kind, dtype, implementation):
    if dtype == "float64" and kind in ("gelu", "softplus") and implementation == "cudnn":
        pytest.skip("cuDNN has no routine")
    x, dy = np.array(SPECIAL, dtype), np.ones(len(SPECIAL), dtype)
    y, (dx,) = jax.jit(partial(value_and_pullback, partial(jco.activation, kind=kind)))([x], dy)
    reference = JAX_ACTIVATIONS.get(kind) or getattr(jax.nn, kind)
    expected, (expected_dx,) = jax.jit(partial(value_and_pullback, reference))([x], dy)
    # Small results must keep their digits: a softplus of 0 would be no scale to divide by.
    np.testing.assert_allclose(y, expected, rtol=2e-5, atol=1e-6 if kind == "gelu" else 0)
    np.testing.assert_allclose(dx, expected_dx, rtol=2e-5, atol=2e-6)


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


@wide_dtypes
@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions_at_special_values(op, dtype, implementation):
    columns = [[nan, 1, 2], [1, 2, nan], [inf] * 3, [-inf] * 3, [inf, -inf, 1], [0] * 3, [0, 2, 3]]
    x = np.array([*columns, [-1, -2, -3]], dtype).T
    with np.errstate(invalid="ignore"):
        assert_close(jco.reduce(x, op, 0), REDUCTIONS[op](x, 0))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_a_reduction_sees_every_element(op, cudnn):
    """67 rows leave one over from cuDNN's slices. Each column has its outliers in other rows."""
    x = (1 + 3 * np.eye(67) - np.eye(67, k=1) * (op != "prod")).astype(np.float32)
    assert_close(jco.reduce(x, op, 0), REDUCTIONS[op](wide(x), 0))


def test_arg_reduce_orders_signs_and_zeros(dtype):
    x = np.array([[-0.0, 0.0, -1], [0.0, -0.0, 1], [-2, -1, -inf], [1, inf, nan]], dtype)
    assert jco.arg_reduce(x, "max", 1).tolist() == [0, 2, 1, 2]
    assert jco.arg_reduce(x, "min", 1).tolist() == [2, 0, 2, 2]


def test_ties_share_the_gradient(implementation):
    x = np.float32([1, 3, 3, -3] * 2)
    assert_close(jax.grad(jco.reduce)(x, "max"), np.array([0, 1, 1, 0] * 2) / 4)
    assert_close(jax.grad(jco.reduce)(x, "abs_max"), np.array([0, 1, 1, -1] * 2) / 6)
    _, gradients = value_and_pullback(partial(jco.binary, op="min"), [x, x], np.ones(8))
    assert_close(gradients, np.full((2, 8), 0.5))


@pytest.mark.parametrize(("op", "first"), [("min", 2), ("max", 1), ("abs_max", 1)])
def test_arg_reduce_takes_the_first_tie_or_nan(op, first, implementation):
    x = np.float32([[0, 5, -5, 5, -5] * 200, [1, 2, 3, nan, nan] * 200, [-inf] * 1000])
    np.testing.assert_array_equal(jco.arg_reduce(x, op, -1), np.int32([first, 3, 0]), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sums_accumulate_in_float32(dtype, implementation):
    ones = np.ones((1, 70_000, 8), dtype)
    for mean in (jco.reduce(ones[..., 0], "mean"), jco.band_mean(ones), jco.item_mean(ones)):
        assert mean.dtype == dtype
        assert np.all(mean == 1)
    big = np.full(8, 40_000, dtype)
    assert np.all(jco.weighted_sum([big, big, -big]) == big)


@pytest.mark.parametrize("shape", [(4, 64, 64), (2, 4096, 8), (64, 1, 1024), (3, 50, 7)])
def test_sums_never_use_tf32(shape, implementation):
    x = np.full(shape, 1 + 2.0**-12, np.float32)  # TF32 would round this to 1.
    with jax.default_matmul_precision("tensorfloat32"):
        for axis in (1, 2, None):
            assert_close(jco.reduce(x, "mean", axis), wide(x).mean(axis))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reducing_one_element_or_none(op, implementation):
    x = normal((3, 1, 8))
    assert_close(jco.reduce(x, op, 1), REDUCTIONS[op](x, 1))
    assert jco.reduce(x[:0], op, 2).shape == (0, 1)
    if op in ("min", "max", "abs_max"):
        with pytest.raises(ValueError, match="at least one element"):
            jco.reduce(x[:0], op, 0)
    else:
        identity = {"mean": nan, "prod": 1, "prod_nonzero": 1}.get(op, 0)
        assert_close(jco.reduce(x[:0], op, 0), np.full((1, 8), identity))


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


def test_transform_casts(implementation):
    x = normal((4, 8))
    y, (dx,) = value_and_pullback(partial(jco.transform, scale=3.0, dtype="float16"), [x], x)
    assert (y.dtype, dx.dtype) == (jnp.float16, jnp.float32)
    assert_close(y, 3 * x)
    assert_close(dx, 3 * wide(x.astype("float16")))
    assert_close(jco.transform(x, dtype=jnp.bfloat16), x)
    assert_close(jco.transform(x, scale=4.0, dtype=int), (4 * x).astype(int))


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
