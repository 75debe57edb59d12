"""`resize` and its transpose on one kernel, which `resize.cu` describes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, Need, accumulator
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.resize.axis import Axis
from jax_cudnn_ops.ops.resize.reference import cheapest_order
from jax_cudnn_ops.runtime import device, kernels, map_shards

_FEW_CHANNELS = 4
_TILES = (1, 2, 4, 8, 16)
_MOST_SUMS = 32  # That a thread keeps in registers.
_MOST_TAPS = 256  # Of one output in one pass.
_BYTES_IN_FLIGHT = 128  # That a thread loads before it needs them.


def slower(axes: Sequence[Axis], planes: int) -> str | None:
    """For both passes. `planes` counts the channels of all items."""
    if sum(not axis.is_kept for axis in axes) < 2:
        return "XLA is as fast along one axis"
    if any(max(axis.span(), axis.transpose().span()) > _MOST_TAPS for axis in axes):
        return f"a thread takes all the taps of a pixel, and these number over {_MOST_TAPS}"
    pixels = max(math.prod(axis.old for axis in axes), math.prod(axis.new for axis in axes))
    return sizes.too_few(planes * pixels, 22)


def needs(axes: Sequence[Axis], channels: int) -> Need:
    """For one pass. The kernel saves less time than it takes to store the larger array again."""
    if axes[0].filter.is_nearest:
        return Need.EAGER_CALL
    if channels <= (_FEW_CHANNELS if axes[0].filter.method == "cubic" else 1):
        return Need.NOTHING  # Only here it saves more, as XLA's gathers read scattered pixels.
    inputs, outputs = math.prod(a.inputs for a in axes), math.prod(a.outputs for a in axes)
    return Need.STORED_OPERAND if inputs >= 3 * outputs else Need.EAGER_CALL


def resize(context: Context, x: Array, *, axes: Sequence[Axis]) -> Array:
    """Of `(N, *sizes, channels)`."""

    def shard(x: Array) -> Array:
        for places in _passes(axes):
            x = _pass(x, axes, places)
        return x

    return map_shards(shard, [x], shards=context.shards(len(x)))


def _passes(axes: Sequence[Axis]) -> list[list[int]]:
    """The axes of each launch. Taken together they save memory traffic, but multiply their taps."""
    passes: list[list[int]] = []
    for at in cheapest_order(axes):
        if passes and math.prod(axes[i].span() for i in (*passes[-1], at)) <= _MOST_TAPS:
            passes[-1].append(at)
        else:
            passes.append([at])
    return passes


def _pass(x: Array, axes: Sequence[Axis], places: Sequence[int]) -> Array:
    """The axes before those in `places` count as batch, and those after them as channels."""

    def kept(size: int) -> Axis:
        return Axis(size, size, axes[0].filter)

    low, high = min(places), max(places) + 1
    before, after = x.shape[: 1 + low], x.shape[1 + high :]
    batch, channels = math.prod(before), math.prod(after)
    own = [axes[at] if at in places else kept(x.shape[1 + at]) for at in range(low, high)]
    result = ShapeDtypeStruct((*before, *(axis.outputs for axis in own), *after), x.dtype)
    width = kernels.vector_width(channels, x.dtype)
    if len(own) == 1 and channels // width >= 8:
        own.append(kept(1))  # Tiles lie along Y, and suit it if its rows are long enough.
    slices, rows, columns = [kept(1)] * (3 - len(own)) + own
    per_row = batch * slices.outputs * columns.outputs * channels // width
    tile = _tile(rows, slices.span() * columns.span(), width, per_row)

    tables: list[Array | None] = []
    types: dict[str, Any] = {}
    for name, axis, n in zip("ZYX", (slices, rows, columns), (1, tile, 1), strict=True):
        table = (None, None) if axis.is_kept else axis.table(accumulator(x.dtype), n)
        tables += [part if part is None else jnp.asarray(part) for part in table]
        types[name] = f"Axis<{axis.inputs}, {axis.outputs}, {axis.span(n)}, {n}>"
    threads = per_row * -(-rows.outputs // tile)
    return kernels.launch(
        "ops/resize/resize",
        [x, *tables],
        [result],
        blocks=kernels.count_blocks(threads),
        T=x.dtype,
        Index=kernels.index_type(x.size, result.size, *(a.size for a in tables if a is not None)),
        kBatch=batch,
        kChannels=channels,
        kWidth=width,
        kUnrolledLoads=_BYTES_IN_FLIGHT // max(4, width * x.itemsize),
        **types,
    )[0]


def _tile(rows: Axis, loads: int, width: int, threads_per_row: int) -> int:
    """The one that takes the fewest instructions, and still leaves enough threads."""

    def cost(tile: int) -> int:
        per_input_row = loads * (4 + 2 * width) + tile * (1 + width)
        return -(-rows.outputs // tile) * (60 + rows.span(tile) * per_input_row)

    most = min(_MOST_SUMS // width, threads_per_row * rows.outputs // (4 * device.target().lanes))
    return 1 if rows.is_kept else min((n for n in _TILES if n <= max(most, 1)), key=cost)
