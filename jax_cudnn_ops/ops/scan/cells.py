"""The products of a plan, as stages, and their weights in the layout that the kernel reads."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.ops.scan import indices, scalars
from jax_cudnn_ops.ops.scan.around import AllSteps
from jax_cudnn_ops.ops.scan.division import CellShape, Division, StageShape
from jax_cudnn_ops.ops.scan.indices import Lane
from jax_cudnn_ops.ops.scan.plan import Plan
from jax_cudnn_ops.ops.scan.scalars import Node


class Stage(NamedTuple):
    """Products of the same operands, which the units exchange once."""

    operands: tuple[Node, ...]
    products: list[Node]
    dtype: np.dtype
    is_exact: bool

    @property
    def shape(self) -> StageShape:
        return StageShape(len(self.operands), len(self.products), self.dtype)


class Cell:
    """A plan's lanes as those of the matrices, of the rows that share one, and of the units."""

    def __init__(self, plan: Plan) -> None:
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

    def shape(self, sizes: Mapping[Lane, int] | None = None) -> CellShape:
        """`sizes` are those of the lanes on one device."""
        matrices, rows = (
            math.prod(sizes[lane] if sizes else lane.size for lane in lanes)
            for lanes in (self.matrix_lanes, self.row_lanes)
        )
        return CellShape(
            tuple(stage.shape for stage in self.stages), self.unit.size, matrices, rows
        )

    def pack(self, stage: Stage, division: Division, values: AllSteps) -> Array:
        """`(matrices, blocks, outputs, inputs)` of the stage's tiling, padded with zeros."""
        blocks, units = division.blocks, division.units
        lanes = [*self.matrix_lanes, self.unit, scalars.summed(self.unit)]
        shape, spare = [lane.size for lane in lanes], (0, blocks * units - self.unit.size)
        at = {lane: lax.broadcasted_iota(np.int32, shape, axis) for axis, lane in enumerate(lanes)}

        def square(weight: scalars.Element) -> Array:
            (matrix,), index = values(weight[:1]), weight[1]
            places = tuple(jnp.broadcast_to(each.at(at), shape) for each in index)
            found = matrix.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
            found = found.astype(stage.dtype).reshape(-1, *shape[-2:])
            return jnp.pad(found, [(0, 0), spare, spare]).reshape(-1, blocks, units, blocks, units)

        weights = itertools.chain(*(product.detail.elements for product in stage.products))
        w = jnp.stack(list(map(square, weights)))
        w = w.reshape(len(stage.products), len(stage.operands), *w.shape[1:])
        exchange, outputs, inputs, _ = division.tiling(stage.shape)
        # The axes: products, operands, matrices, the outputs' blocks and units, and the inputs'.
        order = (2, 5, 3, 0, 4, 1, 6) if exchange == "Scatter" else (2, 3, 0, 4, 1, 5, 6)
        w = w.transpose(order).reshape(w.shape[2], blocks, outputs, -1)
        return jnp.pad(w, [(0, 0), (0, 0), (0, 0), (0, inputs - w.shape[3])])
