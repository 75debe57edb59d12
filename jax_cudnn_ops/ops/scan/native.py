"""Runs a loop as one launch of a generated kernel, with XLA's work before and after it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Context, UnsupportedError
from jax_cudnn_ops.core.batch_axes import join, split
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.scan import chunks, division, source
from jax_cudnn_ops.ops.scan.around import AllSteps
from jax_cudnn_ops.ops.scan.cells import Cell
from jax_cudnn_ops.ops.scan.division import Division
from jax_cudnn_ops.ops.scan.graph import Kind, plain_step
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, count_bytes, reference
from jax_cudnn_ops.ops.scan.plan import Output, Plan
from jax_cudnn_ops.ops.scan.search import best_plan
from jax_cudnn_ops.ops.scan.tensors import Layout
from jax_cudnn_ops.runtime import custom_call, device, kernels

EFFECTS = "the body has side effects or collectives"

_MOST_TENSORS = 200  # A kernel's arguments take at most 4 KB.
_LAUNCHES = 4096
_LITTLE_MEMORY = 16 << 20
_BYTES_IN_FLIGHT = 4 << 20  # Enough to keep the memory busy.
_MOST_LOADS, _MOST_UNROLLED = 36, 1024  # Of one batch of steps, in registers and in nodes.


def is_empty(loop: Loop) -> bool:
    return not loop.length or not all(math.prod(x.shape) for x in loop.body.in_avals)


def unsupported(loop: Loop) -> str | None:
    if is_empty(loop):
        return None
    if loop.body.effects:
        return EFFECTS
    if isinstance(plan := best_plan(loop), str):
        return plan
    if loop.length >= 2**30 or len(plan.inputs) + len(plan.written) > _MOST_TENSORS:
        return f"a kernel takes under 2^30 steps and {_MOST_TENSORS} arrays"
    return division.unsupported(Cell(plan).shape()) if plan.unit else None


def plan_of(loop: Loop) -> Plan:
    """For a loop that is neither empty nor unsupported."""
    plan = best_plan(loop)
    assert isinstance(plan, Plan)
    return plan


def slower(loop: Loop) -> str | None:
    if is_empty(loop):
        return "the arrays are empty"
    if reason := sizes.too_few(loop.length, 2, "steps"):
        return reason
    if loop.unroll == 0 or 1 < loop.length <= loop.unroll:
        return "XLA fuses the steps of a scan that is wholly unrolled"
    if (plan := plan_of(loop)).unit:
        return division.slower(Cell(plan).shape(), loop.length)
    # In instructions of one thread. A step's launches cost XLA as much as some thousands.
    lanes, results = device.target().lanes, (each.results[0] for each in plan.graph.equations)
    on_xla = _LAUNCHES + (4 * sum(y.size for y in results) + 8 * loop.stream_bytes) / lanes
    if len(plan.nodes) * max(1, plan.threads / lanes) > on_xla:
        return "its threads would repeat too much of one another's work"
    return None


def has_small_constants(loop: Loop) -> bool:
    """Whether a copy of them costs little beside the loop's other arrays."""
    return count_bytes(loop.types[0]) <= max(_LITTLE_MEMORY, loop.length * loop.stream_bytes)


def has_room_for_two(loop: Loop) -> bool:
    if slower(loop) or not (plan := plan_of(loop)).unit:
        return False
    one = Cell(plan).shape()
    two = one._replace(matrices=2 * one.matrices)
    return division.divide(two).waves == division.divide(one).waves


def refusal(context: Context, loop: Loop) -> str | None:
    """As `unsupported`, but a loop may also be there to save memory, which `"auto"` respects."""
    if (reason := unsupported(loop)) or context.is_required or is_empty(loop):
        return reason
    plan, streams = plan_of(loop), loop.length * loop.stream_bytes
    allowed = [_LITTLE_MEMORY, 2 * streams]
    if plan.unit:  # The products of a cell's inputs are several times as wide as its state.
        states = loop.length * count_bytes(x for x in plan.graph.carry if x not in plan.sums)
        allowed += [8 * streams, min(8 * states, context.options.workspace_limit)]
    if loop.length * plan.scratch_bytes > max(allowed):
        return "its work on all steps at once would take too much memory"
    return None


