"""A norm as sums and elementwise ops: the reference, and the route where cuDNN has no routine."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.primitive import Context, Op, jvp_of
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise
from jax_cudnn_ops.ops.pointwise.activation import Activation
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.ops.reduction.primitives import total
from jax_cudnn_ops.runtime.graph import Value

_SAMPLE = 32


def normalise(
    x: Array,
    axes: tuple[int, ...],
    scale: Array | None,
    addends: Sequence[Array],
    *,
    epsilon: float | Array,
    function: Activation,
    options: Options,
    centred: bool = True,
    axis_name: Any = None,
) -> tuple[Array, Array, Array]:
    """Returns `y`, the mean and the variance, which keep their axes. Operands have one rank."""
    wide = accumulator(x.dtype)

    def mean(x: Array) -> Array:
        local = total(x, axes, options, divisor=math.prod(x.shape[axis] for axis in axes))
        return local if axis_name is None else lax.pmean(local, axis_name)

    if centred:
        # Any shift gives the same function. One near the mean keeps the variance from cancelling.
        shift = mean(_sample(lax.stop_gradient(x), axes))
        distance = polynomial([[x], [-shift]], wide, options)
        offset = mean(distance)
    else:
        distance = x
        shift = offset = jnp.zeros((1,) * x.ndim, wide)
    variance = mean(polynomial([[distance, distance]], wide, options)) - offset * offset
    variance = jnp.where(variance < 0, 0, variance)
    factor = lax.rsqrt(variance + epsilon) * (1 if scale is None else scale)
    y = rescale(distance, offset, factor, addends, function, x.dtype, options)
    return y, shift + offset, variance


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    """A part whose mean lies within `sqrt(_SAMPLE)` deviations of the whole's.

    That saves a pass over memory. The first axis may be sharded, so it stays whole.
    """
    inner = [axis for axis in axes if axis and isinstance(x.shape[axis], int)]
    if not inner:
        return x
    axis = max(inner, key=lambda axis: x.shape[axis])
    return lax.slice_in_dim(x, 0, -(-x.shape[axis] // _SAMPLE), axis=axis)


def rescale(
    x: Array,
    mean: Array,
    factor: Array,
    addends: Sequence[Array],
    function: Activation,
    dtype: np.dtype,
    options: Options,
) -> Array:
    """`function((x - mean) * factor + addends)` in one pass."""
    return _rescale(x, -mean, factor, *addends, function=function, dtype=dtype, options=options)


def _in_steps(
    x: Array,
    shift: Array,
    factor: Array,
    *addends: Array,
    function: Activation,
    dtype: np.dtype,
    options: Options,
) -> Array:
    wide = accumulator(dtype)
    scaled = polynomial([[polynomial([[x], [shift]], wide, options), factor]], wide, options)
    return function.apply([scaled, *addends], dtype, options)


def _route(context: Context, *operands: Array, function: Activation, dtype: np.dtype) -> Array:
    if dtype.itemsize == 8:  # The legacy routines fuse nothing.
        return _in_steps(*operands, function=function, dtype=dtype, options=context.options)

    def on_graph(x: Value, shift: Value, factor: Value, *addends: Value) -> Value:
        return function.on_graph(functools.reduce(operator.add, addends, (x + shift) * factor))

    x = jnp.broadcast_to(operands[0], jnp.broadcast_shapes(*(a.shape for a in operands)))
    return elementwise.run(context, elementwise.Formula(on_graph), [x, *operands[1:]], dtype)


_rescale = Op("rescale", functools.partial(_in_steps, options=Options("xla")), _route)
_rescale.def_batch(_rescale, broadcasts=True)
_rescale.def_transpose_through(_in_steps)


@_rescale.def_value_and_jvp
def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, options: Options, **params: Any
) -> tuple[Array, Array]:
    in_steps = functools.partial(_in_steps, options=options.unless_auto(), **params)
    return jvp_of(in_steps, operands, tangents)
