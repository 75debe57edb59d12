"""Norms as sums and elementwise ops. Under `"cudnn"` they also serve where it has no norm graph."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, accumulator
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.norm.rescale import rescale
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.ops.reduction.primitives import total

_SAMPLE = 32


@dataclasses.dataclass(frozen=True)
class Norm:
    """A `"batch"` norm of a matrix's columns, or a `"layer"` or `"rms"` norm of its rows."""

    kind: str
    epsilon: float
    relu: bool = False
    # The height and width of a batch norm's images. cuDNN's choice of plan goes by them.
    image: tuple[int, int] = (1, 1)

    @property
    def axis(self) -> int:
        return 0 if self.kind == "batch" else 1


class Normalised(NamedTuple):
    """The statistics carry no gradient, and only a batch norm's variance is exact."""

    y: Array
    mean: Array
    inverse: Array  # Of the deviation.
    variance: Array


def matrix_norm(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    norm: Norm,
    context: Context = XLA,
) -> Normalised:
    """`x` and `residual` are `(N, C)`, and `scale` and `bias` `(1, C)`."""
    centred, function = norm.kind != "rms", Activation.after("norm", "relu" if norm.relu else None)
    addends = jax.tree.leaves([bias if centred else None, residual])
    keywords: Any = dict(epsilon=norm.epsilon, function=function, context=context, centred=centred)
    y, mean, variance = normalise(x, (norm.axis,), scale, addends, **keywords)
    mean = jnp.zeros_like(variance) + mean
    return Normalised(y, *lax.stop_gradient([mean, lax.rsqrt(variance + norm.epsilon), variance]))


def relu_mask(operands: Any, results: Normalised, *, norm: Norm) -> Array | None:
    """A batch norm's residuals, on every backend: a bit for each `y > 0`."""
    return jnp.packbits(results.y.ravel() > 0, bitorder="little") if norm.relu else None


def group_norm(*operands: Array, num_groups: int, **keywords: Any) -> Array:
    """Takes `x (N, pixels, C)`, and the scale and the bias as `(C,)`, in at least float32."""
    x, scale, bias = (
        a.reshape(*(a.shape[:-1] or (1, 1)), num_groups, a.shape[-1] // num_groups)
        for a in operands
    )
    return lax.collapse(normalise(x, (1, 3), scale, [bias], **keywords)[0], 2)


def normalise(
    x: Array,
    axes: tuple[int, ...],
    scale: Array | None,
    addends: Sequence[Array],
    *,
    epsilon: float | Array,
    function: Activation,
    context: Context = XLA,
    centred: bool = True,
    axis_name: Any = None,
) -> tuple[Array, Array, Array]:
    """Returns `y`, the mean and the variance, which keep their axes. Operands have one rank."""
    wide = accumulator(x.dtype)

    def mean(x: Array) -> Array:
        local = total(x, axes, context, divisor=math.prod(x.shape[axis] for axis in axes))
        return local if axis_name is None else lax.pmean(local, axis_name)

    if centred:
        # Any shift gives the same function. One near the mean keeps the variance from cancelling.
        # Measured from one element, it is exact for constant data.
        sample = _sample(lax.stop_gradient(x), axes).astype(wide)
        origin = _first(sample, axes)
        origin = origin if axis_name is None else lax.pmax(origin, axis_name)
        shift = origin + mean(sample - origin)
        distance = polynomial([[x], [-shift]], wide, context)
        offset = mean(distance)
    else:
        distance = x
        shift = offset = jnp.zeros((1,) * x.ndim, wide)
    variance = mean(polynomial([[distance, distance]], wide, context)) - offset * offset
    variance = jnp.where(variance < 0, 0, variance)
    factor = lax.rsqrt(variance + epsilon) * (1 if scale is None else scale)
    y = rescale(distance, offset, factor, addends, function, x.dtype, context)
    return y, shift + offset, variance


def _first(x: Array, axes: tuple[int, ...]) -> Array:
    """Along `axes`, which it keeps. Zero if they are empty."""
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    return first.sum(axes, keepdims=True)


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    """A part whose mean lies within `sqrt(_SAMPLE)` deviations of the whole's.

    That saves a pass over memory. The first axis may be sharded, so it stays whole.
    """
    inner = [axis for axis in axes if axis and isinstance(x.shape[axis], int)]
    if not inner:
        return x
    axis = max(inner, key=lambda axis: x.shape[axis])
    return lax.slice_in_dim(x, 0, -(-x.shape[axis] // _SAMPLE), axis=axis)
