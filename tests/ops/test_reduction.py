"""Reductions at special values and ties, in full precision, and over any axes."""

from functools import partial

import hypothesis.extra.numpy as hnp
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, normal, wide, wide_dtypes
from support.rows.reduction import REDUCTIONS
from support.strategies import dtypes, shapes

import jax_cudnn_ops as jco

nan, inf = np.nan, np.inf


@wide_dtypes
@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions_at_special_values(op, dtype, implementation):
    columns = [[nan, 1, 2], [1, 2, nan], [inf] * 3, [-inf] * 3, [inf, -inf, 1], [0] * 3, [0, 2, 3]]
    x = np.array([*columns, [-1, -2, -3]], dtype).T
    with np.errstate(invalid="ignore", divide="ignore"):
        assert_close(jco.reduce(x, op, 0), REDUCTIONS[op](x, 0))


@pytest.mark.parametrize("op", REDUCTIONS)
def test_a_reduction_sees_every_element(op, cudnn):
    """67 rows leave one over from cuDNN's slices. Each column has its outliers in other rows."""
    x = (1 + 3 * np.eye(67) - np.eye(67, k=1) * (op != "prod")).astype(np.float32)
    assert_close(jco.reduce(x, op, 0), REDUCTIONS[op](wide(x), 0))


def test_logsumexp_neither_overflows_nor_underflows(dtype, implementation):
    x = (normal((19, 8)) + np.array([1e4, -1e4, 100, -100, 0, 0, 0, 0])).astype(dtype)
    x[1:, 4], x[::2, 5] = -inf, -inf
    y, expected = jax.jit(lambda x: jco.reduce(x, "logsumexp", 0))(x), np.logaddexp.reduce(wide(x))
    assert_close(np.split(np.asarray(y), 4), np.split(expected, 4))  # Each pair has its own scale.


@pytest.mark.cpu
def test_the_logsumexp_of_integers_is_a_float():
    assert_close(jco.reduce(np.int8([127, 127]), "logsumexp"), 127.693147)


def test_arg_reduce_orders_signs_and_zeros(dtype):
    x = np.array([[-0.0, 0.0, -1], [0.0, -0.0, 1], [-2, -1, -inf], [1, inf, nan]], dtype)
    assert jco.arg_reduce(x, "max", 1).tolist() == [0, 2, 1, 2]
    assert jco.arg_reduce(x, "min", 1).tolist() == [2, 0, 2, 2]


@pytest.mark.parametrize(("op", "first"), [("min", 2), ("max", 1), ("abs_max", 1)])
def test_arg_reduce_takes_the_first_tie_or_nan(op, first, implementation):
    x = np.float32([[0, 5, -5, 5, -5] * 200, [1, 2, 3, nan, nan] * 200, [-inf] * 1000])
    np.testing.assert_array_equal(jco.arg_reduce(x, op, -1), np.int32([first, 3, 0]), strict=True)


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
        identity = {"mean": nan, "prod": 1, "prod_nonzero": 1, "logsumexp": -inf}.get(op, 0)
        assert_close(jco.reduce(x[:0], op, 0), np.full((1, 8), identity))


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("op", ["sum", "min", "norm2"])
@given(shapes, dtypes, st.data())
def test_any_axes(op, shape, dtype, data):
    axes = data.draw(hnp.valid_tuple_axes(len(shape)))
    x = normal(shape, dtype)
    assert_close(jax.jit(partial(jco.reduce, op=op, axis=axes))(x), REDUCTIONS[op](wide(x), axes))


@pytest.mark.usefixtures("cudnn")
@pytest.mark.parametrize("op", ["mean", "abs_max"])
@given(st.integers(1, 3), st.integers(100, 20_000), st.sampled_from([1, 3, 8, 24]), dtypes)
def test_long_axes(op, batch, length, bands, dtype):
    x = -np.abs(normal((batch, length, bands), dtype))  # A mean near zero has no digits to check.
    assert_close(jax.jit(partial(jco.reduce, op=op, axis=1))(x), REDUCTIONS[op](wide(x), 1))
