"""The band ops at random shapes and axes."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, normal, value_and_pullback, wide
from support.rows.band import join
from support.strategies import draw_axis, dtypes, shapes

import jax_cudnn_ops as jco


@pytest.mark.usefixtures("cudnn")
@given(shapes, dtypes, st.data())
def test_band_bias(shape, dtype, data):
    axis = draw_axis(data, shape)
    others = tuple(i for i in range(len(shape)) if i != axis % len(shape))
    x, bias, dy = normal(shape, dtype), normal(shape[axis], dtype, 1), normal(shape, dtype, 2)
    f = partial(jco.band_bias, axis=axis)
    y, gradients = jax.jit(partial(value_and_pullback, f))([x, bias], dy)
    assert_close(y, wide(x) + np.expand_dims(wide(bias), others))
    assert_close(gradients, [dy, wide(dy).sum(others)])


@pytest.mark.usefixtures("cudnn")
@given(shapes, dtypes, st.lists(st.integers(0, 9), min_size=1, max_size=3), st.data())
def test_concat_then_select(shape, dtype, bands, data):
    axis = draw_axis(data, shape) % len(shape)
    arrays = [normal((*shape[:axis], n, *shape[axis + 1 :]), dtype, i) for i, n in enumerate(bands)]
    start, stop, cut = sorted(data.draw(st.integers(0, sum(bands))) for _ in range(3))

    def f(*arrays):
        return jco.band_select(join(*arrays, axis=axis, max_bands=cut), start, stop, axis=axis)

    expected = np.take(np.concatenate(arrays, axis), np.arange(start, stop), axis)
    np.testing.assert_array_equal(jax.jit(f)(*arrays), expected, strict=True)
