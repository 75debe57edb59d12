"""Runs a loop as one launch of a generated kernel, with XLA's work before and after it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, UnsupportedError
from jax_cudnn_ops.core.batch_axes import join, split
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.scan import cells, chunks, indices, plan, source
from jax_cudnn_ops.ops.scan.around import AllSteps
from jax_cudnn_ops.ops.scan.graph import Kind
from jax_cudnn_ops.ops.scan.indices import Index, Lane
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, count_bytes, reference
from jax_cudnn_ops.ops.scan.plan import Plan, When
from jax_cudnn_ops.runtime import custom_call, device, kernels

_MOST_TENSORS = 200  # A kernel's arguments take at most 4 KB.
_BYTES_IN_FLIGHT = 4 << 20  # Enough to keep the memory busy.
_MOST_LOADS, _MOST_UNROLLED = 80, 1024  # Of one batch of steps, in registers and in nodes.


def is_empty(loop: Loop) -> bool:
    return not loop.length or not all(math.prod(x.shape) for x in loop.body.in_avals)


def unsupported(loop: Loop) -> str | None:
    if is_empty(loop):
        return None
    try:
        found = plan.make(loop)
        if found.unit:
            cells.divide(_cell(found))
    except UnsupportedError as refusal:
        return refusal.limit
    if loop.length >= 2**30 or len(found.inputs) + len(found.outputs) > _MOST_TENSORS:
        return f"a kernel takes under 2^30 steps and {_MOST_TENSORS} arrays"
    return None


def slower(loop: Loop) -> str | None:
    """By a model of a step's microseconds, which was fitted to an H100."""
    if is_empty(loop):
        return "the arrays are empty"
    if loop.length < 4 or not 0 < loop.unroll < loop.length:
        return "XLA is as fast on under 4 steps, or with all of them unrolled"
    if not (found := plan.make(loop)).unit:
        return None
    division, capability = cells.divide(cell := _cell(found)), device.target().compute_capability
    if capability is None and division.blocks > 1:
        return "with no GPU attached, the program must suit any"
    if capability is not None and capability < 8:
        return "the kernel wants the tensor cores of compute capability 8.0"
    widest = max(len(side) for stage in cell.stages for side in (stage.operands, stage.products))
    ours = division.waves * len(cell.stages) * ((2 if division.is_cluster else 4) + 4 / loop.length)
    if ours > 15 + 2e-5 * found.threads * widest:
        return "the batch is so large that XLA's products are as fast"
    return None


def _cell(found: Plan) -> cells.Cell:
    return cells.Cell(found, {lane: lane.size for lane in found.lanes})


def run(context: Context, consts: Arrays, init: Arrays, xs: Arrays, *, loop: Loop) -> Any:
    if reason := unsupported(loop) or (not context.is_required and _takes_too_much(context, loop)):
        raise UnsupportedError(reason)
    if size := chunks.size(loop):
        return chunks.run(functools.partial(_run_if_possible, context), loop, size)(
            consts, init, xs
        )
    graph = (found := plan.make(loop)).graph
    values = AllSteps(loop, dict(zip(graph.inputs, (*consts, *init, *xs), strict=True)))
    written = _Launch(context, loop, found, values).run()
    values.known = {x: array for x, array in values.known.items() if x.kind < Kind.RECURRENT}
    for (when, value), output in found.outputs.items():
        if when == When.TOTAL:
            values.totals[value] = written[output]
        elif when == When.EACH_STEP and value.maker and output.partial:
            values.known[value] = values.apply(value.maker, written[output])[0].astype(value.dtype)
        elif when == When.EACH_STEP:
            values.known[value] = written[output]
    carry = [
        sum(
            map(values.total, found.sums[x]), first.astype(values.total(found.sums[x][0]).dtype)
        ).astype(x.dtype)
        if x in found.sums
        else written[found.outputs[When.LAST, x]]
        for x, first in zip(graph.carry, init, strict=True)
    ]
    return carry, list(map(values.stacked, graph.ys))


def _run_if_possible(context: Context, *operands: Arrays, loop: Loop) -> Any:
    return (
        reference(*operands, loop=loop) if unsupported(loop) else run(context, *operands, loop=loop)
    )


def _takes_too_much(context: Context, loop: Loop) -> str | None:
    """A loop may be there to save memory, and then its steps must not all run at once."""
    most = max(context.options.workspace_limit, 8 * loop.length * loop.stream_bytes)
    if loop.length * plan.make(loop).scratch_bytes > most:
        return (
            "the work that would leave the loop needs far more memory than its inputs and outputs"
        )
    return None


