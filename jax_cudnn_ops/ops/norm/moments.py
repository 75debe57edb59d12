"""A mean and a variance that do not cancel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import XLA, Context, Shape, accumulator
from jax_cudnn_ops.ops.common.shapes import kept, with_size
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.ops.reduction.primitives import total

Axes = tuple[int, ...]
_SAMPLE = 32
_ROUNDINGS = 64  # More than a long sum of equal numbers is off by.
_LONGEST_HELD_ROW = 8192  # That a block of threads keeps in its registers.
_GUARD_BITS = 3  # That a variance keeps beyond the dtype of its data.
_MANY_COLUMNS = 8192  # XLA gives a block of threads 32, so fewer leave much of a large GPU idle.
_SHORTEST_STRIP = 16


class Moments(NamedTuple):
    """The mean is `shift + offset`. Kept apart, they hold more digits than one float does."""

    shift: Array  # Has no derivative, since any shift gives the same function.
    offset: Array
    variance: Array

    def unless_empty(self, count: Array) -> "Moments":
        """No elements have no mean, as in `jnp.mean`."""
        return Moments(self.shift, *(jnp.where(count > 0, a, jnp.nan) for a in self[1:]))


class Spread(NamedTuple):
    """What else shares one statistic: the shards along mesh axes, and groups of channels."""

    axis_name: Any = None
    groups: tuple[int, Any] | None = None  # The channels' axis, and the number of groups.

    def mean(self, x: Array) -> Array:
        return self._combine(x, jnp.mean, lax.pmean)

    def max(self, x: Array) -> Array:
        return self._combine(x, jnp.max, lax.pmax)

    def sum(self, arrays: Any) -> Any:
        """Over the shards alone."""
        return arrays if self.axis_name is None else lax.psum(arrays, self.axis_name)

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
        wide = x.astype(accumulator(x.dtype))
        found = _of_rows(wide, x.dtype)
        return wide - found.shift, found
    return _from_sums(x, axes, context, spread)


def under_mask(
    x: Array, mask: Array, axes: Axes, context: Context = XLA, spread: Spread = LOCAL
) -> tuple[Array, Array, Moments]:
    """The count of places where `mask` is true, and `centre` by those. With none, all are zero."""
    wide = accumulator(x.dtype)
    shape = [x.shape[axis] if axis in axes else size for axis, size in enumerate(mask.shape)]
    count = spread.sum(jnp.broadcast_to(mask, shape).sum(axes, wide, keepdims=True))

    def average(a: Array) -> Array:
        return spread.sum(total(a, axes, context)) / jnp.maximum(count, 1)

    # A sample might miss every such place. The maximum is exact for constant data.
    known = lax.stop_gradient(x).astype(wide)
    rough = average(jnp.where(mask, known, 0))
    top = spread.max(jnp.where(mask, known, -jnp.inf).max(axes, keepdims=True, initial=-jnp.inf))
    shift = jnp.where(
        abs(top - rough) < _ROUNDINGS * float(jnp.finfo(wide).eps) * abs(rough), top, rough
    )

    distance = polynomial([[x], [-shift]], wide, context)
    counted = jnp.where(mask, distance, 0)
    offset, squares = average(counted), average(polynomial([[counted, counted]], wide, context))
    return count, distance, Moments(shift, offset, _variance(offset, squares))


def pooled(*parts: Array, total: Callable[[Any], Any]) -> tuple[Array, Moments]:
    """The count and the moments of a whole, which are zero if it is empty.

    Each of its parts gives a count, a shift, and the sums of its distances from that and of their
    squares. `total` adds a tuple of such arrays over the parts.
    """
    counts, shifts, sums, squares = parts
    count, weighted = total((counts, counts * shifts))
    divisor = jnp.maximum(count, 1)
    shift = weighted / divisor
    moves = shifts - shift
    sums, squares = total((sums + counts * moves, squares + moves * (2 * sums + counts * moves)))
    return count, Moments(shift, sums / divisor, _variance(sums / divisor, squares / divisor))


def mean(x: Array, axes: Axes, context: Context = XLA) -> Array:
    return total(x, axes, context, divisor=math.prod(x.shape[axis] for axis in axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _of_rows(x: Array, stored: np.dtype) -> Moments:
    """With no gradient to save them for, they need not leave the kernel that uses them."""
    size = x.shape[-1]
    fits = isinstance(size, int) and size <= _LONGEST_HELD_ROW
    return _on_platform(x, in_steps if fits else in_one_pass)


@functools.partial(jax.jit, static_argnums=1)
def _on_platform(x: Array, on_gpu: Callable[[Array], Moments]) -> Moments:
    """On a CPU, a reduction of several arrays is slow, and adds in one long chain."""
    return lax.platform_dependent(x, cuda=on_gpu, default=lambda x: _from_sums(x, (x.ndim - 1,))[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _saved(x: Array, stored: np.dtype) -> Moments:
    """XLA would give each step a pass of its own if a gradient read its result."""
    size, spare_bits = x.shape[-1], jnp.finfo(x.dtype).nmant - jnp.finfo(stored).nmant
    if isinstance(size, int) and 0 < size <= 2 ** (spare_bits - _GUARD_BITS):
        return from_first(x)
    return _on_platform(x, in_one_pass)


@_of_rows.defjvp
@_saved.defjvp
def _jvp(stored: np.dtype, primals: Any, tangents: Any) -> tuple[Moments, Moments]:
    """d mean = mean(dx), and d variance = 2 mean((x - mean) dx)."""
    (x,), (dx,) = primals, tangents
    shift, offset, _ = found = _saved(x, stored)
    means = [mean(a, (x.ndim - 1,)) for a in (dx, 2 * (x - shift - offset) * dx)]
    # XLA would take these sums in one kernel with their readers, which is slow on most rows.
    return found, Moments(jnp.zeros_like(shift), *lax.optimization_barrier(means))


def in_steps(x: Array) -> Moments:
    """XLA makes one kernel of such a chain and its readers, as of a softmax."""
    shift = x.max(-1, keepdims=True, initial=-jnp.inf)
    offset = mean(x - shift, (x.ndim - 1,))
    return Moments(shift, offset, mean(jnp.square(x - shift - offset), (x.ndim - 1,)))


def from_first(x: Array) -> Moments:
    """Plain sums, the cheapest. An outlier in first place costs the variance `log2(size)` bits."""
    first = x[..., :1]
    lead = first - x
    shares = lead / x.shape[-1]  # Or that outlier's square would overflow `size` times as soon.
    offset, squares = (a.sum(-1, keepdims=True) for a in (shares, shares * lead))
    return Moments(first, -offset, _variance(offset, squares))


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

    def average(a: Array) -> Array:
        if strip := strip_axes(x.shape, axes, context):
            return spread.mean(mean(mean(a, strip), axes[:1]))
        return spread.mean(mean(a, axes, context))

    offset, squares = average(distance), average(polynomial([[distance, distance]], wide, context))
    return distance, Moments(shift, offset, _variance(offset, squares))


def strip_axes(shape: Shape, axes: Axes, context: Context) -> Axes:
    """Those of an image's `axes` to sum first, if XLA would give the whole sum too few threads."""
    is_static = all(isinstance(size, int) for size in shape)
    if context.backend != "xla" or not is_static or {0, len(shape) - 1} & set(axes):
        return ()
    is_long = math.prod(shape[axis] for axis in axes[1:]) >= _SHORTEST_STRIP
    return axes[1:] if is_long and math.prod(kept(shape, axes)) < _MANY_COLUMNS else ()


