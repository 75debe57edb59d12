"""How the threads of a depthwise convolution divide it. `depthwise.cuh` has the terms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_cudnn_ops.core import Shape, accumulator
from jax_cudnn_ops.ops.common.windows import Window

_LONGEST_CHUNK, _LARGEST_CHUNK = 32, 64  # In taps: along a row, and in all.
_REGISTERS = (80, 96, 128, 168, 255)  # Each lets a multiprocessor hold fewer blocks.


class Axis(NamedTuple):
    size: int
    outputs: int
    window: int
    stride: int
    dilation: int
    padding: int
    is_transposed: bool

    @property
    def period(self) -> int:
        """After so many taps, a window meets the pixels of a later one."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def taps(self) -> int:
        """The most that one target has."""
        return -(-self.window // self.period) if self.is_transposed else self.window

    @property
    def targets(self) -> int:
        return self.size if self.is_transposed else self.outputs

    @property
    def spacing(self) -> int:
        """Of a tile's targets."""
        return math.lcm(self.stride, self.dilation) // (1 if self.is_transposed else self.stride)

    def count_tiles(self, tile: int) -> int:
        return min(self.spacing, self.targets) * -(-self.targets // (self.spacing * tile))

    def reach(self, tile: int, chunk: int) -> int:
        """The sources from a tile's first to its last."""
        return (tile - 1) * (1 if self.is_transposed else self.period) + chunk

    def declare(self, tile: int, chunk: int) -> str:
        numbers = ", ".join(map(str, (*self[:-1], tile, chunk)))
        if not self.is_transposed:
            return f"Forward<{numbers}>"
        return f"Transposed<{numbers}, {pow(self.spacing // self.stride, -1, self.period)}>"


def axes_of(window: Window, *, is_transposed: bool) -> list[Axis]:
    """Always three."""
    dilation = [d if n > 1 else 1 for n, d in zip(window.shape, window.dilation, strict=True)]
    lows = [low for low, _ in window.padding]
    numbers = window.sizes, window.output_sizes, window.shape, window.strides, dilation, lows
    rows = [(1, 1, 1, 1, 1, 0)] * (3 - len(lows)) + list(zip(*numbers, strict=True))
    return [Axis._make((*row, is_transposed)) for row in rows]


class Tiling(NamedTuple):
    width: int  # In channels.
    tile: Shape
    chunk: Shape
    registers: int  # The most for a thread.

    def count_tiles(self, axes: Sequence[Axis]) -> int:
        """In one item."""
        return math.prod(map(Axis.count_tiles, axes, self.tile))

    def count_chunks(self, axes: Sequence[Axis]) -> int:
        return math.prod(-(-axis.taps // n) for axis, n in zip(axes, self.chunk, strict=True))


def divide(axes: Sequence[Axis], sources: Any, targets: Any, *, is_filter: bool) -> Tiling:
    """Tiles are not timed, since those near these sizes are all about as fast."""
    chunk = _chunk(axes)
    longest = (1, 4, 4) if chunk[1] > 1 else (1, 1, 8)
    tile = tuple(map(_fit, axes, longest, chunk))
    words = accumulator(sources.dtype).itemsize // 4
    channels, copies = targets.shape[-1], targets.shape[-1] // sources.shape[-1]
    adjacent = channels if copies == 1 else max(1, copies)
    width = math.gcd(adjacent, (4 if math.prod(chunk) <= 8 and chunk[1] == 1 else 2) // words)
    # A thread keeps its sums, a row of sources, and the other factors of that row's products.
    sums, factors = (chunk, tile) if is_filter else (tile, chunk)
    row = axes[2].reach(tile[2], chunk[2])
    kept = math.prod(sums) + row + min(tile[1], chunk[1]) * factors[2]
    registers = next((n for n in _REGISTERS if n >= 16 + words * width * kept), _REGISTERS[-1])
    return Tiling(width, tile, chunk, registers)


def _chunk(axes: Sequence[Axis]) -> Shape:
    """As many taps as fit, along the rows first."""
    *outer, row = (axis.taps for axis in axes)
    chunk = [even_part(row, _LONGEST_CHUNK)]
    for taps in reversed(outer):
        chunk.insert(0, even_part(taps, _LARGEST_CHUNK // math.prod(chunk)))
    return tuple(chunk)


def _fit(axis: Axis, longest: int, chunk: int) -> int:
    """Targets that share no source gain little from one thread."""
    if axis.reach(2, chunk) > 2 * chunk:
        longest = min(longest, 2 if axis.period <= 4 else 1)
    return even_part(-(-axis.targets // axis.spacing), longest)


def even_part(size: int, longest: int) -> int:
    """The length of the fewest equal parts that cover `size`."""
    return -(-size // -(-size // longest))
