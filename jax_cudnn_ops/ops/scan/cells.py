"""How the blocks of a GPU share the products of a cell, as `stages.cuh` describes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import UnsupportedError, accumulator
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.scan import indices, scalars
from jax_cudnn_ops.ops.scan.around import AllSteps
from jax_cudnn_ops.ops.scan.indices import Lane
from jax_cudnn_ops.ops.scan.plan import Plan
from jax_cudnn_ops.ops.scan.scalars import Node
from jax_cudnn_ops.runtime import device, kernels

ROWS = (2, 4, 8, 16)
_WARPS = kernels.THREADS // 32
_TILE, _CHUNK_BYTES = 16, 64  # A warp multiplies so many outputs by so many bytes of inputs.
_WEIGHT_REGISTERS = 160  # Of a thread's 255.
_SHARED_BYTES = 47 << 10
_UNITS_WORTH_A_CLUSTER = 64


class Stage(NamedTuple):
    """Products of the same operands, which the units exchange once."""

    operands: tuple[Node, ...]
    products: list[Node]
    dtype: np.dtype
    is_exact: bool


class Cell:
    """A plan's threads as matrices, rows and units. Rows share their weights."""

    def __init__(self, plan: Plan, sizes: dict[Lane, int]) -> None:
        """`sizes` are those of the lanes on one device."""
        assert plan.unit
        stages: dict[object, Stage] = {}
        for node in (node for node in plan.nodes if node.op == "product"):
            key = node.operands, *node.detail[:2]
            stages.setdefault(key, Stage(node.operands, [], *node.detail[:2])).products.append(node)
        self.stages = sorted(stages.values(), key=lambda each: max(x.number for x in each.operands))
        weights = (w for stage in self.stages for y in stage.products for w in y.detail.elements)
        of_weights = {lane for _, index in weights for lane in indices.lanes_of(index)}
        others = [lane for lane in plan.lanes if lane != plan.unit]
        self.unit = plan.unit
        self.matrix_lanes = [lane for lane in others if lane in of_weights]
        self.row_lanes = [lane for lane in others if lane not in of_weights]
        self.matrices = math.prod(sizes[lane] for lane in self.matrix_lanes)
        self.rows = math.prod(sizes[lane] for lane in self.row_lanes)


class Tiling(NamedTuple):
    """A block's part of a stage's matrix."""

    exchange: str  # The class in `stages.cuh`.
    outputs: int
    inputs: int
    splits: int  # Of the inputs, among the warps.


