"""The primitive that stands for one custom call. It exists only inside an op's route.

Every buffer is `(groups, elements)`, and the handler runs the program once for each group. `vmap`
adds groups, and XLA may divide them among devices.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.runtime import library as native
from jax_cudnn_ops.runtime import program
from jax_cudnn_ops.runtime.program import Step, View

ALIGNMENT = 256
"""Scratch space that is a multiple of this many bytes stays aligned in every group."""

custom_call_p = Primitive("jax_cudnn_ops_custom_call")
custom_call_p.multiple_results = True


def run(
    steps: Sequence[Step],
    operands: Sequence[Array],
    result: ShapeDtypeStruct,
    *,
    workspace_bytes: int = 0,
) -> Array:
    """Runs `steps`, whose views number the operands and then the result."""
    return run_many(steps, operands, [result], workspace_bytes=workspace_bytes)[0]


def run_many(
    steps: Sequence[Step],
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    *,
    workspace_bytes: int = 0,
    aliases: tuple[tuple[int, int], ...] = (),
) -> list[Array]:
    """`run` with several results. An alias `(i, j)` makes result `j` start as operand `i`."""
    carries = [
        Step("carry", [View.packed(buffer, [results[j].size]) for buffer in (i, len(operands) + j)])
        for i, j in aliases
    ]
    # The workspace is a result so that XLA's allocator owns it.
    buffers = [*((y.dtype, y.size) for y in results), (np.dtype(np.uint8), workspace_bytes)]
    flat = custom_call_p.bind(
        *(x.reshape(1, -1) for x in operands),
        steps=(*carries, *steps),
        results=tuple(buffers),
        aliases=aliases,
    )
    return [y.reshape(result.shape) for y, result in zip(flat, results, strict=False)]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def optional_workspace(options: Options, wanted: int) -> int:
    return min(aligned(wanted), options.workspace_limit - options.workspace_limit % ALIGNMENT)


def constant(value: float, size: int, dtype: np.dtype) -> Array:
    """An operand that starts with `size` copies of `value`, and costs no launch.

    XLA would fill a uniform array anew on every call, so one more element differs.
    """
    return jnp.asarray(np.array([value, value + 1], dtype).repeat([size, 1]))


def ask_gpu(route: ClosedJaxpr) -> None:
    """Raises `UnsupportedError` if a call of `route` has no plan on the attached GPU."""
    for eqn in route.eqns:
        if eqn.primitive is custom_call_p:
            avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
            if refusal := native.refusal(encode(eqn.params["steps"], avals)):
                raise UnsupportedError(f"there is no plan for this case ({refusal.strip()})")


def follow(route: Callable[..., Any], *operands: Array) -> Any:
    """`route(*operands)`, or `UnsupportedError` before any of it is traced into the caller."""
    traced, results = jax.make_jaxpr(route, return_shape=True)(*operands)
    ask_gpu(traced)
    return jax.tree.unflatten(jax.tree.structure(results), jaxpr_as_fun(traced)(*operands))


def encode(steps: Sequence[Step], avals: Sequence[Any]) -> str:
    buffers = [(aval.dtype, aval.shape[1]) for aval in avals]
    return program.encode(steps, buffers, groups=avals[0].shape[0])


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


def lower(
    ctx: Any, *operands: mlir.ir.Value, steps: Sequence[Step], results: Any, aliases: Any
) -> Any:
    attributes = {}
    if ctx.avals_in[0].shape[0] > 1:
        attributes = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(
                _sharding_rule(ctx.avals_in, ctx.avals_out)
            ),
        }
    rule = jax.ffi.ffi_lowering(
        native.target(step.routine for step in steps),
        operand_output_aliases=dict(aliases),
        extra_attributes=attributes,
    )
    text = encode(steps, [*ctx.avals_in, *ctx.avals_out])
    return rule(ctx, *operands, program=text, checksum=np.uint32(zlib.crc32(text.encode())))


batching.primitive_batchers[custom_call_p] = _batch
mlir.register_lowering(custom_call_p, lower, platform="cuda")
