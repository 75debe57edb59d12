"""Where `"auto"` takes the pools' kernels in a training step."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.harness import launches, lower_for_cuda, value_and_pullback

import jax_cudnn_ops as jco

pytestmark = [pytest.mark.real_rules, pytest.mark.every_case]
average = partial(jco.avg_pool, window_shape=(5, 5))
maximum = partial(jco.max_pool, strides=2, dilation=2)


@pytest.mark.parametrize(
    ("f", "kernels"),
    [
        (average, ["pool_forward", "pool_backward"]),
        (lambda x: jnp.sin(average(x)), ["pool_forward"]),
        (lambda x: jnp.sin(average(jnp.sin(x))), []),
        (partial(maximum, window_shape=(3, 3)), ["pool_forward", "pool_backward"]),
        (partial(maximum, window_shape=(5, 5)), []),
        (partial(jco.adaptive_avg_pool, size=24), ["pool_forward", "pool_backward"]),
        (partial(jco.adaptive_avg_pool, size=32), []),
        (partial(jco.adaptive_max_pool, size=6), []),
        (partial(jco.adaptive_max_pool, size=100), []),
    ],
)
def test_what_auto_takes_in_float32(f, kernels):
    x = jax.ShapeDtypeStruct((32, 64, 64, 128), "float32")
    text = lower_for_cuda(partial(value_and_pullback, f), [x], jax.eval_shape(f, x))
    assert [launch["name"] for launch in launches(text)] == kernels
