"""The primitive of a scan, and its rules. Each gives the same primitive another `Loop`."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, mapped_aval
from jax.interpreters import ad, partial_eval

from jax_cudnn_ops.core import (
    AnyDtypeOp,
    Backend,
    Context,
    functions,
    is_linear,
    jvp_of,
    saveable,
    settings,
    sharding,
)
from jax_cudnn_ops.core.backend import require_static
from jax_cudnn_ops.core.vjp import over_groups
from jax_cudnn_ops.ops.scan import derivative, native
from jax_cudnn_ops.ops.scan.graph import plain_step
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, in_runs, reference, run_size

BACKENDS = [Backend("native", native.run, native.unsupported, native.slower)]
_RUN = 8  # The steps that a backward pass computes again from one saved state.
_MOST_UNROLLED = 160  # Nodes in the step of such a loop.


class _Scan(AnyDtypeOp):
    """Its body was traced for its operands' own types, which may be any."""

    def _together(self, operands: Any) -> Any:
        return operands


def _on_any_mesh(*operands: Arrays, loop: Loop) -> tuple[Arrays, Arrays]:
    """The reference. `explain` sees types without their mesh, and lowering with another."""

    def axes(types: Any) -> set[Any]:
        explicit = (name for x in types for name in x.sharding.mesh.explicit_axes)
        return {*explicit, *(name for x in types for name in x.manual_axis_type.varying)}

    if axes(list(map(jax.typeof, jax.tree.leaves(operands)))) == axes(loop.body.in_avals):
        return reference(*operands, loop=loop)
    return reference(*sharding.vary_together(operands), loop=loop, step=plain_step(loop))


def _optional(context: Context) -> Context:
    """Tangents and higher derivatives may come from the reference, whatever was asked for."""
    return dataclasses.replace(context, backends=("native", "xla"))


