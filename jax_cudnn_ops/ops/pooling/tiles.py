"""The axes as the pools' kernels see them, and the tiles that a thread may take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_cudnn_ops.ops.common.windows import Pairs
from jax_cudnn_ops.ops.pooling.geometry import Bins, Geometry, longest_bin
from jax_cudnn_ops.runtime import kernels

_LARGEST_STRIDES = 8  # Pixels. A thread keeps a sum for each.
_LONGEST_TILE = 28
_LONGEST_WINDOW, _MOST_TAPS = 16, 200  # Of those that are tiled, as their loops are unrolled.
_MOST_SUMS = 256  # Bytes, in a thread's registers.


class Axis(NamedTuple):
    """Bins of several sizes have a `stride` of 0. A mean counts the `counted` padding."""

    size: int = 1
    outputs: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # Before the data.
    counted: tuple[int, int] = (0, 0)

    @classmethod
    def three(cls, window: Geometry, counted: Pairs) -> list["Axis"]:
        def axis(i: int) -> Axis:
            sizes = window.sizes[i], window.output_sizes[i], window.shape[i]
            if isinstance(window, Bins):
                return cls(*sizes, window.shape[i] if window.is_even(i) else 0)
            low = window.padding[i][0]
            return cls(*sizes, window.strides[i], window.dilation[i], low, counted[i])

        return [cls()] * (3 - len(counted)) + list(map(axis, range(len(counted))))

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """A bound on the coordinates and distances that a thread works out."""
        walk = (self.outputs + _LONGEST_TILE) * max(self.stride, 1)
        return self.padding + self.size + self.counted[1] + walk + 2 * self.span

    @property
    def overlaps(self) -> bool:
        """Whether neighbouring windows share a run of pixels, the same for all."""
        return self.dilation == 1 and 0 < self.stride < self.window

    @property
    def source(self) -> str:
        """Its type in `axes.cuh`."""
        if self.stride == 0:
            holders = longest_bin(self.outputs, self.size)
            return f"Binned<{self.size}, {self.outputs}, {self.window}, {holders}>"
        numbers = *self[:-1], -self.counted[0], self.size + self.counted[1]
        return f"Sliding<{', '.join(map(str, numbers))}>"


def candidates(
    axes: list[Axis], batch: int, channels: int, dtype: np.dtype, *, is_backward: bool, is_max: bool
) -> list[dict[str, Any]]:
    """The blocks and constants of each tiling that is worth timing, the likeliest first."""
    # A tile is made of cells: outputs, or in the backward pass the pixels of one stride.
    cell = _strides(axes) if is_backward else [1, 1, 1]
    cells = [
        -(-(axis.size + axis.padding % side) // side) if is_backward else axis.outputs
        for axis, side in zip(axes, cell, strict=True)
    ]
    along = 1 if axes[1].overlaps else 2
    axis = axes[along]

    def tiling(lengths: Mapping[int, int]) -> dict[str, Any]:
        """Of up to so many cells along each of these axes."""
        counts, tile = list(cells), list(cell)
        for i, length in lengths.items():
            counts[i] = -(-cells[i] // length)
            tile[i] *= -(-cells[i] // counts[i])
        rows = min(tile[1], axes[1].window + axes[1].stride - 1)  # Those that are open at once.
        width = kernels.vector_width(channels, dtype)
        while width > 1 and tile[0] * rows * tile[2] * width * max(dtype.itemsize, 4) > _MOST_SUMS:
            width //= 2
        blocks = kernels.count_blocks(batch * math.prod(counts) * channels // width)
        return dict(blocks=blocks, kTileZ=tile[0], kTileY=tile[1], kTileX=tile[2], kWidth=width)

    can_grow = axis.overlaps and (not is_backward or cell[along] == axis.stride)
    depth = -(-axis.window // axis.stride) if can_grow else 1
    if (
        depth == 1
        or axis.window > _LONGEST_WINDOW
        or math.prod(a.window for a in axes) > _MOST_TAPS
    ):
        lengths = [1]
    elif along == 2:
        lengths = [4, 1]
    elif depth == 2:
        lengths = [2, 4, 1]
    elif is_backward and is_max and axis.stride == 1 and axis.window in (4, 5):
        # It is bound by arithmetic, of which a tall tile repeats least. Larger windows would spill.
        lengths = [4, 8, _LONGEST_TILE]
    else:
        lengths = [4, 8]
    found = [tiling({along: length}) for length in lengths]
    if is_max and not is_backward and lengths == [4, 8] and axes[2].overlaps:
        found.append(tiling({1: 4, 2: 2}))  # Two columns of windows share most of their loads.
    return [each for i, each in enumerate(found) if each not in found[:i]]


def _strides(axes: list[Axis]) -> list[int]:
    """The pixels of one stride lie under the same windows, so a thread takes them together."""
    tile: list[int] = []
    for axis in reversed(axes):
        fits = axis.dilation == 1 and 0 < axis.stride * math.prod(tile) <= _LARGEST_STRIDES
        tile.insert(0, axis.stride if fits else 1)
    return tile
