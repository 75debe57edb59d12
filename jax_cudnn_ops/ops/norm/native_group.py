"""Group norm on our own kernels, which `group_norm.cuh` describes.

The residuals are each group's three statistics.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, UnsupportedError, type_of
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.moments import Spread, centre
from jax_cudnn_ops.runtime import device, kernels

_LINE = 128  # Bytes.
_MOST_GROUPS = 1024  # In a part, whose statistics lie in shared memory.


class _Pass(NamedTuple):
    name: str
    inputs: int  # Of the size of `x`.
    resident_blocks: int  # On a multiprocessor.
    depth: int  # The pixels that a thread's registers then have room for.
    slice_bytes: int  # What a block can expect to find again in its registers or in L2.


_FORWARD = _Pass("forward", inputs=1, resident_blocks=3, depth=8, slice_bytes=100_000)
_BACKWARD = _Pass("backward", inputs=2, resident_blocks=2, depth=6, slice_bytes=150_000)


class _Tiles(NamedTuple):
    """A part spans so many channels, and is cut into slices of so many pixels."""

    span: int
    slices: int
    slice_pixels: int


def too_wide(dtype: Any, size: int) -> str | None:
    if size > kernels.THREADS * kernels.vector_width(size, dtype):
        return f"groups of {size} channels are too wide for the kernel"
    return None


def _forward(context: Context, *operands: Array, training: bool, **params: Any) -> list[Array]:
    (x, scale, _), groups = operands, params["num_groups"]
    statistics = ShapeDtypeStruct((len(x), groups, 3), scale.dtype)
    return _launch(_FORWARD, _cut(_FORWARD, x, groups), operands, [statistics], **params)


def _backward(context: Context, saved: Saved, dy: Array, **params: Any) -> Sequence[Array]:
    """For `z`, `x` normalised, and `g = scale f' dy`: `dx = (g - mean(g) - z mean(g z)) / std`."""
    x, scale, bias = saved.operands
    tiles = _cut(_BACKWARD, x, params["num_groups"])
    shares = ShapeDtypeStruct((len(x), tiles.slices, x.shape[2]), scale.dtype)
    inputs = [*saved.operands, saved.residuals, dy]
    dx, dscale, dbias = _launch(_BACKWARD, tiles, inputs, [shares, shares], **params)

    def total(parts: Array, parameter: Array) -> Array:
        return parts.reshape(len(parameter), -1, x.shape[2]).sum(1)

    return dx, total(dscale, scale), total(dbias, bias)


def _residuals(operands: Any, y: Array, *, num_groups: int, epsilon: float, **__: Any) -> Array:
    x = operands[0]
    _, (shift, offset, variance) = centre(x, (1,), spread=Spread(groups=(2, num_groups)))
    statistics = jnp.stack([shift, offset, lax.rsqrt(variance + epsilon)], -1)
    return statistics[:, 0, :: x.shape[2] // num_groups]


group_norm = CustomVjp(
    "native", "group_norm", reference.group_norm, _forward, _backward, _residuals, sees_operand=True
)


def _launch(
    which: _Pass,
    tiles: _Tiles,
    inputs: Sequence[Array],
    summaries: Sequence[ShapeDtypeStruct],
    *,
    num_groups: int,
    epsilon: float,
    function: Activation,
) -> list[Array]:
    """Gives an array like `x`, and then the `summaries`."""
    x, scale, bias, *_ = inputs
    batch, pixels, channels = x.shape
    parts = batch * channels // tiles.span
    if max(pixels, parts, channels) >= 2**29:
        raise UnsupportedError("the kernel takes under 2^29 pixels, channels and groups")
    counters = jnp.zeros((parts, 1 + tiles.slices), jnp.int32)
    reports = ShapeDtypeStruct((batch, num_groups, tiles.slices, 2), scale.dtype)
    return kernels.launch(
        f"ops/norm/group_norm_{which.name}",
        inputs,
        [type_of(x), *summaries, *([counters, reports] if tiles.slices > 1 else [None, None])],
        blocks=parts * tiles.slices,
        T=x.dtype,
        kActivation=kernels.enumerator("Activation", function.kind),
        kCoef=function.coef,
        kEpsilon=epsilon,
        kPixels=pixels,
        kChannels=channels,
        kGroupSize=channels // num_groups,
        kScaleStride=channels * (len(scale) > 1),
        kBiasStride=channels * (len(bias) > 1),
        kTileChannels=tiles.span,
        kWidth=kernels.vector_width(tiles.span, x.dtype),
        kSlices=tiles.slices,
        kSlicePixels=tiles.slice_pixels,
        kDepth=min(which.depth, tiles.slice_pixels // _rows(x, tiles.span)),
        kResidentBlocks=which.resident_blocks,
    )[:-2]


def _cut(which: _Pass, x: Array, num_groups: int) -> _Tiles:
    """The GPU takes the parts in equal rounds, with as many in each as its caches hold."""
    (batch, pixels, channels), span = x.shape, _span(x, num_groups)
    parts, part_bytes = batch * channels // span, which.inputs * pixels * span * x.itemsize
    blocks = which.resident_blocks * device.target().multiprocessors
    rounds = -(-parts // max(1, blocks * which.slice_bytes // part_bytes))
    most_slices = max(1, blocks // -(-parts // rounds))
    rows = _rows(x, span)
    steps = -(-pixels // rows)
    slice_pixels = rows * max(min(which.depth, steps), -(-steps // most_slices))
    return _Tiles(span, -(-pixels // slice_pixels), slice_pixels)


def _span(x: Array, num_groups: int) -> int:
    """Whole groups and cache lines, in full vectors, with work for every thread."""
    _, pixels, channels = x.shape

    def is_enough(span: int) -> bool:
        is_packed = kernels.vector_width(span, x.dtype) == kernels.vector_width(channels, x.dtype)
        return is_packed and span * x.itemsize >= _LINE and pixels >= 4 * _rows(x, span)

    counts = [n for n in range(1, min(num_groups, _MOST_GROUPS) + 1) if num_groups % n == 0]
    spans = [n * channels // num_groups for n in counts]
    spans = [span for span in spans if _rows(x, span)]
    return next(filter(is_enough, spans), spans[-1])


def _rows(x: Array, span: int) -> int:
    """The pixels that a block takes in one step."""
    return kernels.THREADS // (span // kernels.vector_width(span, x.dtype))