@dataclasses.dataclass(frozen=True)
class Division:
    """A team of `blocks` takes so many `rows` at a time, and each block so many of the `units`."""

    cell: Cell
    blocks: int
    units: int
    rows: int
    is_cluster: bool

    @property
    def tiles(self) -> int:
        return self.cell.matrices * -(-self.cell.rows // self.rows)

    @property
    def teams(self) -> int:
        """In the launch. Blocks that are no cluster must all run at once, so they take turns."""
        return self.tiles if self.is_cluster else min(self.tiles, self._teams_at_once)

    @property
    def waves(self) -> int:
        return -(-self.tiles // self._teams_at_once)

    @property
    def _teams_at_once(self) -> int:
        gpu = device.target()
        is_clustered = self.is_cluster and self.blocks > 1
        return max(
            1,
            (gpu.clustered_multiprocessors if is_clustered else gpu.multiprocessors) // self.blocks,
        )

    def tiling(self, stage: Stage) -> Tiling:
        operands, products = len(stage.operands), len(stage.products)
        chunk, whole = _CHUNK_BYTES // stage.dtype.itemsize, self.blocks * self.units
        if not self.is_cluster:
            inputs = round_up(operands * whole, _WARPS * chunk)
            return Tiling("GridGather", products * self.units, inputs, _WARPS)
        if self.blocks > 1 and operands > products:
            return Tiling("Scatter", products * whole, operands * self.units, 1)
        outputs, inputs = products * self.units, operands * whole
        most = max(1, _WARPS * _TILE // outputs)
        return Tiling(
            "Gather", outputs, inputs, math.gcd(inputs // chunk, 1 << most.bit_length() - 1)
        )

    def fits(self) -> bool:
        registers = shared = 0
        for stage in self.cell.stages:
            exchange, outputs, inputs, splits = self.tiling(stage)
            size, wide = stage.dtype.itemsize, accumulator(stage.dtype).itemsize
            registers += round_up(outputs, _TILE * _WARPS // splits) * inputs * size // 1024
            shared += (
                self.rows
                * splits
                * (outputs + 4 * self.blocks ** (exchange == "Scatter"))
                * wide
                * (1 + self.is_cluster)
            )
            shared += self.is_cluster * (
                2 * self.rows * (inputs * size + 64)
                + len(stage.operands) * 256 * size * (exchange == "Gather" and self.blocks > 1)
            )
        is_small = registers <= _WEIGHT_REGISTERS and shared <= _SHARED_BYTES
        return is_small and self.rows * self.units <= kernels.THREADS

    def board_bytes(self, stage: Stage) -> int:
        """Of the memory through which all teams of a `GridGather` exchange their operands."""
        return self.teams * (128 + 2 * self.rows * self.tiling(stage).inputs * stage.dtype.itemsize)


def _divisions(cell: Cell, counts: Sequence[int], *, is_cluster: bool) -> Iterator[Division]:
    narrowest = min(stage.dtype.itemsize for stage in cell.stages)
    multiple = max(_TILE, _CHUNK_BYTES // narrowest) if is_cluster else _TILE
    for units in sorted({round_up(-(-cell.unit.size // blocks), multiple) for blocks in counts}):
        for rows in ROWS:
            if (
                each := Division(cell, -(-cell.unit.size // units), units, rows, is_cluster)
            ).fits():
                yield each


def divide(cell: Cell) -> Division:
    """The fastest division that the GPU can run. Smaller shares make a shorter step."""
    gpu = device.target()
    wants_cluster = cell.unit.size > _UNITS_WORTH_A_CLUSTER and (gpu.compute_capability or 0) >= 9
    portable = min(device.PORTABLE_CLUSTER, gpu.largest_cluster)
    choices = [
        _divisions(cell, [n for n in (1, 2, 4, 8, 16) if n <= most], is_cluster=True)
        for most in (portable if wants_cluster else 1, portable, gpu.largest_cluster)
    ]
    if gpu.is_attached or gpu.compute_capability is None:
        choices.append(_divisions(cell, range(1, gpu.multiprocessors + 1), is_cluster=False))
    if found := next(filter(None, map(list, choices)), None):
        return min(found, key=lambda each: (each.waves, each.rows * each.units, each.units))
    where = (
        "on the chip"
        if gpu.is_attached or not gpu.compute_capability
        else "in one cluster, and no GPU is attached"
    )
    raise UnsupportedError(f"the weights of a cell of size {cell.unit.size} do not fit {where}")


def pack(division: Division, stage: Stage, values: AllSteps) -> Array:
    """`(matrices, blocks, outputs, inputs)` of the stage's tiling, padded with zeros."""
    cell, blocks, units = division.cell, division.blocks, division.units
    lanes = [*cell.matrix_lanes, cell.unit, scalars.summed(cell.unit)]
    shape, spare = [lane.size for lane in lanes], (0, blocks * units - cell.unit.size)
    coordinates = {
        lane: lax.broadcasted_iota(np.int32, shape, axis) for axis, lane in enumerate(lanes)
    }

    def square(weight: scalars.Element) -> Array:
        (matrix,), index = values(weight[:1]), weight[1]
        places = tuple(jnp.broadcast_to(each.at(coordinates), shape) for each in index)
        found = matrix.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        found = jnp.pad(found.astype(stage.dtype).reshape(-1, *shape[-2:]), [(0, 0), spare, spare])
        return found.reshape(-1, blocks, units, blocks, units)

    weights = itertools.chain(*(product.detail.elements for product in stage.products))
    w = jnp.stack(list(map(square, weights)))
    w = w.reshape(len(stage.products), len(stage.operands), *w.shape[1:])
    exchange, outputs, inputs, _ = division.tiling(stage)
    # Its axes are products, operands, matrices, and the blocks and units of outputs and of inputs.
    order = (2, 5, 3, 0, 4, 1, 6) if exchange == "Scatter" else (2, 3, 0, 4, 1, 5, 6)
    w = w.transpose(order).reshape(w.shape[2], blocks, outputs, -1)
    return jnp.pad(w, [(0, 0), (0, 0), (0, 0), (0, inputs - w.shape[3])])
