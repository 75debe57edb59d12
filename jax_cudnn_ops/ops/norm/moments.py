"""A mean and a variance that do not cancel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, accumulator
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.ops.reduction.primitives import total

Axes = tuple[int, ...]
_SAMPLE = 32
_LONGEST_HELD_ROW = 8192  # That a block of threads keeps in its registers.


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

    def in_groups(self, x: Array, reduce: Callable[[Array, int], Array]) -> Array:
        """Gives each channel `reduce(split, axis)`, where that axis runs through one group.

        `x` must be small, since XLA fuses little across such a reshape.
        """
        if not self.groups:
            return x
        axis, count = self.groups
        size = x.shape[axis] // count
        y = reduce(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis + 1)
        return lax.collapse(jnp.broadcast_to(y, with_size(y.shape, axis + 1, size)), axis, axis + 2)

    def _combine(self, x: Array, in_group: Any, across_shards: Any) -> Array:
        x = self.in_groups(x, functools.partial(in_group, keepdims=True)) if x.size else x
        return x if self.axis_name is None else across_shards(x, self.axis_name)


LOCAL = Spread()


def centre(
    x: Array, axes: Axes, context: Context = XLA, spread: Spread = LOCAL
) -> tuple[Array, Moments]:
    """`x - shift`, and the moments over `axes`, which they keep. All are at least float32."""
    if context.backend == "xla" and spread == LOCAL and axes == (x.ndim - 1,):
        x = x.astype(accumulator(x.dtype))
        found = _of_rows(x)
        return x - found.shift, found
    return _from_sums(x, axes, context, spread)


def mean(x: Array, axes: Axes, context: Context = XLA) -> Array:
    return total(x, axes, context, divisor=math.prod(x.shape[axis] for axis in axes))


@jax.custom_jvp
def _of_rows(x: Array) -> Moments:
    """With no gradient to save them for, they need not leave the kernel that uses them."""
    size = x.shape[-1]
    fits = isinstance(size, int) and size <= _LONGEST_HELD_ROW
    return _on_platform(x, in_steps if fits else in_one_pass)


@functools.partial(jax.jit, static_argnums=1)
def _on_platform(x: Array, on_gpu: Callable[[Array], Moments]) -> Moments:
    """On a CPU, a reduction of several arrays is slow, and adds in one long chain."""
    return lax.platform_dependent(x, cuda=on_gpu, default=lambda x: _from_sums(x, (x.ndim - 1,))[1])


@jax.custom_jvp
def _saved(x: Array) -> Moments:
    """XLA would give each step a pass of its own if a gradient read its result."""
    return _on_platform(x, in_one_pass)


@_of_rows.defjvp
@_saved.defjvp
def _jvp(primals: Any, tangents: Any) -> tuple[Moments, Moments]:
    """d mean = mean(dx), and d variance = 2 mean((x - mean) dx)."""
    (x,), (dx,) = primals, tangents
    shift, offset, _ = found = _saved(x)
    of_mean, of_variance = (mean(a, (x.ndim - 1,)) for a in (dx, 2 * (x - shift - offset) * dx))
    return found, Moments(jnp.zeros_like(shift), of_mean, of_variance)


def in_steps(x: Array) -> Moments:
    """XLA makes one kernel of such a chain and its readers, as of a softmax."""
    shift = x.max(-1, keepdims=True, initial=-jnp.inf)
    offset = mean(x - shift, (x.ndim - 1,))
    return Moments(shift, offset, mean(jnp.square(x - shift - offset), (x.ndim - 1,)))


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


def _from_sums(
    x: Array, axes: Axes, context: Context = XLA, spread: Spread = LOCAL
) -> tuple[Array, Moments]:
    """A shift near the mean keeps the variance from cancelling."""
    wide, shift = accumulator(x.dtype), _shift(lax.stop_gradient(x), axes, context, spread)
    distance = polynomial([[x], [-shift]], wide, context)
    offset = spread.mean(mean(distance, axes, context))
    squares = spread.mean(mean(polynomial([[distance, distance]], wide, context), axes, context))
    variance = squares - offset * offset
    return distance, Moments(shift, offset, jnp.where(variance < 0, 0, variance))


def _shift(x: Array, axes: Axes, context: Context, spread: Spread) -> Array:
    """A sample's mean, which is exact for constant data. The first two ways save kernels."""
    sample = _sample(x, axes).astype(accumulator(x.dtype))
    if context.backend == "xla" and spread.axis_name is None and x.size:
        if spread.groups:
            return spread.in_groups(sample, functools.partial(_running_mean, others=axes))
        # A whole array may hold more digits than its dtype, since XLA drops pairs of casts.
        if x.dtype != sample.dtype and x.shape != sample.shape:
            # No element is nearer to the mean than its rounded value, which drops the sum's error.
            shares = sample / math.prod(sample.shape[axis] for axis in axes)
            digits = jnp.finfo(x.dtype).nmant
            return lax.reduce_precision(shares.sum(axes, keepdims=True), 8, digits)
    origin = spread.max(_first(sample, axes))
    return origin + spread.mean(mean(sample - origin, axes, context))


def _running_mean(x: Array, axis: int, others: Axes) -> Array:
    """Over `axis` and `others`, which are numbered as if it were not there. It keeps them all."""

    def merge(a: Any, b: Any) -> tuple[Array, Array]:
        (count, level), (other_count, other_level) = a, b
        share = jnp.where(count == 0, 1, other_count / (count + other_count))
        return count + other_count, level + (other_level - level) * share

    axes = sorted([axis, *(other + (other >= axis) for other in others)])
    start = (jnp.zeros_like(x, shape=()),) * 2
    return jnp.expand_dims(lax.reduce((jnp.ones_like(x), x), start, merge, axes)[1], axes)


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
