"""Arranges a graph's `(B, M, N)` views for cuDNN's launch grid.

The grid's axes are the tiles of `M`, the tiles of `N`, and `B`. The last two hold 65,535 blocks.
cuDNN accepts a graph past that limit, whose launch then fails.
"""

from collections.abc import Sequence

from jax_cudnn_ops.runtime.program import View

_MAX_BLOCKS = 65_535
_TILE_ROWS, _NARROWEST_TILE, _WIDEST_TILE = 32, 8, 64
_ROW = 256
_STRIP = 2**19

Views = Sequence[View]
"""The views of one launch. The last is the result."""


def batches(views: Views) -> list[Views]:
    return _cut(views, 0, _MAX_BLOCKS)


def pointwise(views: Views) -> list[Views]:
    return [
        part
        for folded in _fold_long_rows(views)
        for batch in batches(_stack_strips(folded))
        for part in _cut(batch, 2, _MAX_BLOCKS * _NARROWEST_TILE)
    ]


def _fold_long_rows(views: Views) -> list[Views]:
    """Makes each long row a matrix, so that one launch takes all but its end."""
    batch, rows, run = dims = views[-1].dims
    if run <= _MAX_BLOCKS or batch > 1 or any(view.dims != dims for view in views):
        return [views]
    end = run % _ROW
    matrices = [
        View(v.buffer, (rows, run // _ROW, _ROW), (v.strides[1], _ROW, 1), v.offset) for v in views
    ]
    return [matrices, [v.narrow(2, run - end, end) for v in views]] if end else [matrices]


def strip_height(rows: int, run: int) -> int:
    """The height of the strips into which a tall matrix is cut, to run as a batch of them.

    Blocks run down one column of tiles before the next. In a tall matrix that scatters the
    accesses, which costs a tenth of the memory bandwidth.
    """
    if run <= _WIDEST_TILE or rows * run <= 4 * _STRIP:
        return rows
    heights = range(_TILE_ROWS, _STRIP // run + 1, _TILE_ROWS)
    return max((height for height in heights if rows % height == 0), default=rows)


def _stack_strips(views: Views) -> Views:
    batch, rows, run = dims = views[-1].dims
    height = strip_height(rows, run)
    if batch > 1 or height == rows or any(view.dims != dims for view in views):
        return views
    return [
        View(
            v.buffer,
            (rows // height, height, run),
            (height * v.strides[1], *v.strides[1:]),
            v.offset,
        )
        for v in views
    ]


def _cut(views: Views, axis: int, limit: int) -> list[Views]:
    size, length = views[-1].dims[axis], limit - limit % 8  # Parts stay aligned for wide loads.
    return [
        [
            v.narrow(axis, start, min(length, size - start)) if v.dims[axis] == size else v
            for v in views
        ]
        for start in range(0, size, length)
    ]