def _with_gaps(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """The inverse of `itertools.compress`, with None where that drops one."""
    given = iter(values)
    return [next(given) if is_given else None for is_given in mask]


def _push_forward(
    operands: Any, _: Any, tangents: Arrays, *, kernels: Context, loop: Loop, moving: Any
) -> Arrays:
    return derivative.passes(loop, moving).push_forward(
        functools.partial(scan, context=_optional(kernels)), operands, _with_gaps(tangents, moving)
    )


def _like_tangents(operands: Any, *_: Any, loop: Loop, moving: Any, **__: Any) -> Arrays:
    found = jax.tree.leaves(reference(*operands, loop=loop))
    return list(itertools.compress(found, derivative.passes(loop, moving).moves))


scan = _Scan("scan", _on_any_mesh, BACKENDS)
# Linear in its last operand, and mapped over its first `groups` axes. Only its transpose reads
# the residuals. A reference gets no context, and this one runs a scan, so `kernels` repeats it.
_tangent = _Scan("scan_tangent", over_groups(_push_forward), like=over_groups(_like_tangents))
_tangent.def_batch_by_groups()


@scan.def_value_and_jvp
def _jvp(operands: Any, tangents: Any, *, context: Context, loop: Loop) -> Any:
    context = _optional(context) if loop.is_derived else context
    with settings.ambient(context.options):  # They say which GPU the program is for.
        return _differentiate(operands, tangents, context, loop)


def _differentiate(operands: Any, tangents: Any, context: Context, loop: Loop) -> Any:
    plain = functools.partial(reference, loop=loop)
    moving = functions.moving_leaves(operands, tangents)
    sizes = [size for x in jax.tree.leaves(operands) for size in x.shape]
    if not context.is_required and any(map(jax.export.is_symbolic_dim, sizes)):  # From `vmap`.
        return jvp_of(plain, operands, tangents)
    require_static(sizes)
    try:
        passes = derivative.passes(loop, moving)
    except (NotImplementedError, AssertionError, ValueError):  # Forward mode may still work.
        return jvp_of(plain, operands, tangents)
    if steps := _steps_to_repeat(context, passes, moving):
        run = functools.partial(scan, context=context)
        whole = functools.partial(run, loop=derivative.unrolled(loop, steps))
        return jvp_of(in_runs(loop, steps, whole, run), operands, tangents)
    if not context.is_required and (reason := _has_no_kernels(context, passes)):
        if context.record:
            context.record.passed_over.append(("native", f"in its gradient, {reason}"))
            context.record.taken.add("xla")
        return jvp_of(plain, operands, tangents)
    carry, ys = saveable(scan(*operands, context=context, loop=passes.forward), context)
    count = len(passes.moves) - loop.num_carry
    params = dict(kernels=context, loop=loop, moving=moving, groups=0)
    found = _tangent(operands, ys[count:], jax.tree.leaves(tangents), context=context, **params)
    return (carry, ys[:count]), loop.results(_with_gaps(found, passes.moves))


def _has_no_kernels(context: Context, passes: derivative.Passes) -> str | None:
    if not any(passes.moves):
        return None
    loops = passes.forward, passes.backward(*passes.reach(passes.moves))
    return next(filter(None, (native.refusal(context, loop) for loop in loops)), None)


def _steps_to_repeat(context: Context, passes: derivative.Passes, moving: Any) -> int | None:
    """Where the state is far wider than the inputs and outputs, most of it is not saved."""
    loop = passes.loop
    is_wide = passes.residual_bytes > 2 * loop.stream_bytes and loop.length >= 2 * _RUN
    if not is_wide or loop.is_unrolled or loop.is_linear or native.unsupported(loop):
        return None
    if (plan := native.plan_of(loop)).unit or len(plan.nodes) > _MOST_UNROLLED:
        return None
    longer = derivative.unrolled(loop, steps := run_size(loop.length, _RUN))
    return None if _has_no_kernels(context, derivative.passes(longer, moving)) else steps


@functools.partial(_tangent.def_transpose, has_zeros=True)
def _pull_back(cotangents: Any, operands: Any, *, loop: Loop, moving: Any, **params: Any) -> Any:
    passes, (primals, saved, tangents) = derivative.passes(loop, moving), operands
    every = _with_gaps(cotangents, passes.moves)
    # If no cotangent reaches the carry, there is no recurrence for a kernel to run.
    is_recurrent = any(loop.results(passes.reach([y is not None for y in every])[0])[0])
    context = params["context"] if is_recurrent else _optional(params["context"])
    f = over_groups(functools.partial(passes.pull_back, functools.partial(scan, context=context)))
    found = itertools.compress(f(primals, saved, every, groups=params["groups"]), moving)
    return [y for y, x in zip(found, tangents, strict=True) if is_linear(x)]


@functools.partial(scan.def_transpose, has_zeros=True)
def _transpose(cotangents: Any, operands: Any, **params: Any) -> Any:
    """A linear map is its own derivative, at any point."""
    seeds = [*cotangents[0], *cotangents[1]]

    def seeded(*operands: Arrays) -> Arrays:
        results = jax.tree.leaves(scan(*operands, **params))
        return [y for y, seed in zip(results, seeds, strict=True) if seed is not None]

    zeros = jax.tree.map(lambda x: ad.zeros_like_aval(x) if is_linear(x) else x, operands)
    f, point = functions.restricted(seeded, zeros, list(map(is_linear, jax.tree.leaves(operands))))
    return jax.vjp(f, *point)[1](jax.tree.leaves(seeds))


@functools.partial(scan.def_batch, broadcasts=True)
def _batch(consts: Arrays, init: Arrays, xs: Arrays, *, context: Context, loop: Loop) -> Any:
    mapped = max((*consts, *init, *xs), key=lambda x: x.shape[0] != 1)

    def spread(x: jax.Array) -> jax.Array:
        """Unlike a broadcast, it shards the new axis as `vmap` does."""
        return x if x.shape[0] == mapped.shape[0] else jax.vmap(lambda _: x[0])(mapped)

    operands = consts, list(map(spread, init)), xs
    loop = _mapped(loop, tuple(map(jax.typeof, jax.tree.leaves(operands))), mapped.shape[0])
    return scan(*operands, context=context, loop=loop)


@functions.cached
def _mapped(loop: Loop, types: tuple[Any, ...], size: int) -> Loop:
    """The loop on operands of these types, whose first axis is mapped unless its size is 1."""
    consts, carry, xs = loop.operands(types)
    axes = loop.operands([0 if x.shape[0] == size else None for x in types])

    def step(*operands: Arrays) -> tuple[Arrays, Arrays]:
        shared = jax.tree.map(lambda x: x if x.shape[0] == size else x[0], operands)
        return jax.vmap(loop.step, axes)(*shared)

    xs = [mapped_aval(loop.length, min(loop.axis + 1, x.ndim - 1), x) for x in xs]
    return loop.with_step(step, consts, carry, xs, axis=loop.axis + 1)


@scan.def_pruning
def _drop_unused_outputs(eqn: JaxprEqn, used: Sequence[bool]) -> JaxprEqn:
    loop, trees = eqn.params["loop"], eqn.params["trees"]
    if all(wanted := tuple(loop.results(used)[1])):
        return eqn
    carry, ys = loop.results(eqn.outvars)
    outvars, tree = jax.tree.flatten((carry, list(itertools.compress(ys, wanted))))
    changes = dict(loop=_pruned(loop, wanted), trees=trees._replace(results=tree))
    return eqn.replace(outvars=outvars, params=eqn.params | changes)


@functions.cached
def _pruned(loop: Loop, wanted: tuple[bool, ...]) -> Loop:
    jaxpr, _ = partial_eval.dce_jaxpr(
        loop.body.jaxpr, [*[True] * loop.num_carry, *wanted], instantiate=True
    )
    return dataclasses.replace(loop, body=ClosedJaxpr(jaxpr, loop.body.consts))
