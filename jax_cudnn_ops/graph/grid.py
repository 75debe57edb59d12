"""Cuts a graph's `(B, M, N)` views into parts that one launch can cover.

cuDNN puts `B` and the tiles of `N` on axes of the CUDA grid that hold 65,535 blocks. It accepts a
graph past that limit, whose launch then fails.
"""

from collections.abc import Iterator, Sequence

from jax_cudnn_ops.core.program import View

MAX_BLOCKS = 65_535
_NARROWEST_TILE = 8
_ROW = 256

Views = Sequence[View]


def launches(views: Views) -> list[Views]:
    """The views of each launch. The last view is the result, to which the others broadcast."""
    return [
        part
        for folded in _fold_long_rows(views)
        for batch in _cut(folded, 0, MAX_BLOCKS)
        for part in _cut(batch, 2, MAX_BLOCKS * _NARROWEST_TILE)
    ]


def _fold_long_rows(views: Views) -> list[Views]:
    """Makes each long row a matrix, so that one launch takes all but its end."""
    batch, rows, run = dims = views[-1].dims
    if run <= MAX_BLOCKS or batch > 1 or any(view.dims != dims for view in views):
        return [views]
    end = run % _ROW
    matrices = [
        View(v.buffer, (rows, run // _ROW, _ROW), (v.strides[1], _ROW, 1), v.offset) for v in views
    ]
    return [matrices, [v.narrow(2, run - end, end) for v in views]] if end else [matrices]


def _cut(views: Views, axis: int, limit: int) -> Iterator[Views]:
    size, length = views[-1].dims[axis], limit - limit % 8  # Parts stay aligned for wide loads.
    for start in range(0, size, length):
        yield [
            v.narrow(axis, start, min(length, size - start)) if v.dims[axis] == size else v
            for v in views
        ]
