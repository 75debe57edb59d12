"""Pools of `(N, *sizes, channels)` on our own kernels, which `pool.cuh` describes.

A max pool's residuals say which tap of each window held its first maximum.
"""

import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, Shape, UnsupportedError
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.common.shapes import next_power_of_two
from jax_cudnn_ops.ops.common.windows import Pairs, Window
from jax_cudnn_ops.ops.pooling import reference, tiles
from jax_cudnn_ops.ops.pooling.geometry import Bins, Geometry
from jax_cudnn_ops.ops.pooling.tiles import Axis
from jax_cudnn_ops.runtime import custom_call, device, kernels, map_shards

_LONGEST_LOOP, _OUTPUTS_PER_LANE = 256, 16
_MOST_DILATED_TAPS = 9


def slower(window: Geometry, planes: int, dtype: np.dtype) -> str | None:
    """`planes` counts the channels of all items."""
    taps, outputs = math.prod(window.shape), planes * math.prod(window.output_sizes)
    too_small = sizes.too_few(planes * math.prod(window.sizes), 22)
    if isinstance(window, Bins):
        if any(map(operator.gt, window.output_sizes, window.sizes)):
            return "a thread takes all the windows over a pixel, and an axis that grows has many"
        return too_small or sizes.too_few(outputs, 18 if window.as_window() else 20, "windows")
    if taps > _LONGEST_LOOP and outputs < _OUTPUTS_PER_LANE * device.target().lanes:
        return "a thread takes a whole window, and these are few and large"
    if taps > _MOST_DILATED_TAPS and max(window.dilation) > 1 and max(window.strides) > 1:
        return "with dilation and strides, the gradient tries every tap at every pixel"
    return too_small


def slower_average(window: Geometry, planes: int, dtype: np.dtype) -> str | None:
    """XLA fuses an average with its neighbours, and falls far behind only in these cases."""
    if isinstance(window, Bins):
        if window.as_window():
            return "XLA is as fast where the windows do not overlap"
    elif dtype.itemsize > 2 or not _overlaps(window, 1 if min(window.strides) > 1 else 9):
        return "XLA is as fast, unless the type has 16 bits and large or strided windows overlap"
    return sizes.too_few(planes * math.prod(window.sizes), 24) or slower(window, planes, dtype)


def slower_stored_average(window: Geometry, planes: int, dtype: np.dtype) -> str | None:
    """Where nothing before it could be fused."""
    if dtype.itemsize != 4 or isinstance(window, Bins) or not _overlaps(window, 25):
        return "XLA is as fast, unless float32 windows of 25 pixels or more overlap"
    return sizes.too_few(planes * math.prod(window.sizes), 24) or slower(window, planes, dtype)


def _overlaps(window: Window, taps: int) -> bool:
    """Whether dense windows of at least so many taps overlap on every axis."""
    is_dense = max(window.dilation) == 1 and math.prod(window.shape) >= taps
    return is_dense and all(map(operator.lt, window.strides, window.shape))


def avg_pool(
    context: Context,
    x: Array,
    *,
    window: Geometry,
    counted: Pairs | None,
    transposed_to: Shape | None,
) -> Array:
    def kernel(x: Array) -> Array:
        item = transposed_to or (*window.output_sizes, x.shape[-1])
        y = ShapeDtypeStruct((len(x), *item), x.dtype)
        if transposed_to:
            return _launch(context, "backward", [x, None], [y], window, counted)[0]
        return _launch(context, "forward", [x], [y, None], window, counted)[0]

    return map_shards(kernel, [x], shards=context.shards(len(x)))


def _forward(context: Context, x: Array, *, training: bool, window: Geometry) -> list[Any]:
    *pixels, channels = shape = len(x), *window.output_sizes, x.shape[-1]
    taps = ShapeDtypeStruct((*pixels, channels * _tap_dtype(window).itemsize), np.uint8)
    outputs = [ShapeDtypeStruct(shape, x.dtype), taps if training else None]
    return _launch(context, "forward", [x], outputs, window, is_max=True)


def _backward(context: Context, saved: Saved, dy: Array, *, window: Geometry) -> list[Array]:
    """Each pixel sums `dy` over the windows whose maximum it was."""
    dx = ShapeDtypeStruct((len(dy), *window.sizes, dy.shape[-1]), dy.dtype)
    return _launch(context, "backward", [dy, saved.residuals], [dx], window, is_max=True)


def _residuals(operands: Any, y: Array, *, window: Geometry) -> Array:
    places = reference.first_maxima(operands[0], window)
    taps = jnp.zeros_like(places)
    for axis, size in enumerate(window.sizes):
        pixel = places // math.prod(window.sizes[axis + 1 :]) % size
        start = lax.broadcast_in_dim(reference.starts(window, axis), y.shape, [1 + axis])
        step = 1 if isinstance(window, Bins) else window.dilation[axis]
        tap = jnp.clip((pixel - start.astype(pixel.dtype)) // step, 0, window.shape[axis] - 1)
        taps = taps * _radices(window)[axis] + tap
    return taps.astype(_tap_dtype(window)).view(np.uint8)


max_pool = CustomVjp("native", "max_pool", reference.max_pool, _forward, _backward, _residuals)


def _radices(window: Geometry) -> Shape:
    """Of a tap's number. The last is a power of two, so that a mask gives the column."""
    return *window.shape[:-1], next_power_of_two(window.shape[-1])


def _tap_dtype(window: Geometry) -> np.dtype:
    return np.min_scalar_type(math.prod(_radices(window)) - 1)


def _launch(
    context: Context,
    name: str,
    inputs: Any,
    outputs: Any,
    window: Geometry,
    counted: Pairs | None = None,
    *,
    is_max: bool = False,
) -> list[Any]:
    """Runs the `"forward"` or `"backward"` kernel of a maximum, a mean or a sum."""
    dtype, (batch, *_, channels) = inputs[0].dtype, inputs[0].shape
    z, y, x = axes = Axis.three(window, counted or window.padding)
    steps = [n for axis in axes for n in (axis.span, axis.stride, axis.padding)]
    if max(math.prod(window.shape), channels, *steps) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 channels, taps, stride and padding")
    largest = max(inputs[0].size, outputs[0].size)
    first, *others = tiles.candidates(
        axes, batch, channels, dtype, is_backward=name == "backward", is_max=is_max
    )
    threads = kernels.THREADS * max(tiling["blocks"] for tiling in (first, *others))
    return kernels.launch(
        f"ops/pooling/pool_{name}",
        inputs,
        outputs,
        tilings=others if custom_call.is_worth_timing(context.options, largest) else (),
        T=dtype,
        Index=kernels.index_type(largest, threads, *(axis.reach for axis in axes)),
        Tap=_tap_dtype(window),
        Z=z.source,
        Y=y.source,
        X=x.source,
        kBatch=batch,
        kChannels=channels,
        kRadix=_radices(window)[-1],
        kIsMax=is_max,
        kIsMean=counted is not None,
        kTraining=outputs[-1] is not None,
        **first,
    )
