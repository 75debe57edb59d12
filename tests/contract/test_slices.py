"""Ops on a slice of an array, and on one that their result replaces.

Left to itself, XLA would hand the custom call a pointer into the whole array.
"""

from functools import partial

import jax
import pytest
from jax import lax
from support.harness import assert_close, lower_for_cuda, normal, on_both_backends, targets

import jax_cudnn_ops as jco

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")
pool = partial(jco.max_pool, window_shape=(5,), strides=(1,), padding="SAME")
# XLA does so only for a multiple of 256 bytes, and an item here is no multiple of 16.
PROGRAMS = {
    "unaligned operand": lambda x: pool(x[1:]),
    "unaligned result": lambda x: lax.dynamic_update_slice(x, pool(-x[:-1]), (1, 0, 0)),
    "in place": lambda x: lax.dynamic_update_slice(x, pool(x[:-1]), (0, 0, 0)),
    "in place in a loop": lambda x: lax.fori_loop(
        0, 2, lambda i, xs: xs.at[i].set(pool(xs[i])), x[1:].reshape(2, 1, -1, 3) * 2
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
@on_both_backends
def test_a_call_has_its_own_buffers(name, implementation):
    x = normal((129, 4999, 3))
    with jco.options(implementation="xla"):
        expected = jax.jit(PROGRAMS[name])(x)
    compiled = jax.jit(PROGRAMS[name], donate_argnums=0).lower(x).compile()
    assert targets(compiled.as_text())
    assert_close(compiled(jax.device_put(x)), expected)


def test_a_call_lies_between_barriers(native):
    text = lower_for_cuda(pool, normal((2, 8, 3)))
    before, after = text.split("custom_call @jax_cudnn_ops")
    assert "optimization_barrier" in before
    assert "optimization_barrier" in after
