"""Pools of `(N, *sizes, channels)` in `lax`."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator, sharding
from jax_cudnn_ops.ops.common.windows import Pairs, Window, is_zero
from jax_cudnn_ops.ops.pooling.geometry import Bins, Geometry


def _reduce(window: Geometry, operands: Any, start: Any, combine: Any) -> Any:
    if isinstance(window, Bins):
        for axis in window.shrinking_first():
            taps = jax.tree.map(functools.partial(_taps, window, axis), operands, start)
            operands = lax.reduce(taps, start, combine, [axis + 2])
        return operands
    shape, strides, dilation = ((1, *n, 1) for n in (window.shape, window.strides, window.dilation))
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(operands, start, combine, shape, strides, padding, None, dilation)


def _taps(bins: Bins, axis: int, x: Array, fill: Any) -> Array:
    """Splits a spatial axis into the bins and their pixels. Short bins end in `fill`."""
    shape = bins.output_sizes[axis], bins.shape[axis]
    if bins.is_even(axis):
        return x.reshape(*x.shape[: axis + 1], *shape, *x.shape[axis + 2 :])
    starts, stops = bins.bounds(axis)
    pixels = starts[:, None] + lax.broadcasted_iota(starts.dtype, shape, 1)
    taps = jnp.take(x, pixels, axis + 1, mode="clip")
    is_inside = lax.broadcast_in_dim(pixels < stops[:, None], taps.shape, (axis + 1, axis + 2))
    return jnp.where(is_inside, taps, fill)


def starts(window: Geometry, axis: int) -> Array:
    """The place of each window's first tap along a spatial axis."""
    if isinstance(window, Bins):
        return window.bounds(axis)[0]
    return jnp.arange(window.output_sizes[axis]) * window.strides[axis] - window.padding[axis][0]


def count(window: Geometry, counted: Pairs | None, dtype: np.dtype) -> Array | float:
    """In closed form, since XLA would evaluate a pool of ones while it compiles."""
    if counted is None:
        return 1.0
    total: Any = 1.0
    for axis, (low, high) in enumerate(counted):
        if isinstance(window, Bins) and not window.is_even(axis):
            first, stop = window.bounds(axis)
        elif isinstance(window, Window) and (low, high) != window.padding[axis]:
            ends, start = (-low, window.sizes[axis] + high), starts(window, axis)
            taps = (-((start - end) // window.dilation[axis]) for end in ends)
            first, stop = (jnp.clip(tap, 0, window.shape[axis]) for tap in taps)
        else:
            total = total * window.shape[axis]
            continue
        others = [other for other in range(len(counted) + 2) if other != axis + 1]
        total = total * jnp.expand_dims(stop - first, others).astype(dtype)
    return total


def avg_pool(x: Array, *, window: Geometry, counted: Pairs | None) -> Array:
    """Each window's sum, over the number of its taps in the data and in the `counted` padding.

    With None it is not divided.
    """
    is_tiling = isinstance(window, Window) and window.strides == window.spans == window.shape
    if is_tiling and is_zero(window.padding) and 0 not in window.output_sizes:
        return _mean_of_tiles(x, window, counted)
    return _mean(x, window, counted)


def _mean(x: Array, window: Geometry, counted: Pairs | None) -> Array:
    wide = accumulator(x.dtype)
    sums = _reduce(window, x.astype(wide), np.zeros((), wide), lax.add)
    return (sums / count(window, counted, wide)).astype(x.dtype)


_mean_of_tiles = jax.custom_jvp(_mean, nondiff_argnums=[1, 2])


@_mean_of_tiles.defjvp
def _by_reshape(window: Any, counted: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Its transpose is a broadcast. That of `reduce_window` tries every tap at every pixel."""
    (x,), (tangent,) = primals, tangents
    covered = tuple(map(operator.mul, window.output_sizes, window.shape))
    tangent = lax.slice(tangent, [0] * x.ndim, (x.shape[0], *covered, x.shape[-1]))
    bins = Bins(covered, window.output_sizes)
    return _mean_of_tiles(x, window, counted), _mean(tangent, bins, counted)


def max_pool(x: Array, *, window: Geometry) -> Array:
    return _maximum(window, x)


def _lowest(dtype: np.dtype) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.array(False if dtype == np.bool_ else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(-np.inf).astype(dtype)  # Some 8-bit types have none.
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _maximum(window: Geometry, x: Array) -> Array:
    return _reduce(window, x, _lowest(x.dtype), lax.max)


@_maximum.defjvp
def _first_maximum(window: Geometry, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """dy = dx at the first argmax of each window.

    JAX's own rule rounds float64 tangents, and may give the gradient to padding.
    """
    (x,), (tangent,) = primals, tangents
    y = _maximum(window, x)
    (batch, *_, channels), pixels = x.shape, math.prod(window.sizes)
    if 0 in (x.size, y.size):
        return y, jnp.zeros_like(y)
    picked = jnp.take_along_axis(
        tangent.astype(accumulator(x.dtype)).reshape(batch, pixels, channels),
        first_maxima(x, window).reshape(batch, math.prod(window.output_sizes), channels),
        axis=1,
        fill_value=0,
    )
    return y, picked.reshape(y.shape).astype(x.dtype)


def first_maxima(x: Array, window: Geometry) -> Array:
    """The number of the pixel that holds each window's first maximum, or one past the last."""
    pixels = math.prod(window.sizes)

    def first_larger(a: Any, b: Any) -> tuple[Array, Array]:
        is_tied = (a[0] == b[0]) | (jnp.isnan(a[0]) & jnp.isnan(b[0]))
        keep = jnp.where(is_tied, a[1] < b[1], (a[0] > b[0]) | jnp.isnan(a[0]))
        return jnp.where(keep, a[0], b[0]), jnp.where(keep, a[1], b[1])

    places = jnp.arange(pixels, dtype=jnp.int32).reshape(*window.sizes, 1)
    operands = sharding.vary_together([lax.stop_gradient(x), jnp.broadcast_to(places, x.shape)])
    start = (
        jnp.full_like(x, _lowest(x.dtype), shape=()),
        jnp.full_like(x, pixels, jnp.int32, shape=()),
    )
    return _reduce(window, tuple(operands), start, first_larger)[1]
