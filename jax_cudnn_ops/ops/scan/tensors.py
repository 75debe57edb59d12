"""The arrays that a plan's kernel reads and writes, and how devices share them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cudnn_ops.core import Context, Shape
from jax_cudnn_ops.ops.scan import indices
from jax_cudnn_ops.ops.scan.graph import Kind
from jax_cudnn_ops.ops.scan.indices import Index, Lane
from jax_cudnn_ops.ops.scan.loop import Loop
from jax_cudnn_ops.ops.scan.plan import Plan, When


class Tensor(NamedTuple):
    """An argument of the kernel, as one device has it."""

    name: str
    shape: Shape
    dtype: np.dtype
    steps_axis: int | None
    shard_axis: int | None


class Layout:
    """Devices share the first lane, which is most often the batch, if every array allows that.

    Attributes:
        shards: the parts of that lane.
        sizes: of each lane in one shard.
        tensors: for each of the plan's inputs and outputs.
    """

    def __init__(self, context: Context, loop: Loop, plan: Plan) -> None:
        accesses: dict[Any, list[Index]] = {x: [] for x in plan.inputs}
        for value, index in (x.detail for x in plan.nodes if x.op in ("load", "register")):
            accesses[value].append(index)
        accesses |= {y: [index for index, _ in y.elements] for y in plan.written}
        lanes = [lane for lane in plan.lanes if lane != plan.unit]
        # A pair that `vmap` has put first is likely the two directions of a layer.
        lane = next((x for x in lanes if x.size > 2 or not loop.axis), lanes[-1] if lanes else None)
        axes = _axes_of(lane, plan, accesses) if lane and context.devices > 1 else {}
        self.shards = context.shards(lane.size) if lane and axes else 1
        self.sizes = {x: x.size // (self.shards if x == lane else 1) for x in plan.lanes}

        def describe(number: int, x: Any) -> Tensor:
            shape, shard_axis, steps_axis = list(x.shape), axes.get(x), None
            if shard_axis is not None:
                shape[shard_axis] //= self.shards
            if (x.kind == Kind.STEPWISE) if x in plan.inputs else (x.when == When.EACH_STEP):
                shape.insert(steps_axis := min(loop.axis, len(shape)), loop.length)
                if shard_axis is not None and shard_axis >= steps_axis:
                    shard_axis += 1
            return Tensor(f"tensor{number}", tuple(shape), x.dtype, steps_axis, shard_axis)

        self.tensors = {x: describe(number, x) for number, x in enumerate(accesses)}


def _axes_of(lane: Lane, plan: Plan, accesses: Mapping[Any, Sequence[Index]]) -> dict[Any, Any]:
    """Where each array has the lane, or nothing if one does not divide along it."""
    later = math.prod(each.size for each in plan.lanes if each.number > lane.number)
    if any(x.op == "shuffle" and x.detail >= later for x in plan.nodes):
        return {}
    found: dict[Any, int | None] = {}
    for x, every in accesses.items():
        match list({tuple((a, i) for a, i in enumerate(at) if lane in i.lanes) for at in every}):
            case [()]:
                found[x] = None
            case [[(axis, i)]] if i == indices.along(lane) and x.shape[axis] == lane.size:
                found[x] = axis
            case _:
                return {}
    return found
