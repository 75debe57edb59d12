"""Runs an elementwise formula on cuDNN, for any broadcast.

cuDNN accepts some broadcasts that it then computes wrongly. So every operand is brought to one of
three forms that the GPU tests cover: `(B, M, N)` in full, `(B, 1, N)` or `(B, M, 1)`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT64, FLOATS, Backend, Context, Need, Shape
from jax_cudnn_ops.ops.common.shapes import can_align, collapse
from jax_cudnn_ops.runtime import Graph, Value, View, custom_call, grid, map_groups

_TILE = 256
_WORTH_WIDENING = 2**16  # Elements. Below it, repeating a row costs more than it saves.


@dataclasses.dataclass(frozen=True)
class Formula:
    """One function twice, since the graph API has no float64."""

    graph: Callable[..., Value]
    """`(*values) -> value`"""
    legacy: Callable[..., Array] | None = None
    """`(*arrays) -> array`, made of the calls in `legacy.py`"""


def run(context: Context, formula: Formula, operands: Sequence[Array], dtype: np.dtype) -> Array:
    """Applies `formula` to `operands`, of one rank, which all broadcast to the first."""
    shape = operands[0].shape

    def kernel(*slices: Array) -> Array:
        tiled = _stack_strips(_as_three_axes(slices))
        if formula.legacy and FLOAT64 in (dtype, *(x.dtype for x in tiled)):
            return formula.legacy(*(x.astype(FLOAT64) for x in tiled)).astype(dtype)
        graph = Graph(*(View.packed(index, x.shape) for index, x in enumerate(tiled)))
        output = View.packed(len(tiled), tiled[0].shape)
        steps = graph.store(formula.graph(*graph.inputs), output, context.options)
        return custom_call.run(steps, tiled, ShapeDtypeStruct(output.dims, dtype))

    collapsed = map(jnp.reshape, operands, _collapse([x.shape for x in operands]))
    shards = context.shards(shape[0] if shape else 1)
    return map_groups(kernel, list(collapsed), shards=shards, elements=operands[0].size).reshape(
        shape
    )


def slower(operands: Sequence[Array], dtype: np.dtype) -> str | None:
    """Why `"auto"` leaves this elementwise call to XLA, if it does."""
    if dtype == FLOAT64:
        return "cuDNN's float64 routines are slower than XLA"
    if dtype not in FLOATS:
        return f"cuDNN does not take {dtype}"
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    shapes = [(1,) * (len(shape) - x.ndim) + x.shape for x in operands]
    if shape not in shapes:
        return "no operand has the result's shape, and cuDNN would need one"
    collapsed = _collapse([shape, *shapes])
    full = collapsed[0]
    if not can_align(*(1, *full)[-2:]):
        return "cuDNN is slower than XLA unless rows hold a multiple of 8 elements"
    if len(full) > 1 and any(shape[-1] == 1 < math.prod(shape) for shape in collapsed):
        return "the gradient sums along the last axes, where cuDNN is slower than XLA"
    if len(full) > 1 and _choose_split(collapsed)[1].count(full) > collapsed.count(full):
        return "cuDNN would need this broadcast written out in full"
    return None


BACKENDS = (Backend("cudnn", slower=slower, needs=Need.EAGER_CALL),)
"""For the ops that are one elementwise formula."""


def _collapse(shapes: Sequence[Shape]) -> list[Shape]:
    """The fewest axes, at least one, that keep the broadcast of each shape to the first."""
    spans = [tuple(size > 1 for size in sizes) for sizes in zip(*shapes, strict=True)]
    sizes, spans_of_runs = collapse(shapes[0], spans)
    return [
        tuple(size if span[i] else 1 for size, span in zip(sizes, spans_of_runs, strict=True))
        or (1,)
        for i in range(len(shapes))
    ]


def _choose_split(shapes: Sequence[Shape]) -> tuple[tuple[int, int], list[Shape]]:
    """Where M and N start, so that the operands need least tiling, and their tiled shapes."""
    full = shapes[0]

    def tiled(shape: Shape, m: int, n: int) -> Shape:
        row, column = full[:m] + shape[m:n] + full[n:], full[:n] + shape[n:]
        forms = [
            form for form, rest in ((row, shape[m:n]), (column, shape[n:])) if math.prod(rest) == 1
        ]
        return min([full, *forms], key=math.prod)

    splits = itertools.combinations(range(len(full)), 2)
    candidates = [(split, [tiled(shape, *split) for shape in shapes]) for split in splits]
    return min(candidates, key=lambda candidate: sum(map(math.prod, candidate[1])))


def _as_three_axes(operands: Sequence[Array]) -> list[Array]:
    if operands[0].ndim == 1:
        return _widen([x.reshape(1, -1, 1) for x in operands])
    (m, n), shapes = _choose_split([x.shape for x in operands])
    tiled = [
        jnp.broadcast_to(x, shape).reshape(math.prod(shape[:m]), math.prod(shape[m:n]), -1)
        for x, shape in zip(operands, shapes, strict=True)
    ]
    has_column = any(x.shape[2] < tiled[0].shape[2] for x in tiled)
    return tiled if has_column or tiled[0].size < _WORTH_WIDENING else _widen(tiled)


def _widen(operands: Sequence[Array]) -> list[Array]:
    """Joins short rows, which would leave most of cuDNN's tile idle."""
    batch, rows, width = operands[0].shape
    divisors = [k for k in range(1, 2 * _TILE // width + 1) if rows % k == 0]
    join = max(divisors, key=lambda k: math.gcd(k * width, _TILE), default=1)
    return [
        x.reshape(batch, rows // join, -1) if x.shape[1] == rows else jnp.tile(x, join)
        for x in operands
    ]


def _stack_strips(operands: list[Array]) -> list[Array]:
    """A shared row is written out for each strip, since cuDNN ignores its batch stride."""
    batch, rows, width = operands[0].shape
    height = grid.strip_height(rows, width)
    if batch > 1 or height == rows:
        return operands
    strips = rows // height
    return [
        x.reshape(strips, height, -1) if x.shape[1] == rows else jnp.tile(x, (strips, 1, 1))
        for x in operands
    ]
