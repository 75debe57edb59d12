"""`transform`: its casts, and any permutation."""

from functools import partial

import hypothesis.extra.numpy as hnp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import assert_close, normal, value_and_pullback, wide
from support.strategies import dtypes

import jax_cudnn_ops as jco


def test_transform_casts(implementation):
    x = normal((4, 8))
    y, (dx,) = value_and_pullback(partial(jco.transform, scale=3.0, dtype="float16"), [x], x)
    assert (y.dtype, dx.dtype) == (jnp.float16, jnp.float32)
    assert_close(y, 3 * x)
    assert_close(dx, 3 * wide(x.astype("float16")))
    assert_close(jco.transform(x, dtype=jnp.bfloat16), x)
    assert_close(jco.transform(x, scale=4.0, dtype=int), (4 * x).astype(int))


@pytest.mark.usefixtures("cudnn")
@given(hnp.array_shapes(max_dims=6, max_side=4), dtypes, st.data())
def test_any_permutation(shape, dtype, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = normal(shape, dtype)
    y = jax.jit(partial(jco.transform, permutation=order))(x)
    np.testing.assert_array_equal(y, x.transpose(order), strict=True)
