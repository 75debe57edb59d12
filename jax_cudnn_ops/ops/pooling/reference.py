"""Pools of `(N, *sizes, channels)` in `lax`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator, sharding
from jax_cudnn_ops.ops.common.windows import Window


def _reduce(window: Window, operands: Any, start: Any, combine: Any) -> Any:
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(
        operands, start, combine, (1, *window.shape, 1), (1, *window.strides, 1), padding
    )


def count(window: Window, divisor: str, dtype: np.dtype) -> Array | float:
    """In closed form, since XLA would evaluate a pool of ones while it compiles."""
    if divisor != "pixels":
        taps = math.prod(window.shape) if divisor == "taps" else 1
        return float(taps) if isinstance(taps, int) else taps
    shape, pixels = (1, *window.output_sizes, 1), jnp.ones((), dtype)
    axes = zip(window.sizes, window.shape, window.strides, window.padding, strict=True)
    for axis, (size, taps, stride, (low, _)) in enumerate(axes, 1):
        start = lax.broadcasted_iota(jnp.result_type(int), shape, axis) * stride - low
        pixels *= (jnp.clip(start + taps, 0, size) - jnp.clip(start, 0, size)).astype(dtype)
    return pixels


def avg_pool(x: Array, *, window: Window, divisor: str) -> Array:
    """Each window's sum, over `"one"`, or its number of `"taps"` or of `"pixels"`."""
    sums = _reduce(window, x.astype(accumulator(x.dtype)), 0.0, lax.add)
    return (sums / count(window, divisor, sums.dtype)).astype(x.dtype)


def max_pool(x: Array, *, window: Window) -> Array:
    return _maximum(window, x)


def _lowest(dtype: np.dtype) -> np.ndarray:
    if not jnp.issubdtype(dtype, jnp.floating):
        return np.array(False if dtype == np.bool_ else jnp.iinfo(dtype).min, dtype)
    infinity = np.array(-np.inf).astype(dtype)  # Some 8-bit types have none.
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _maximum(window: Window, x: Array) -> Array:
    return _reduce(window, x, _lowest(x.dtype), lax.max)


@_maximum.defjvp
def _first_maximum(window: Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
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


def first_maxima(x: Array, window: Window) -> Array:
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
