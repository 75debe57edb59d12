"""A mean and a variance that do not cancel."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, accumulator
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.ops.reduction.primitives import total

Axes = tuple[int, ...]
_SAMPLE = 32


class Moments(NamedTuple):
    """The mean is `shift + offset`. Kept apart, they hold more digits than one float does."""

    shift: Array  # Has no derivative, since any shift gives the same function.
    offset: Array
    variance: Array


class Spread(NamedTuple):
    """What else shares one statistic: the shards along mesh axes, and groups of channels."""

    axis_name: Any = None
    groups: tuple[int, Any] | None = None  # The channels' axis, and the number of groups.

    def mean(self, x: Array) -> Array:
        return self._combine(x, jnp.mean, lax.pmean)

    def max(self, x: Array) -> Array:
        return self._combine(x, jnp.max, lax.pmax)

    def _combine(self, x: Array, in_group: Any, across_shards: Any) -> Array:
        """Only this small array is split into groups. XLA fuses little across such a reshape."""
        if self.groups and x.size:
            axis, count = self.groups
            split = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
            x = jnp.broadcast_to(in_group(split, axis + 1, keepdims=True), split.shape).reshape(
                x.shape
            )
        return x if self.axis_name is None else across_shards(x, self.axis_name)


LOCAL = Spread()


def moments(x: Array, axes: Axes, context: Context = XLA, spread: Spread = LOCAL) -> Moments:
    """Over `axes`, which they keep, in at least float32."""
    if context.backend == "xla" and spread == LOCAL and axes == (x.ndim - 1,):
        return _of_rows(x.astype(accumulator(x.dtype)))
    return _from_sums(x, axes, context, spread)


def mean(x: Array, axes: Axes, context: Context = XLA) -> Array:
    return total(x, axes, context, divisor=math.prod(x.shape[axis] for axis in axes))


@jax.custom_jvp
@jax.jit
def _of_rows(x: Array) -> Moments:
    """On a CPU, a reduction of several arrays is slow, and adds in one long chain."""
    sums = functools.partial(_from_sums, axes=(x.ndim - 1,))
    return lax.platform_dependent(x, cuda=in_one_pass, default=sums)


@_of_rows.defjvp
def _jvp(primals: Any, tangents: Any) -> tuple[Moments, Moments]:
    """d mean = mean(dx), and d variance = 2 mean((x - mean) dx)."""
    (x,), (dx,) = primals, tangents
    shift, offset, _ = found = _of_rows(x)
    of_mean, of_variance = (mean(a, (x.ndim - 1,)) for a in (dx, 2 * (x - shift - offset) * dx))
    return found, Moments(jnp.zeros_like(shift), of_mean, of_variance)


def in_one_pass(x: Array) -> Moments:
    """Along rows, XLA fuses this one reduction as it does a plain sum. Along columns it cannot."""
    zeros, start = jnp.zeros_like(x), (jnp.zeros_like(x, shape=()),) * 4
    merged = lax.reduce((zeros + 1, x, zeros, zeros), start, _merge, [x.ndim - 1])
    count, shift, offset, squares = (a[..., None] for a in merged)
    return Moments(shift, offset, squares / count)


def _merge(a: Any, b: Any) -> tuple[Array, ...]:
    """Chan's update of two parts: each a count, a mean in two terms, and its squared distances."""
    (count, shift, offset, squares), (other_count, other_shift, other_offset, other_squares) = a, b
    both, shift = count + other_count, jnp.where(count == 0, other_shift, shift)
    gap = (other_shift - shift) + (other_offset - offset)
    step = gap * (other_count / jnp.maximum(both, 1))
    return both, shift, offset + step, squares + other_squares + step * count * gap


def _from_sums(x: Array, axes: Axes, context: Context = XLA, spread: Spread = LOCAL) -> Moments:
    """A shift near the mean keeps the variance from cancelling.

    Measured from one element, it is exact for constant data.
    """

    def average(terms: Array) -> Array:
        return spread.mean(mean(terms, axes, context))

    wide = accumulator(x.dtype)
    sample = _sample(lax.stop_gradient(x), axes).astype(wide)
    origin = spread.max(_first(sample, axes))
    shift = origin + average(sample - origin)
    distance = polynomial([[x], [-shift]], wide, context)
    offset = average(distance)
    variance = average(polynomial([[distance, distance]], wide, context)) - offset * offset
    return Moments(shift, offset, jnp.where(variance < 0, 0, variance))


def _first(x: Array, axes: Axes) -> Array:
    """Along `axes`, which it keeps. Zero if they are empty."""
    part = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    return part.sum(axes, keepdims=True)


def _sample(x: Array, axes: Axes) -> Array:
    """A part whose mean lies within `sqrt(_SAMPLE)` deviations of the whole's.

    That saves a pass over memory. The first axis may be sharded, so it stays whole.
    """
    inner = [axis for axis in axes if axis and isinstance(x.shape[axis], int)]
    if not inner:
        return x
    axis = max(inner, key=lambda axis: x.shape[axis])
    return lax.slice_in_dim(x, 0, -(-x.shape[axis] // _SAMPLE), axis=axis)
