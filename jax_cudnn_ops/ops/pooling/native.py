"""Pools of `(N, *sizes, channels)` on our own kernels, which `pool.cuh` describes.

A max pool's residuals say which tap of each window held its first maximum.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, Shape, UnsupportedError
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.ops.pooling import reference
from jax_cudnn_ops.runtime import device, kernels

_LARGEST_TILE = 8  # A thread keeps a sum for each of its tile's pixels.
_LONGEST_LOOP, _OUTPUTS_PER_LANE = 256, 16


def slower(window: Window, planes: int, dtype: np.dtype) -> str | None:
    """`planes` counts the channels of all items."""
    is_few = planes * math.prod(window.output_sizes) < _OUTPUTS_PER_LANE * device.target().lanes
    if math.prod(window.shape) > _LONGEST_LOOP and is_few:
        return "a thread takes a whole window, and these are few and large"
    return sizes.too_few(planes * math.prod(window.sizes), 22)


def slower_average(window: Window, planes: int, dtype: np.dtype) -> str | None:
    """XLA fuses an average with its neighbours, and falls far behind only in this case."""
    overlaps = all(1 < step < size for step, size in zip(window.strides, window.shape, strict=True))
    if dtype.itemsize > 2 or not overlaps:
        return "XLA is as fast, unless the type has 16 bits and strided windows overlap"
    return sizes.too_few(planes * math.prod(window.sizes), 24) or slower(window, planes, dtype)


def avg_pool(
    context: Context, x: Array, *, window: Window, divisor: str, transposed_to: Shape | None
) -> Array:
    def kernel(x: Array) -> Array:
        if transposed_to is None:
            return _forward(context, x, training=False, window=window, divisor=divisor)[0]
        return _scatter(x, None, window, divisor)

    return lax.collapse(jax.vmap(kernel)(x.reshape(context.shards(len(x)), -1, *x.shape[1:])), 0, 2)


def _forward(
    context: Context, x: Array, *, training: bool, window: Window, divisor: str | None = None
) -> list[Any]:
    """With no `divisor`, the maximum."""
    y = ShapeDtypeStruct((len(x), *window.output_sizes, x.shape[-1]), x.dtype)
    outputs = [y, _taps_type(y, window) if training else None]
    return _launch(
        "forward", [x], outputs, window.output_sizes, window, divisor, kTraining=training
    )


def _backward(context: Context, saved: Saved, dy: Array, *, window: Window) -> list[Array]:
    return [_scatter(dy, saved.residuals, window, None)]


def _residuals(operands: Any, y: Array, *, window: Window) -> Array:
    places = reference.first_maxima(operands[0], window)
    taps = jnp.zeros_like(places)
    for axis, size in enumerate(window.sizes):
        pixel = places // math.prod(window.sizes[axis + 1 :]) % size
        start = lax.broadcasted_iota(places.dtype, y.shape, 1 + axis) * window.strides[axis]
        tap = jnp.clip(pixel - start + window.padding[axis][0], 0, window.shape[axis] - 1)
        taps = taps * window.shape[axis] + tap
    return taps.astype(_tap_dtype(window)).view(np.uint8)


max_pool = CustomVjp("native", "max_pool", reference.max_pool, _forward, _backward, _residuals)


def _scatter(dy: Array, taps: Array | None, window: Window, divisor: str | None) -> Array:
    """Each pixel sums `dy` over the windows whose maximum it was, or `dy / count` over all its."""
    dx = ShapeDtypeStruct((len(dy), *window.sizes, dy.shape[-1]), dy.dtype)
    axes = zip(window.sizes, window.padding, _tile(window), strict=True)
    tiles = [-(-(low + size) // tile) - low // tile for size, (low, _), tile in axes]
    return _launch("backward", [dy, taps], [dx], tiles, window, divisor)[0]


def _tap_dtype(window: Window) -> np.dtype:
    return np.min_scalar_type(math.prod(window.shape) - 1)


def _taps_type(y: Any, window: Window) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((*y.shape[:-1], y.shape[-1] * _tap_dtype(window).itemsize), np.uint8)


def _tile(window: Window) -> list[int]:
    """The pixels of one stride lie under the same windows, so a thread takes them together."""
    tile: list[int] = []
    for stride in reversed(window.strides):
        tile.insert(0, stride if stride * math.prod(tile) <= _LARGEST_TILE else 1)
    return tile


def _launch(
    name: str, inputs: Any, outputs: Any, grid: Any, window: Window, divisor: Any, **constants: Any
) -> Any:
    """Each thread takes some channels of one point of `grid`."""
    dtype, (batch, *_, channels) = inputs[0].dtype, inputs[0].shape
    lows = [low for low, _ in window.padding]
    if max(math.prod(window.shape), *window.strides, *lows, channels) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 channels, taps, stride and padding")
    numbers = window.sizes, window.output_sizes, window.shape, window.strides, lows, _tile(window)
    axes = [(1, 1, 1, 1, 0, 1)] * (3 - len(lows)) + list(zip(*numbers, strict=True))
    width = kernels.vector_width(channels, dtype)
    threads = batch * math.prod(grid) * channels // width
    reach = max(max(sum(axis[:5]), axis[1] * axis[3] + axis[2]) for axis in axes)
    z, y, x = (f"Axis<{', '.join(map(str, axis))}>" for axis in axes)
    return kernels.launch(
        f"ops/pooling/pool_{name}",
        inputs,
        outputs,
        blocks=kernels.count_blocks(threads),
        T=dtype,
        Index=kernels.index_type(inputs[0].size, outputs[0].size, reach),
        Tap=_tap_dtype(window),
        Z=z,
        Y=y,
        X=x,
        kBatch=batch,
        kChannels=channels,
        kWidth=width,
        kIsMax=divisor is None,
        kDivisor=kernels.enumerator("Count", divisor or "one"),
        **constants,
    )
