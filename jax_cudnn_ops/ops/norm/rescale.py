"""The primitive for a norm's elementwise pass."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import XLA, Backend, Context, Op, accumulator, jvp_of, walk
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.pointwise.activation import activate
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.runtime import Value


def rescale(
    x: Array,
    mean: Array,
    factor: Array,
    addends: Sequence[Array],
    function: Activation,
    dtype: np.dtype,
    context: Context,
) -> Array:
    """`function((x - mean) * factor + addends)` in one pass."""
    return _rescale(x, -mean, factor, *addends, function=function, dtype=dtype, context=context)


def _in_steps(context: Context, *operands: Array, function: Activation, dtype: np.dtype) -> Array:
    x, shift, factor, *addends = operands
    wide = accumulator(dtype)
    scaled = polynomial([[polynomial([[x], [shift]], wide, context), factor]], wide, context)
    return activate(function, [scaled, *addends], dtype, context)


def _on_cudnn(context: Context, *operands: Array, function: Activation, dtype: np.dtype) -> Array:
    if dtype.itemsize == 8:  # The legacy routines fuse nothing.
        return _in_steps(context, *operands, function=function, dtype=dtype)

    def on_graph(x: Value, shift: Value, factor: Value, *addends: Value) -> Value:
        return function.on_graph(functools.reduce(operator.add, addends, (x + shift) * factor))

    x = jnp.broadcast_to(operands[0], jnp.broadcast_shapes(*(a.shape for a in operands)))
    return elementwise.run(context, elementwise.Formula(on_graph), [x, *operands[1:]], dtype)


_rescale = Op("rescale", functools.partial(_in_steps, XLA), [Backend("cudnn", _on_cudnn)])
_rescale.def_batch(_rescale, broadcasts=True)
_rescale.def_transpose_through(_in_steps)


@_rescale.def_value_and_jvp
def _jvp(operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
    """That of its steps, since the gradients of `factor` and `shift` are sums and need passes."""
    steps = [Backend("cudnn", slower="XLA fuses the steps of its gradient"), Backend("xla")]
    chosen = next(walk(context, steps, lambda backend: XLA if backend.name == "xla" else context))
    return jvp_of(functools.partial(_in_steps, chosen, **params), operands, tangents)
