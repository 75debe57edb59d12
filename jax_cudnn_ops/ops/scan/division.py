"""How the blocks of a GPU share the products of a cell, as `stages.cuh` describes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_cudnn_ops.core import UnsupportedError, accumulator
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.runtime import device, kernels

ROWS = (2, 4, 8, 16)
_WARPS = kernels.THREADS // 32
_TILE, _CHUNK_BYTES = 16, 64  # A warp multiplies so many outputs by so many bytes of inputs.
_WEIGHT_REGISTERS = 160  # Of a thread's 255.
_SHARED_BYTES = 47 << 10
_UNITS_WORTH_A_CLUSTER = 64


class StageShape(NamedTuple):
    """Each unit gives so many operands, and gets so many products."""

    operands: int
    products: int
    dtype: np.dtype


class CellShape(NamedTuple):
    """So many `rows` share each of the `matrices`, and have `size` units."""

    stages: tuple[StageShape, ...]
    size: int
    matrices: int
    rows: int


class Tiling(NamedTuple):
    """A block's part of a stage's matrix."""

    exchange: str  # The class in `stages.cuh`.
    outputs: int
    inputs: int
    splits: int  # Of the inputs, among the warps.


@dataclasses.dataclass(frozen=True)
class Division:
    """A team of `blocks` takes so many `rows` at a time, and each block so many of the `units`."""

    cell: CellShape
    blocks: int
    units: int
    rows: int
    is_cluster: bool

    @property
    def teams(self) -> int:
        """In the launch. Blocks that are no cluster must all run at once, so they take turns."""
        return self._tiles if self.is_cluster else min(self._tiles, self._teams_at_once)

    @property
    def waves(self) -> int:
        return -(-self._tiles // self._teams_at_once)

    @property
    def _tiles(self) -> int:
        return self.cell.matrices * -(-self.cell.rows // self.rows)

    @property
    def _teams_at_once(self) -> int:
        gpu = device.target()
        usable = gpu.clustered_multiprocessors if self.is_cluster else gpu.multiprocessors
        return max(1, usable // self.blocks)

    def tiling(self, stage: StageShape) -> Tiling:
        operands, products, dtype = stage
        chunk, whole = _CHUNK_BYTES // dtype.itemsize, self.blocks * self.units
        outputs, inputs = products * self.units, operands * whole
        if not self.is_cluster:
            return Tiling("GridGather", outputs, round_up(inputs, _WARPS * chunk), _WARPS)
        if self.blocks > 1 and operands > products:
            return Tiling("Scatter", products * whole, operands * self.units, 1)
        most = 1 << max(1, _WARPS * _TILE // outputs).bit_length() - 1
        return Tiling("Gather", outputs, inputs, math.gcd(inputs // chunk, most))

    def fits(self) -> bool:
        return (
            self.rows * self.units <= kernels.THREADS
            and sum(map(self._registers, self.cell.stages)) <= _WEIGHT_REGISTERS
            and sum(map(self._shared_bytes, self.cell.stages)) <= _SHARED_BYTES
        )

    def _registers(self, stage: StageShape) -> int:
        _, outputs, inputs, splits = self.tiling(stage)
        padded = round_up(outputs, _TILE * _WARPS // splits) * inputs
        return padded * stage.dtype.itemsize // (4 * kernels.THREADS)

    def _shared_bytes(self, stage: StageShape) -> int:
        exchange, _, inputs, splits = self.tiling(stage)
        size, parts = stage.dtype.itemsize, self.blocks if exchange == "Scatter" else splits
        sums = parts * (stage.products * self.units + 4) * accumulator(stage.dtype).itemsize
        if not self.is_cluster:
            return self.rows * sums
        outgoing = kernels.THREADS * stage.operands * size if exchange == "Gather" else 0
        return 2 * self.rows * (sums + inputs * size + 64) + outgoing

    def board_bytes(self, stage: StageShape) -> int:
        """Of the memory through which all teams of a `GridGather` exchange their operands."""
        vectors = 2 * self.rows * self.tiling(stage).inputs * stage.dtype.itemsize
        return 0 if self.is_cluster else self.teams * (128 + vectors)


def _divisions(cell: CellShape, counts: Sequence[int], *, is_cluster: bool) -> Iterator[Division]:
    narrowest = min(stage.dtype.itemsize for stage in cell.stages)
    multiple = max(_TILE, _CHUNK_BYTES // narrowest) if is_cluster else _TILE
    for units in sorted({round_up(-(-cell.size // blocks), multiple) for blocks in counts}):
        every = (Division(cell, -(-cell.size // units), units, rows, is_cluster) for rows in ROWS)
        yield from filter(Division.fits, every)


def divide(cell: CellShape) -> Division:
    """The fastest division that the GPU can run. Smaller shares make a shorter step."""
    gpu = device.target()
    wants_cluster = cell.size > _UNITS_WORTH_A_CLUSTER and (gpu.compute_capability or 0) >= 9
    portable = min(device.PORTABLE_CLUSTER, gpu.largest_cluster)
    choices = [
        _divisions(cell, [n for n in (1, 2, 4, 8, 16) if n <= most], is_cluster=True)
        for most in (portable if wants_cluster else 1, portable, gpu.largest_cluster)
    ]
    if knows_its_size := gpu.is_attached or gpu.compute_capability is None:
        choices.append(_divisions(cell, range(1, gpu.multiprocessors + 1), is_cluster=False))
    if found := next(filter(None, map(list, choices)), None):
        return min(found, key=lambda each: (each.waves, each.rows * each.units, each.units))
    weights = f"weights of size {cell.size} in {cell.stages[0].dtype}"
    where = "on the chip" if knows_its_size else "on every GPU of that compute capability"
    raise UnsupportedError(f"{weights} do not fit {where}")


def unsupported(cell: CellShape) -> str | None:
    try:
        divide(cell)
    except UnsupportedError as refusal:
        return refusal.limit
    return None


def slower(cell: CellShape, steps: int) -> str | None:
    """By a model of a step's microseconds, which was fitted to an H100."""
    division, capability = divide(cell), device.target().compute_capability
    if capability is None and division.blocks > 1:
        return "with no GPU attached, the program must suit any"
    if capability is not None and capability < 8:
        return "the kernel wants the tensor cores of compute capability 8.0"
    stage = (2 if division.is_cluster else 4) + 4 / steps  # Each wave also loads the weights.
    widest = max(count for each in cell.stages for count in each[:2])
    on_xla = 15 + 2e-5 * cell.matrices * cell.rows * cell.size * widest
    if division.waves * len(cell.stages) * stage > on_xla:
        return "the batch is so large that XLA's products are as fast"
    return None