def run(context: Context, consts: Arrays, init: Arrays, xs: Arrays, *, loop: Loop) -> Any:
    if reason := refusal(context, loop):
        raise UnsupportedError(reason)
    plan = plan_of(loop)
    if steps := chunks.size(loop):
        return chunks.run(functools.partial(_run_part, context), loop, steps)(consts, init, xs)
    values = AllSteps(loop, dict(zip(plan.graph.inputs, (*consts, *init, *xs), strict=True)))
    return values.finish(plan, _launch(context, loop, plan, values))


def _run_part(context: Context, *operands: Arrays, loop: Loop) -> Any:
    if refusal(context, loop):
        return reference(*operands, loop=loop, step=plain_step(loop))
    return run(context, *operands, loop=loop)


def _launch(context: Context, loop: Loop, plan: Plan, values: AllSteps) -> dict[Output, Array]:
    layout = Layout(context, loop, plan)
    axes = [layout.tensors[x].shard_axis for x in plan.inputs]
    inputs, boards = list(zip(values(plan.inputs), axes, strict=True)), []
    if plan.unit:
        cell = Cell(plan)
        blocks = division.divide(cell.shape(layout.sizes))
        axis = None if blocks.cell.matrices == cell.shape().matrices else 0
        inputs += [(cell.pack(stage, blocks, values), axis) for stage in cell.stages]
        boards = list(map(blocks.board_bytes, blocks.cell.stages))
        is_timed = custom_call.is_worth_timing(context.options, loop.length * plan.threads)
        path, body = "ops/scan/scan_cell", source.Body(plan, layout, cell, blocks)
        constants = _of_cell(blocks, is_timed)
    else:
        path, body = "ops/scan/scan_elementwise", source.Body(plan, layout)
        constants = _of_elements(loop, plan, layout)
    constants |= dict(generated=str(body), kSteps=loop.length, kIsReversed=loop.reverse)

    def launch(*arrays: Array) -> list[Array]:
        scratch = [jnp.zeros(size, np.uint8) if size else None for size in boards]
        types = [ShapeDtypeStruct(layout.tensors[y].shape, y.dtype) for y in plan.written]
        return kernels.launch(path, arrays, [*scratch, *types], **constants)[len(boards) :]

    if layout.shards == 1:
        return dict(zip(plan.written, launch(*(x for x, _ in inputs)), strict=True))
    parts = jax.vmap(launch)(*(split(x, axis, 0, layout.shards) for x, axis in inputs))
    return {
        y: part[0] if (axis := layout.tensors[y].shard_axis) is None else join(part, axis, 0)
        for y, part in zip(plan.written, parts, strict=True)
    }


def _of_elements(loop: Loop, plan: Plan, layout: Layout) -> dict[str, Any]:
    lanes = math.prod(layout.sizes.values())
    loads = [x for x in plan.nodes if x.op == "load" and x.kind == Kind.STEPWISE]
    wanted = _BYTES_IN_FLIGHT * layout.shards // (count_bytes({x.detail[0] for x in loads}) or 1)
    registers = sum(-(-x.dtype.itemsize // 4) for x in loads)
    most = _MOST_LOADS // max(registers, 2), max(1, _MOST_UNROLLED // len(plan.nodes))
    ahead = min(max(2, wanted), loop.length, *most)
    threads = 32 if lanes < 4 * device.target().lanes else 128  # Small blocks spread evenly.
    return dict(
        blocks=-(-lanes // threads),
        threads=threads,
        kLanes=f"{lanes}LL",
        kAhead=ahead,
        kPrefetches=wanted >= 2 * ahead,
    )


def _of_cell(blocks: Division, is_timed: bool) -> dict[str, Any]:
    def tiling(each: Division) -> dict[str, Any]:
        return dict(blocks=each.teams * each.blocks, kRows=each.rows, kTeams=each.teams)

    # The rows do not change the layout of the weights, so the GPU may time the others.
    rows = [n for n in division.ROWS if blocks.rows != n < 2 * blocks.cell.rows]
    others = [dataclasses.replace(blocks, rows=n) for n in rows if is_timed and blocks.is_cluster]
    return tiling(blocks) | dict(
        tilings=[tiling(each) for each in others if each.fits()],
        cluster=blocks.blocks if blocks.is_cluster else 1,
        is_cooperative=not blocks.is_cluster,
        kIsCooperative=not blocks.is_cluster,
        kIsFenced=blocks.cell.stages[0].operands <= blocks.cell.stages[0].products,
        kMatrices=blocks.cell.matrices,
        kAllRows=blocks.cell.rows,
        kSize=blocks.cell.size,
        kBlocks=blocks.blocks,
        kUnits=blocks.units,
    )