class _Launch:
    """The kernel of a plan. Devices share it along the first lane, if all its arrays allow that."""

    def __init__(self, context: Context, loop: Loop, found: Plan, values: AllSteps) -> None:
        self.context, self.loop, self.plan, self.values = context, loop, found, values
        self.types: dict[Any, Any] = dict(zip(found.inputs, values(found.inputs), strict=True))
        steps_axes = {x: values.axis(x) if x.kind == Kind.STEPWISE else None for x in found.inputs}
        accesses: dict[Any, list[Index]] = {x: [] for x in found.inputs}
        for node in (node for node in found.nodes if node.op in ("load", "register")):
            accesses[node.detail[0]].append(node.detail[1])
        for output in found.outputs.values():
            axis = min(loop.axis, len(output.shape)) if output.when == When.EACH_STEP else None
            shape = (
                output.shape
                if axis is None
                else (*output.shape[:axis], loop.length, *output.shape[axis:])
            )
            self.types[output], steps_axes[output] = ShapeDtypeStruct(shape, output.dtype), axis
            accesses[output] = [index for index, _ in output.elements]

        self.shards, self.axes = 1, dict.fromkeys(accesses)
        self.sizes = {lane: lane.size for lane in found.lanes}
        lane = next((lane for lane in found.lanes if lane != found.unit), None)
        if (
            lane
            and (shards := context.shards(lane.size)) > 1
            and (axes := self._axes_of(lane, accesses))
        ):
            self.shards, self.sizes[lane] = shards, lane.size // shards
            for x, axis in axes.items():
                is_after_steps = (
                    axis is not None and steps_axes[x] is not None and axis >= (steps_axes[x] or 0)
                )
                self.axes[x] = axis if not is_after_steps else (axis or 0) + 1
        self.tensors = {
            x: source.Tensor(
                f"tensor{n}", self._local(array, self.axes[x]), array.dtype, steps_axes[x]
            )
            for n, (x, array) in enumerate(self.types.items())
        }

    def _axes_of(
        self, lane: Lane, accesses: Mapping[Any, Sequence[Index]]
    ) -> dict[Any, int | None]:
        """Where each array has the lane. None has it if some array does not divide along it."""
        found: dict[Any, int | None] = {}
        for x, every in accesses.items():
            ways = {
                tuple((axis, i) for axis, i in enumerate(index) if lane in i.lanes)
                for index in every
            }
            match list(ways):
                case [()]:
                    found[x] = None
                case [[(axis, i)]] if i == indices.along(lane) and x.shape[axis] == lane.size:
                    found[x] = axis
                case _:
                    return {}
        is_in_a_warp = lane == self.plan.lanes[-1] and any(
            x.op == "shuffle" for x in self.plan.nodes
        )
        return {} if is_in_a_warp else found

    def _local(self, x: Any, axis: int | None) -> tuple[int, ...]:
        return x.shape if axis is None else with_size(x.shape, axis, x.shape[axis] // self.shards)

    def run(self) -> dict[plan.Output, Array]:
        found, outputs = self.plan, list(self.plan.outputs.values())
        arrays = [(self.types[x], self.axes[x]) for x in found.inputs]
        division = cells.divide(cells.Cell(found, self.sizes)) if found.unit else None
        boards: list[int] = []
        if division:
            cell = division.cell
            is_divided = any(self.sizes[lane] != lane.size for lane in cell.matrix_lanes)
            arrays += [
                (cells.pack(division, each, self.values), 0 if is_divided else None)
                for each in cell.stages
            ]
            boards = [
                0 if division.is_cluster else division.board_bytes(each) for each in cell.stages
            ]

        def launch(*inputs: Array) -> list[Array]:
            scratch = [jnp.zeros(size, np.uint8) if size else None for size in boards]
            types = [ShapeDtypeStruct(self.tensors[y].shape, y.dtype) for y in outputs]
            return kernels.launch(
                f"ops/scan/scan_{'cell' if division else 'elementwise'}",
                inputs,
                [*scratch, *types],
                generated=str(source.Body(found, self.tensors, self.sizes, division)),
                kSteps=self.loop.length,
                kIsReversed=self.loop.reverse,
                **(self._of_cell(division) if division else self._of_elements()),
            )[len(boards) :]

        if self.shards == 1:
            return dict(zip(outputs, launch(*(x for x, _ in arrays)), strict=True))
        parts = jax.vmap(launch)(*(split(x, axis, 0, self.shards) for x, axis in arrays))
        return {
            y: part[0] if self.axes[y] is None else join(part, self.axes[y], 0)
            for y, part in zip(outputs, parts, strict=True)
        }

    def _of_elements(self) -> dict[str, Any]:
        lanes = math.prod(self.sizes.values())
        loads = [x for x in self.plan.nodes if x.op == "load" and x.kind == Kind.STEPWISE]
        step_bytes = count_bytes({x.detail[0] for x in loads}) // self.shards
        registers = sum(-(-x.dtype.itemsize // 4) for x in loads)
        ahead = min(
            32,
            max(2, _BYTES_IN_FLIGHT // (step_bytes or 1)),
            _MOST_UNROLLED // len(self.plan.nodes),
        )
        ahead = min(max(ahead, 1), _MOST_LOADS // max(registers, 2), self.loop.length)
        threads = 32 if lanes < 4 * device.target().lanes else 128  # Small blocks spread evenly.
        return dict(blocks=-(-lanes // threads), threads=threads, kLanes=f"{lanes}LL", kAhead=ahead)

    def _of_cell(self, division: cells.Division) -> dict[str, Any]:
        cell = division.cell
        # The rows do not change the layout of the weights, so the GPU may time the others.
        others = [
            dataclasses.replace(division, rows=n)
            for n in cells.ROWS
            if division.rows != n < 2 * cell.rows
        ]
        is_timed = custom_call.is_worth_timing(
            self.context.options, self.loop.length * self.plan.threads
        )

        def tiling(each: cells.Division) -> dict[str, Any]:
            return dict(blocks=each.teams * each.blocks, kRows=each.rows, kTeams=each.teams)

        return tiling(division) | dict(
            tilings=[
                tiling(each) for each in others if is_timed and each.is_cluster and each.fits()
            ],
            cluster=division.blocks if division.is_cluster else 1,
            is_cooperative=not division.is_cluster,
            kIsCooperative=not division.is_cluster,
            kMatrices=cell.matrices,
            kAllRows=cell.rows,
            kSize=cell.unit.size,
            kBlocks=division.blocks,
            kUnits=division.units,
        )