def _variance(offset: Array, mean_square: Array) -> Array:
    variance = mean_square - offset * offset
    return jnp.where(variance < 0, 0, variance)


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
    origin = spread.max(first_along(sample, axes))
    return origin + spread.mean(mean(sample - origin, axes, context))


def _running_mean(x: Array, axis: int, others: Axes) -> Array:
    """Over `axis` and `others`, which are numbered as if it were not there. It keeps them all."""

    def merge(a: Any, b: Any) -> tuple[Array, Array]:
        (count, level), (other_count, other_level) = a, b
        share = jnp.where(count == 0, 1, other_count / (count + other_count))
        return count + other_count, level + (other_level - level) * share

    axes = sorted([axis, *(other + (other >= axis) for other in others)])
    # Along anything but rows, XLA would give one thread the whole of such a reduction.
    rows = lax.collapse(jnp.moveaxis(x, axes, range(-len(axes), 0)), x.ndim - len(axes))
    start = (jnp.zeros_like(x, shape=()),) * 2
    _, level = lax.reduce((jnp.ones_like(rows), rows), start, merge, [rows.ndim - 1])
    return jnp.expand_dims(level, axes)


def first_along(x: Array, axes: Axes) -> Array:
    """It keeps `axes`. Zero if they are empty."""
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
