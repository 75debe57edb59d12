"""`grid_sample` on our own kernels, which read each operand in its own dtype."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, CustomVjp, Saved, UnsupportedError, accumulator, type_of
from jax_cudnn_ops.core.dtypes import promote
from jax_cudnn_ops.ops.common.shapes import next_power_of_two
from jax_cudnn_ops.ops.sampling import reference
from jax_cudnn_ops.ops.sampling.reference import Sampler
from jax_cudnn_ops.runtime import kernels


def _forward(
    context: Context, x: Array, grid: Array, *, training: bool, sampler: Sampler
) -> tuple[Array, None]:
    shape = [len(x), *grid.shape[1:-1]]
    shape.insert(sampler.band % x.ndim, x.shape[sampler.band])
    y = ShapeDtypeStruct(shape, promote(x, grid))
    return _launch("forward", [x, grid], [y], y, sampler)[0], None


def _backward(context: Context, saved: Saved, dy: Array, *, sampler: Sampler) -> list[Any]:
    """For `y = sum(w(p) x)` over a point's taps: `dx += w dy`, and `dp = sum(w'(p) x dy)`."""
    (x, grid), (wants_image, wants_grid) = saved.operands, saved.wanted
    if wants_image and context.options.deterministic:
        raise UnsupportedError("the kernel's gradient of the image is not deterministic")
    dx = jnp.zeros(x.shape, accumulator(dy.dtype)) if wants_image else None
    outputs = [dx, type_of(grid) if wants_grid else None]
    wants = dict(kWantsImage=wants_image, kWantsGrid=wants_grid)
    dx, dgrid = _launch("backward", [x, grid, dy], outputs, dy, sampler, **wants)
    return [None if dx is None else dx.astype(x.dtype), dgrid]


grid_sample = CustomVjp("native", "grid_sample", reference.grid_sample, _forward, _backward)


def _launch(
    name: str, inputs: Any, outputs: Any, y: Any, sampler: Sampler, **constants: Any
) -> list[Any]:
    x, grid, *_ = inputs
    channels, points = x.shape[sampler.band], math.prod(grid.shape[1:-1])
    *_, slices, rows, columns = 1, *sampler.sizes(x)
    if max(slices, rows, columns, channels) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 channels, and pixels along an axis")
    width, lanes = _share(sampler, channels, y.dtype, constants.get("kWantsImage", False))
    return kernels.launch(
        f"ops/sampling/sample_{name}",
        inputs,
        outputs,
        blocks=kernels.count_blocks(len(x) * points * lanes),
        Image=x.dtype,
        Grid=grid.dtype,
        Result=y.dtype,
        Index=kernels.index_type(x.size, grid.size, y.size),
        kMode=kernels.enumerator("Mode", sampler.mode),
        kPadding=kernels.enumerator("Padding", sampler.padding_mode),
        kAlignsCorners=sampler.align_corners,
        kInPixels=sampler.in_pixels,
        kChannelsFirst=sampler.channels_first,
        kRank=grid.shape[-1],
        kBatch=len(x),
        kSlices=slices,
        kRows=rows,
        kColumns=columns,
        kChannels=channels,
        kPoints=points,
        kWidth=width,
        kLanes=lanes,
        **constants,
    )


def _share(sampler: Sampler, channels: int, dtype: Any, adds_atomically: bool) -> tuple[int, int]:
    """A thread's channels at a time, and a point's threads."""
    if sampler.channels_first:
        return 1, 1
    width = kernels.vector_width(channels, accumulator(dtype) if adds_atomically else dtype)
    if adds_atomically and width < 4:
        width = 1  # Narrower atomic additions merge only across a warp's lanes.
    vectors = channels // width
    if vectors <= 3 and not adds_atomically:
        return width, 1  # Each lane works out the point's taps anew.
    return width, min(32, next_power_of_two(vectors))
