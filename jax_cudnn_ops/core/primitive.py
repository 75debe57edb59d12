"""`Op`: a JAX primitive over pytrees, made from a reference, backends and derivative rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.core.primitives import name_p
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_cudnn_ops.core import explanation, neighbours, planning, settings, sharding
from jax_cudnn_ops.core.backend import Backend, Context, Need, require_static, walk
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.functions import Rule, cached, jvp_of, restricted, trace, type_of

_INDICES = (jnp.bool_, jnp.uint8, jnp.int32)  # Masks, lengths, labels and opaque residuals.

OPS: list["Op"] = []


class Trees(NamedTuple):
    """The structures that a primitive's flat operands and results stand for."""

    operands: Any
    results: Any

    def __str__(self) -> str:
        return f"{self.operands.num_leaves}->{self.results.num_leaves}"  # Keeps jaxprs short.


class Op:
    """A primitive. Call it as `op(*operands, context=context, **params)`.

    Operands and results are pytrees of arrays, and `params` are hashable. Rules get `context`
    among their `params`, so the ops that they call keep to the chosen backend.

    Args:
        name: as printed in jaxprs and profiles.
        reference: `(*operands, **params)` in `jax.numpy`. It gives the result's type, the
            lowering for other platforms, and the JVP unless `def_jvp` replaces that.
        backends: best first. They get no empty array, and a float as the first operand.
        like: a function of the same arguments whose results have the reference's types, and that
            is quicker to trace.
        witness: `(*operands)` picks those that meet `Need.STORED_OPERAND` if they are in memory.
        peephole: `(ctx, values, params)` gives those three back, changed by where the operands
            come from. It runs first each time that an equation is lowered.
    """

    def __init__(
        self,
        name: str,
        reference: Rule,
        backends: Sequence[Backend] = (),
        *,
        like: Rule | None = None,
        witness: Rule | None = None,
        peephole: Rule | None = None,
    ) -> None:
        self.name, self.reference, self.backends = name, reference, backends
        self.like, self.witness, self.peephole = like or reference, witness, peephole
        self.fallback = Backend("xla", lambda _, *operands, **rest: reference(*operands, **rest))
        self.primitive = self.lowered = self._declare(name)
        self.primitive.def_impl(self._run_eagerly)
        self.def_jvp(self._reference_tangent)
        if witness or peephole:
            # JAX shows the operands' makers only to a rule that it does not cache, and such a rule
            # cannot differ among platforms. So the real ones are those of a second primitive.
            self.lowered = self._declare(f"{name}_lowered")
            mlir.register_lowering(self.primitive, self._lower_in_place, cacheable=False)
        mlir.register_lowering(self.lowered, self.lower_reference)
        if backends:
            mlir.register_lowering(self.lowered, self.lower, "cuda")
            OPS.append(self)
            self.def_pruning(lambda eqn, used: eqn)
            explanation.reporters[self.primitive] = self._report
            planning.planners[self.primitive] = planning.Planner(
                lambda eqn: self._select(_types(eqn), backends, **eqn.params),
                lambda eqn: self._jobs(_types(eqn), **eqn.params),
            )

    def _declare(self, name: str) -> Primitive:
        primitive = Primitive(f"jax_cudnn_ops_{name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._abstract_eval)
        return primitive

    def __call__(self, *operands: Any, context: Context, **params: Any) -> Any:
        if context.backend == "xla":
            return self.reference(*operands, **params)
        leaves, tree = jax.tree.flatten(self._together(operands))
        trees = self._prepare(tuple(map(jax.typeof, leaves)), tree, context, **params)
        results = self.primitive.bind(*leaves, context=context, trees=trees, **params)
        return trees.results.unflatten(results)

    def _together(self, operands: Any) -> Any:
        return sharding.vary_together(operands)

    def _needs_a_kernel(self, arrays: Sequence[Any]) -> bool:
        return needs_a_kernel(arrays)

    @cached
    def _prepare(self, avals: Any, tree: Any, context: Context, **params: Any) -> Trees:
        """A required backend's limits are errors, so they come at trace time."""
        trees = Trees(tree, jax.tree.structure(trace(self.like, tree, avals, **params)[1]))
        if context.is_required and self.backends:
            types = list(map(type_of, avals))
            self._select(types, self.backends, context, trees, asks_gpu=False, **params)
        return trees

    def _run_eagerly(self, *leaves: Array, context: Context, **params: Any) -> Any:
        context = context.given(Need.EAGER_CALL | Need.STORED_OPERAND)
        return xla.apply_primitive(self.primitive, *leaves, context=context, **params)

    def _abstract_eval(self, *avals: Any, context: Context, trees: Trees, **params: Any) -> Any:
        return trace(self.like, trees.operands, avals, **params)[0].out_avals

    def _select(
        self,
        leaves: Sequence[Any],
        backends: Sequence[Backend],
        context: Context,
        trees: Trees,
        asks_gpu: bool = True,
        **params: Any,
    ) -> tuple[str, ClosedJaxpr]:
        """The first of `backends` that can run the op on `leaves`: its name, and its program."""
        arrays = [*leaves, *self._abstract_eval(*leaves, context=context, trees=trees, **params)]

        def attempt(backend: Backend) -> tuple[str, ClosedJaxpr] | None:
            if backend is self.fallback or not self._needs_a_kernel(arrays):
                return "xla", trace(self.reference, trees.operands, leaves, **params)[0]
            program, results = trace(backend.run, trees.operands, leaves, context, **params)
            if asks_gpu:
                planning.require_plans(program.jaxpr)
            return None if results is None else (backend.name, program)

        with settings.ambient(context.options):  # They say which GPU the program is for.
            return next(walk(context, backends, attempt))

    def _jobs(self, types: Any, context: Context, **params: Any) -> list[planning.Job]:
        """Those of the backend that will be lowered unless the GPU refuses it."""
        with settings.ambient(context.options):
            _, program = self._select(types, self.backends, context, asks_gpu=False, **params)
            return list(planning.jobs_for(program.jaxpr))

    def _expect(self, avals: Any, context: Context, **params: Any) -> None:
        def jobs(devices: int) -> list[planning.Job]:
            shared = dataclasses.replace(context, devices=sharding.devices_in_sight(avals, devices))
            return self._jobs(list(map(type_of, avals)), shared, **params)

        context = context.given(Need.STORED_OPERAND)  # Only lowering can tell.
        if not (context.record or context.needs):
            planning.expect(jobs)

    def _report(
        self, eqn: JaxprEqn, devices: int, are_stored: Sequence[bool], asks_gpu: bool
    ) -> Jaxpr:
        devices = sharding.devices_in_sight([x.aval for x in eqn.invars], devices)
        context = dataclasses.replace(eqn.params["context"], devices=devices)
        params = self._see_operands(are_stored.__getitem__, {**eqn.params, "context": context})
        backends = [*self.backends, self.fallback]
        taken, program = self._select(_types(eqn), backends, asks_gpu=asks_gpu, **params)
        if context.record:
            context.record.taken.add(taken)
        return program.jaxpr

    def _see_operands(self, is_stored: Callable[[int], bool], params: Any) -> Any:
        """The `params`, less the need for a stored operand if the witness is one."""
        context, tree = params["context"], params["trees"].operands
        if Need.STORED_OPERAND in context.needs and self.witness:
            places = jax.tree.leaves(self.witness(*tree.unflatten(range(tree.num_leaves))))
            if all(map(is_stored, places)):
                return params | dict(context=context.given(Need.STORED_OPERAND))
        return params

    def _lower_in_place(self, ctx: Any, *values: Any, **params: Any) -> Any:
        params = self._see_operands(lambda at: neighbours.is_stored(values[at]), params)
        if self.peephole and not params["context"].needs:
            ctx, values, params = self.peephole(ctx, values, params)
        return mlir.lower_fun(self.lowered.bind)(ctx, *values, **params)

    def lower(self, ctx: Any, *operands: Any, context: Context, **params: Any) -> Any:
        devices = sharding.partitions(ctx.module_context.axis_context)
        context = dataclasses.replace(context, devices=devices)
        planning.build_expected(devices)

        @jax.named_scope(self.name)
        def run(*leaves: Array) -> list[Array]:
            _, program = self._select(leaves, [*self.backends, self.fallback], context, **params)
            return jaxpr_as_fun(program)(*leaves)

        # Backends reshape freely, which types on an Explicit mesh do not allow.
        if explicit := sharding.explicit_sharding(ctx.avals_out[0]):
            axes, shardings = explicit.mesh.explicit_axes, [a.sharding for a in ctx.avals_out]
            run = jax.sharding.auto_axes(run, axes=axes, out_sharding=shardings)
        with settings.ambient(context.options):
            return mlir.lower_fun(run)(ctx, *operands)

    def lower_reference(
        self, ctx: Any, *operands: Any, context: Context, trees: Trees, **params: Any
    ) -> Any:
        if context.is_required and self.backends:
            platforms = " or ".join(p for p in ctx.module_context.platforms if p != "cuda")
            limit = f'"{context.backend}" needs an NVIDIA GPU, not {platforms}'
            raise UnsupportedError(limit, context.op)

        def run(*leaves: Array) -> list[Array]:
            return jax.tree.leaves(self.reference(*trees.operands.unflatten(leaves), **params))

        return mlir.lower_fun(run)(ctx, *operands)

    def def_pruning(self, prune: Callable[[JaxprEqn, Sequence[bool]], JaxprEqn]) -> None:
        """`prune(eqn, used)` may drop the results of a live equation that nothing uses."""

        def rule(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
            (eqn,) = (item for item in rest if isinstance(item, JaxprEqn))  # Its place varies.
            if not any(used):
                return [False] * len(eqn.invars), None
            eqn = prune(eqn, used)
            self._expect([x.aval for x in eqn.invars], **eqn.params)
            return [True] * len(eqn.invars), eqn

        partial_eval.dce_rules[self.primitive] = rule

    def def_value_and_jvp(self, rule: Rule) -> Rule:
        """`rule(operands, tangents, **params)` gives the result and its tangent. Zeros are None."""

        def jvp(leaves: Any, tangents: Any, *, trees: Trees, **params: Any) -> Any:
            params["context"] = params["context"].given(Need.GRADIENT)
            nonzero = [None if isinstance(t, ad.Zero) else jnp.asarray(t) for t in tangents]
            given = map(trees.operands.unflatten, (map(jnp.asarray, leaves), nonzero))
            results, tangents = map(trees.results.flatten_up_to, rule(*given, **params))
            return results, [
                ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t
                for y, t in zip(results, tangents, strict=True)
            ]

        ad.primitive_jvps[self.primitive] = jvp
        return rule

    def def_jvp(self, rule: Rule) -> Rule:
        """`rule(result, operands, tangents, **params)` gives the tangent alone."""

        @self.def_value_and_jvp
        def _(operands: Any, tangents: Any, **params: Any) -> Any:
            result = saveable(self(*operands, **params), params["context"])
            return result, rule(result, operands, tangents, **params)

        return rule

    def _reference_tangent(
        self, result: Any, operands: Any, tangents: Any, *, context: Context, **params: Any
    ) -> Any:
        return jvp_of(functools.partial(self.reference, **params), operands, tangents)[1]

    def def_transpose(self, rule: Rule, *, has_zeros: bool = False) -> Rule:
        """`rule(cotangent, operands, **params)` gives the cotangents of the linear operands.

        Those come as their types, for which `is_linear` holds. If the rule `has_zeros`, it gets
        and gives None for a cotangent that is zero.
        """

        def transpose(cotangents: Any, *leaves: Any, trees: Trees, **params: Any) -> list[Any]:
            if all(isinstance(y, ad.Zero) for y in cotangents):
                return [None] * len(leaves)
            dense = [
                None
                if has_zeros and isinstance(y, ad.Zero)
                else jnp.asarray(ad.instantiate_zeros(y))
                for y in cotangents
            ]
            known = [x.aval if ad.is_undefined_primal(x) else jnp.asarray(x) for x in leaves]
            given = trees.results.unflatten(dense), trees.operands.unflatten(known)
            found = iter(jax.tree.leaves(rule(*given, **params), lambda y: has_zeros and y is None))
            pairs = ((x, next(found) if is_linear(x) else None) for x in known)
            return [None if y is None else sharding.reshard_as(y, x) for x, y in pairs]

        ad.primitive_transposes[self.primitive] = transpose
        return rule

    def def_linear(self, transpose: Rule) -> Rule:
        """For a linear op of one operand. `transpose(cotangent, operand_type, **params)`."""
        self.def_jvp(lambda result, operands, tangents, **params: self(*tangents, **params))
        self.def_transpose(lambda y, operands, **params: transpose(y, *operands, **params))
        return transpose

    def def_transpose_through(self, expansion: Rule) -> None:
        """For a fusion of other ops, which `expansion(context, *operands, **params)` calls."""

        @self.def_transpose
        def _(cotangent: Any, operands: Any, *, context: Context, **params: Any) -> Any:
            moving = list(map(is_linear, jax.tree.leaves(operands)))
            f, types = restricted(functools.partial(expansion, context, **params), operands, moving)
            return jax.linear_transpose(f, *types)(cotangent)

    def def_batch(self, rule: Rule, *, broadcasts: bool = False) -> Rule:
        """`rule(*operands, **params)` is the op on operands with one more leading axis.

        If the op `broadcasts`, that axis has size 1 in unmapped operands.
        """

        def batch(axis_data: Any, leaves: Any, axes: Any, /, *, trees: Trees, **params: Any) -> Any:
            if all(axis is None for axis in axes):
                results = self.primitive.bind(*leaves, trees=trees, **params)
                return results, [None] * len(results)

            def lead(x: Array, axis: int | None) -> Array:
                if axis is None and broadcasts:
                    return x[None]
                return batching.bdim_at_front(x, axis, axis_data.size, axis_data.explicit_mesh_axis)

            operands = trees.operands.unflatten(map(lead, leaves, axes))
            results = jax.tree.leaves(rule(*operands, **params))
            return results, [0] * len(results)

        batching.fancy_primitive_batchers[self.primitive] = batch
        return rule

    def def_batch_by_folding(self) -> None:
        """For an op on each item of a batch, which all its operands and results have first."""

        @self.def_batch
        def _(*operands: Array, **params: Any) -> Any:
            results = self(*(jax.lax.collapse(x, 0, 2) for x in operands), **params)
            return jax.tree.map(lambda y: y.reshape(*operands[0].shape[:2], *y.shape[1:]), results)

    def def_batch_by_groups(self) -> None:
        """For an op that is mapped over as many leading axes as its parameter `groups` says."""
        self.def_batch(lambda *args, groups, **params: self(*args, groups=groups + 1, **params))


class AnyDtypeOp(Op):
    """An op whose own rules say which dtypes its backends take."""

    def _needs_a_kernel(self, arrays: Sequence[Any]) -> bool:
        require_static([size for x in arrays for size in x.shape])
        return all(x.size for x in arrays)


def linear_op(name: str, reference: Rule, backends: Sequence[Backend]) -> Rule:
    """A linear map `A` of each item of a batch, whose gradient is `A.T` on the same backends.

    They get one more parameter, `transposed_to`: None for `A`, and for `A.T` an item's shape.
    """

    def either(x: Array, *, transposed_to: Any, **params: Any) -> Array:
        f = functools.partial(reference, **params)
        if transposed_to is None:
            return f(x)
        return jax.linear_transpose(f, jnp.zeros_like(x, shape=(x.shape[0], *transposed_to)))(x)[0]

    op = Op(name, either, backends, witness=lambda x: x)
    op.def_batch_by_folding()

    @op.def_linear
    def _(cotangent: Array, x: Any, *, transposed_to: Any, **params: Any) -> Array:
        return op(cotangent, transposed_to=x.shape[1:] if transposed_to is None else None, **params)

    return functools.partial(op, transposed_to=None)


def saveable(results: Any, context: Context) -> Any:
    """In a JVP rule, names a kernel's results for the policies of `jax.checkpoint`."""
    return jax.tree.map(lambda y: checkpoint_name(y, f"jax_cudnn_ops.{context.op}"), results)


# A linear op's result is still linear once it is named, but JAX gives a name no transpose.
ad.primitive_transposes.setdefault(name_p, lambda cotangent, x, **_: [cotangent])


def needs_a_kernel(arrays: Sequence[Any]) -> bool:
    """Not if one is empty. For types that no kernel takes, it raises `UnsupportedError`."""
    require_static([size for x in arrays for size in x.shape])
    for i, x in enumerate(arrays):
        if x.dtype not in FLOATS and not (i and x.dtype in _INDICES):
            raise UnsupportedError(f"a kernel takes {', '.join(map(str, FLOATS))}, not {x.dtype}")
    return all(x.size for x in arrays)


def _types(eqn: Any) -> list[jax.ShapeDtypeStruct]:
    return [type_of(x.aval) for x in eqn.invars]


def spread(x: Array, size: int) -> Array:
    """In a batching rule that `broadcasts`, gives an unmapped operand the mapped axis."""
    return jnp.broadcast_to(x, (size, *x.shape[1:]))


def is_linear(operand: Any) -> bool:
    return isinstance(operand, jax.core.ShapedArray)
