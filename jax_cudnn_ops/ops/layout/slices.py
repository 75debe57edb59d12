"""Copies along one axis: a linear primitive that is its own transpose.

Concatenation, slicing and zero padding are all of this form.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import FLOAT64, Backend, Context, Op, is_linear
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.runtime import Graph, Step, View, custom_call, map_groups

_TILE_ROWS, _SHORT_ROW = 64, 1024


class Slice(NamedTuple):
    """`length` entries of an operand, from index `source` to index `destination` of the result."""

    source: int
    destination: int
    length: int


def copy_slices(
    operands: Sequence[Array], slices: Sequence[Slice], axis: int, size: int, context: Context
) -> Array:
    """An array of `size` along `axis`, with one slice of each operand, in order, and else zeros."""
    pairs = [pair for pair in zip(operands, slices, strict=True) if pair[1].length != 0]
    operands, slices = zip(*pairs, strict=True) if pairs else (operands[:1], slices[:1])
    if slices[0].length == size == operands[0].shape[axis]:
        return operands[0]
    return _copy_slices(*operands, slices=tuple(slices), axis=axis, size=size, context=context)


def _gaps(slices: Sequence[Slice], size: int) -> list[tuple[int, int]]:
    """Start and length of the zeros after each slice, with those before the first in front."""
    starts = [0, *(part.destination + part.length for part in slices)]
    stops = [*(part.destination for part in slices), size]
    return [(start, stop - start) for start, stop in zip(starts, stops, strict=True)]


def _reference(*operands: Array, slices: tuple[Slice, ...], axis: int, size: int) -> Array:
    gaps = [length for _, length in _gaps(slices, size)]
    parts = []
    for i, (x, (source, _, length)) in enumerate(zip(operands, slices, strict=True)):
        part = lax.slice_in_dim(x, source, source + length, axis=axis)
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (0 if i else gaps[0], gaps[i + 1], 0)
        parts.append(part if widths[axis] == (0, 0, 0) else lax.pad(part, x.dtype.type(0), widths))
    return jnp.concatenate(parts, axis)


def _on_cudnn(
    context: Context, *operands: Array, slices: tuple[Slice, ...], axis: int, size: int
) -> Array:
    shape, dtype = with_size(operands[0].shape, axis, size), operands[0].dtype
    inner = math.prod(shape[axis + 1 :])

    def copy_rows(*sources: Array) -> Array:
        rows = sources[0].shape[0]
        gaps = [gap for gap in _gaps(slices, size) if gap[1]]
        widest = inner * max((length for _, length in gaps), default=0)
        # A memset pays for each row, so many short ones are copied from a tile of zeros instead.
        copy_zeros = dtype != FLOAT64 and rows >= 64 * _TILE_ROWS and 0 < widest <= _SHORT_ROW
        tile = [custom_call.constant(0, _TILE_ROWS * widest, dtype)] if copy_zeros else []
        output = len(sources) + len(tile)
        widths = {output: size * inner, **{i: x.shape[1] for i, x in enumerate(sources)}}

        def view(buffer: int, start: int, length: int) -> View:
            return View(buffer, (rows, length * inner), (widths[buffer], 1), start * inner)

        copies = [
            step
            for i, (source, destination, length) in enumerate(slices)
            for step in _copy(
                view(i, source, length), view(output, destination, length), dtype, context
            )
        ]
        zeros = [
            step
            for gap in gaps
            for step in _clear(view(output, *gap), output - 1 if tile else None, context)
        ]
        result = ShapeDtypeStruct((rows, size * inner), dtype)
        return custom_call.run(copies + zeros, [*sources, *tile], result)

    matrices = [x.reshape(math.prod(shape[:axis]), -1) for x in operands]
    shards = context.shards(shape[0] if axis else 1)
    elements = max(math.prod(shape), *(x.size for x in operands))
    return map_groups(copy_rows, matrices, shards=shards, elements=elements).reshape(shape)


def _copy(source: View, destination: View, dtype: Any, context: Context) -> list[Step]:
    rows, run = source.dims
    if dtype == FLOAT64:
        # The routine is many times slower unless the run is the channel axis of an NHWC tensor.
        images = [
            View(v.buffer, (rows, run, 1, 1), (*v.strides, v.strides[0], v.strides[0]), v.offset)
            for v in (source, destination)
        ]
        return [Step("transform", images)]
    source, destination = (
        View(v.buffer, (1, rows, run), (rows * v.strides[0], *v.strides), v.offset)
        for v in (source, destination)
    )
    graph = Graph(source)
    return graph.store(graph.inputs[0], destination, context.options)


def _clear(gap: View, tile: int | None, context: Context) -> list[Step]:
    """Zeroes a matrix, from the zeros in buffer `tile` if there is one."""
    if tile is None:
        return [Step("zero", [gap])]
    (rows, run), pitch = gap.dims, gap.strides[0]
    dims, left = (rows // _TILE_ROWS, _TILE_ROWS, run), rows % _TILE_ROWS
    graph = Graph(View(tile, dims, (0, run, 1)))
    tiles = View(gap.buffer, dims, (_TILE_ROWS * pitch, pitch, 1), gap.offset)
    rest = _clear(gap.narrow(0, rows - left, left), None, context) if left else []
    return [*graph.store(graph.inputs[0], tiles, context.options), *rest]


_copy_slices = Op("copy_slices", _reference, [Backend("cudnn", _on_cudnn)])


@_copy_slices.def_jvp
def _jvp(result: Array, operands: Any, tangents: Any, *, slices: Any, **params: Any) -> Array:
    """It is linear. Where an operand has no tangent, its slice becomes zeros."""
    moving = [part for part, tangent in zip(slices, tangents, strict=True) if tangent is not None]
    return copy_slices(jax.tree.leaves(tangents), moving, **params)


@_copy_slices.def_transpose
def _transpose(
    cotangent: Array, operands: Any, *, slices: Any, axis: int, context: Context, **_: Any
) -> list[Array]:
    """Each operand gets its slice of the cotangent back, and zeros around it."""
    return [
        copy_slices([cotangent], [Slice(destination, source, length)], axis, x.shape[axis], context)
        for x, (source, destination, length) in zip(operands, slices, strict=True)
        if is_linear(x)
    ]


@_copy_slices.def_batch
def _batch(*operands: Array, axis: int, **params: Any) -> Array:
    return _copy_slices(*operands, axis=axis + 1, **params)
