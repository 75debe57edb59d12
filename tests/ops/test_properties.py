"""Random shapes, axes and broadcasts on the cuDNN routes, against NumPy."""

from functools import partial

import hypothesis.extra.numpy as hnp
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, normal, value_and_pullback, wide
from support.rows.band import join
from support.rows.pointwise import BINARIES
from support.rows.reduction import REDUCTIONS

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("cudnn")
shapes = st.lists(st.sampled_from([3, 8, 1, 2, 5, 16]), min_size=1, max_size=4).map(tuple)
dtypes = st.sampled_from(["float32", "bfloat16"])


def draw_axis(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))


@given(shapes, dtypes, st.data())
def test_band_bias(shape, dtype, data):
    axis = draw_axis(data, shape)
    others = tuple(i for i in range(len(shape)) if i != axis % len(shape))
    x, bias, dy = normal(shape, dtype), normal(shape[axis], dtype, 1), normal(shape, dtype, 2)
    f = partial(jco.band_bias, axis=axis)
    y, gradients = jax.jit(partial(value_and_pullback, f))([x, bias], dy)
    assert_close(y, wide(x) + np.expand_dims(wide(bias), others))
    assert_close(gradients, [dy, wide(dy).sum(others)])


@pytest.mark.parametrize("op", ["add", "mul", "max"])
@given(shapes, dtypes, st.data())
def test_any_broadcast(op, shape, dtype, data):
    masks = hnp.arrays(bool, len(shape), elements=st.booleans(), fill=st.nothing())
    x, y = (normal(np.where(data.draw(masks), 1, shape), dtype, seed) for seed in range(2))
    assert_close(jax.jit(partial(jco.binary, op=op))(x, y), BINARIES[op](wide(x), wide(y)))


@pytest.mark.parametrize("op", ["sum", "min", "norm2"])
@given(shapes, dtypes, st.data())
def test_any_axes(op, shape, dtype, data):
    axes = data.draw(hnp.valid_tuple_axes(len(shape)))
    x = normal(shape, dtype)
    assert_close(jax.jit(partial(jco.reduce, op=op, axis=axes))(x), REDUCTIONS[op](wide(x), axes))


@pytest.mark.parametrize("op", ["mean", "abs_max"])
@given(st.integers(1, 3), st.integers(100, 20_000), st.sampled_from([1, 3, 8, 24]), dtypes)
def test_long_axes(op, batch, length, bands, dtype):
    x = -np.abs(normal((batch, length, bands), dtype))  # A mean near zero has no digits to check.
    assert_close(jax.jit(partial(jco.reduce, op=op, axis=1))(x), REDUCTIONS[op](wide(x), 1))


@given(shapes, dtypes, st.lists(st.integers(0, 9), min_size=1, max_size=3), st.data())
def test_concat_then_select(shape, dtype, bands, data):
    axis = draw_axis(data, shape) % len(shape)
    arrays = [normal((*shape[:axis], n, *shape[axis + 1 :]), dtype, i) for i, n in enumerate(bands)]
    start, stop, cut = sorted(data.draw(st.integers(0, sum(bands))) for _ in range(3))

    def f(*arrays):
        return jco.band_select(join(*arrays, axis=axis, max_bands=cut), start, stop, axis=axis)

    expected = np.take(np.concatenate(arrays, axis), np.arange(start, stop), axis)
    np.testing.assert_array_equal(jax.jit(f)(*arrays), expected, strict=True)


@given(hnp.array_shapes(max_dims=6, max_side=4), dtypes, st.data())
def test_any_permutation(shape, dtype, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = normal(shape, dtype)
    y = jax.jit(partial(jco.transform, permutation=order))(x)
    np.testing.assert_array_equal(y, x.transpose(order), strict=True)
