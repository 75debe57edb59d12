"""The primitive that stands for one custom call. It exists only inside a backend's program.

Every buffer is `(groups, elements)`, and the handler runs the program once for each group. `vmap`
adds groups, and XLA may divide them among devices.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from jax_cudnn_ops.core import Options, UnsupportedError, planning, sharding
from jax_cudnn_ops.runtime import device, library, program
from jax_cudnn_ops.runtime.program import Step, View

ALIGNMENT = 256
"""Scratch space that is a multiple of this many bytes stays aligned in every group."""

custom_call_p = Primitive("jax_cudnn_ops_custom_call")
custom_call_p.multiple_results = True


def run(
    steps: Sequence[Step],
    operands: Sequence[Array],
    results: Any,
    *,
    workspace_bytes: int = 0,
    is_estimate: bool = False,
    aliases: tuple[tuple[int, int], ...] = (),
) -> Any:
    """Runs `steps`, whose views number the operands and then the results.

    Args:
        steps: cuDNN routines or kernels.
        operands: arrays.
        results: a pytree of types, in whose structure the results come back.
        workspace_bytes: for each group.
        is_estimate: whether to give cuDNN more workspace if it asks, on the attached GPU.
        aliases: each `(i, j)` makes result `j` start as operand `i`.
    """
    types, tree = jax.tree.flatten(results)
    carries = [
        Step("carry", [View.packed(buffer, [types[j].size]) for buffer in (i, len(operands) + j)])
        for i, j in aliases
    ]
    flat = custom_call_p.bind(
        *(x.reshape(1, -1) for x in operands),
        steps=(*carries, *steps),
        results=tuple((y.dtype, y.size) for y in types),
        workspace=(workspace_bytes, is_estimate),
        aliases=aliases,
    )
    return jax.tree.unflatten(tree, map(jnp.reshape, flat, [y.shape for y in types]))


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def optional_workspace(options: Options, wanted: int) -> int:
    return min(aligned(wanted), options.workspace_limit - options.workspace_limit % ALIGNMENT)


def is_worth_timing(options: Options, elements: int) -> bool:
    """With few elements, any plan takes about as long as its launch."""
    return elements >= 2**16 and not options.deterministic


def constant(value: float, size: int, dtype: np.dtype) -> Array:
    """An operand that starts with `size` copies of `value`, and costs no launch.

    XLA would fill a uniform array anew on every call, so one more element differs.
    """
    return jnp.asarray(np.array([value, value + 1], dtype).repeat([size, 1]))


def encode(steps: Sequence[Step], avals: Sequence[Any], workspace: Any) -> tuple[str, int]:
    """The `program` attribute for these operands and results, and the bytes of its workspace."""
    (size, is_estimate), buffers = workspace, [(aval.dtype, aval.shape[1]) for aval in avals]
    text = program.encode(steps, [*buffers, (np.dtype(np.uint8), size)], groups=avals[0].shape[0])
    if is_estimate and (needed := library.workspace_needed(text)):
        return encode(steps, avals, (aligned(needed), is_estimate))
    return text, size


def _require_a_plan(eqn: JaxprEqn) -> None:
    steps, gpu = eqn.params["steps"], device.target()
    uses_cudnn = library.target(step.routine for step in steps) != library.KERNEL_TARGET
    if uses_cudnn and not gpu.is_attached and (gpu.compute_capability or 8) < 8:
        raise UnsupportedError("below compute capability 8.0, only the GPU can say what cuDNN runs")
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    text, _ = encode(steps, avals, eqn.params["workspace"])
    if refusal := library.refusal(text):
        raise UnsupportedError(f"there is no plan for this case ({refusal.strip()})")


def _jobs(eqn: JaxprEqn) -> list[planning.Job]:
    if not (gpu := device.target()).is_attached:
        return []
    avals, (size, _) = [var.aval for var in (*eqn.invars, *eqn.outvars)], eqn.params["workspace"]
    text, _ = encode(eqn.params["steps"], avals, (size, False))
    return [(library.build_plans, text, gpu.ordinal)]


@custom_call_p.def_abstract_eval
def _abstract_eval(
    *avals: ShapedArray, results: Sequence[tuple[np.dtype, int]], **_: Any
) -> list[ShapedArray]:
    return [ShapedArray((avals[0].shape[0], elements), dtype) for dtype, elements in results]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    stacked = [
        batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)
    ]
    groups = stacked[0].shape[1]
    results = custom_call_p.bind(*(x.reshape(size * groups, -1) for x in stacked), **params)
    return [y.reshape(size, groups, y.shape[1]) for y in results], [0] * len(results)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any]) -> str:
    """Tells Shardy that the groups are one factor, `i`, which all buffers share."""
    avals = [*operands, *results]
    # Shardy's factors are i to z, then z_1, z_2 and so on.
    names = [chr(ord("j") + n) if n < 17 else f"z_{n - 16}" for n in range(len(avals))]
    buffers = [f"[i, {name}]" for name in names]
    sizes = [f"{name}={aval.shape[1]}" for name, aval in zip(names, avals, strict=True)]
    return (
        f"#sdy.op_sharding_rule<({', '.join(buffers[: len(operands)])})"
        f"->({', '.join(buffers[len(operands) :])}) "
        f"{{i={avals[0].shape[0]}, {', '.join(sizes)}}}, custom>"
    )


def lower(ctx: Any, *operands: Any, steps: Any, results: Any, workspace: Any, aliases: Any) -> Any:
    text, size = encode(steps, [*ctx.avals_in, *ctx.avals_out], workspace)
    if sharding.devices(ctx.module_context.axis_context) > 1:
        library.plan_on_peers(text)
    # The workspace is a last result, so that XLA's allocator owns it.
    groups = ctx.avals_in[0].shape[0]
    ctx = ctx.replace(avals_out=[*ctx.avals_out, ShapedArray((groups, size), np.uint8)])
    attributes = {}
    if groups > 1:
        attributes = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(
                _sharding_rule(ctx.avals_in, ctx.avals_out)
            ),
        }
    rule = jax.ffi.ffi_lowering(
        library.target(step.routine for step in steps),
        operand_output_aliases=dict(aliases),
        extra_attributes=attributes,
    )
    checksum = np.uint32(zlib.crc32(text.encode()))
    return _fence(rule(ctx, *_fence(operands), program=text, checksum=checksum)[:-1])


def _fence(values: Sequence[Any]) -> Sequence[Any]:
    """Otherwise XLA hands a call the inside of an array that is sliced or updated around it.

    That place may be unaligned, and in `x.at[i].set(op(x[i]))` the result overwrites the operand.
    """
    return stablehlo.OptimizationBarrierOp(list(values)).results


planning.planners[custom_call_p] = planning.Planner(_require_a_plan, _jobs)
batching.primitive_batchers[custom_call_p] = _batch
mlir.register_lowering(custom_call_p, lower, platform="cuda")
