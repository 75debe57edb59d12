"""`Op`: a JAX primitive over pytrees, made from a reference, backends and derivative rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.backend import register_backend_cache
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jax_cudnn_ops.core import explanation, settings, sharding
from jax_cudnn_ops.core.backend import Backend, Context, require_static, walk
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError

Rule = Callable[..., Any]

_INDICES = (jnp.bool_, jnp.uint8, jnp.int32)  # Masks, lengths, labels and opaque residuals.

OPS: list["Op"] = []
planners: dict[Primitive, Callable[[JaxprEqn], Any]] = {}
"""Each raises `UnsupportedError` unless the attached GPU, if any, can run such an equation."""


def cached(f: Rule) -> Rule:
    """Keeps the latest results until `jax.clear_caches()`. Some hold a kernel's source."""
    wrapper = functools.lru_cache(maxsize=2048)(f)
    register_backend_cache(wrapper, f.__qualname__)
    return wrapper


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
        lowering: a rule for all platforms, in place of the usual two. JAX calls it for each
            equation anew, so it sees where the operands come from.
    """

    def __init__(
        self, name: str, reference: Rule, backends: Sequence[Backend] = (), lowering: Any = None
    ) -> None:
        self.name, self.reference, self.backends = name, reference, backends
        self.fallback = Backend("xla", lambda _, *operands, **rest: reference(*operands, **rest))
        self.primitive = primitive = Primitive(f"jax_cudnn_ops_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(primitive, lowering or self.lower_reference, cacheable=not lowering)
        self.def_jvp(self._reference_tangent)
        if backends:
            planners[primitive] = lambda eqn: self._select(_types(eqn), backends, **eqn.params)
            explanation.reporters[primitive] = self._report
        if backends and not lowering:
            mlir.register_lowering(primitive, self.lower, "cuda")
            OPS.append(self)

    def __call__(self, *operands: Any, context: Context, **params: Any) -> Any:
        if context.backend == "xla":
            return self.reference(*operands, **params)
        leaves, tree = jax.tree.flatten(sharding.vary_together(operands))
        trees = self._prepare(tuple(map(jax.typeof, leaves)), tree, context, **params)
        results = self.primitive.bind(*leaves, context=context, trees=trees, **params)
        return trees.results.unflatten(results)

    @cached
    def _prepare(self, avals: Any, tree: Any, context: Context, **params: Any) -> Trees:
        """A required backend's limits are errors, so they come at trace time."""
        trees = Trees(tree, jax.tree.structure(trace(self.reference, tree, avals, **params)[1]))
        if context.is_required and self.backends:
            types = list(map(type_of, avals))
            self._select(types, self.backends, context, trees, asks_gpu=False, **params)
        return trees

    def _abstract_eval(self, *avals: Any, context: Context, trees: Trees, **params: Any) -> Any:
        return trace(self.reference, trees.operands, avals, **params)[0].out_avals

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
        reference, _ = trace(self.reference, trees.operands, leaves, **params)
        arrays = [*leaves, *reference.out_avals]

        def attempt(backend: Backend) -> tuple[str, ClosedJaxpr] | None:
            if backend is self.fallback or not needs_a_kernel(arrays):
                return "xla", reference
            program, results = trace(backend.run, trees.operands, leaves, context, **params)
            if asks_gpu:
                require_plans(program)
            return None if results is None else (backend.name, program)

        with settings.ambient(context.options):  # They say which GPU the program is for.
            return next(walk(context, backends, attempt))

    def _report(self, eqn: JaxprEqn, devices: int) -> None:
        if record := eqn.params["context"].record:
            devices = sharding.devices_in_sight([x.aval for x in eqn.invars], devices)
            context = dataclasses.replace(eqn.params["context"], devices=devices)
            backends, params = [*self.backends, self.fallback], {**eqn.params, "context": context}
            record.taken.add(self._select(_types(eqn), backends, **params)[0])

    def lower(self, ctx: Any, *operands: Any, context: Context, **params: Any) -> Any:
        devices = sharding.partitions(ctx.module_context.axis_context)
        context = dataclasses.replace(context, devices=devices)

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

    def def_value_and_jvp(self, rule: Rule) -> Rule:
        """`rule(operands, tangents, **params)` gives the result and its tangent. Zeros are None."""

        def jvp(leaves: Any, tangents: Any, *, trees: Trees, **params: Any) -> Any:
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
            result = self(*operands, **params)
            return result, rule(result, operands, tangents, **params)

        return rule

    def _reference_tangent(
        self, result: Any, operands: Any, tangents: Any, *, context: Context, **params: Any
    ) -> Any:
        return jvp_of(functools.partial(self.reference, **params), operands, tangents)[1]

    def def_transpose(self, rule: Rule) -> Rule:
        """`rule(cotangent, operands, **params)` gives the cotangents of the linear operands.

        Those come as their types, for which `is_linear` holds.
        """

        def transpose(cotangents: Any, *leaves: Any, trees: Trees, **params: Any) -> list[Any]:
            if all(isinstance(y, ad.Zero) for y in cotangents):
                return [None] * len(leaves)
            dense = [jnp.asarray(ad.instantiate_zeros(y)) for y in cotangents]
            known = [x.aval if ad.is_undefined_primal(x) else jnp.asarray(x) for x in leaves]
            given = trees.results.unflatten(dense), trees.operands.unflatten(known)
            found = iter(jax.tree.leaves(rule(*given, **params)))
            return [sharding.reshard_as(next(found), x) if is_linear(x) else None for x in known]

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


def linear_op(name: str, reference: Rule, backends: Sequence[Backend]) -> Rule:
    """A linear map `A` of each item of a batch, whose gradient is `A.T` on the same backends.

    They get one more parameter, `transposed_to`: None for `A`, and for `A.T` an item's shape.
    """

    def either(x: Array, *, transposed_to: Any, **params: Any) -> Array:
        f = functools.partial(reference, **params)
        if transposed_to is None:
            return f(x)
        return jax.linear_transpose(f, jnp.zeros_like(x, shape=(x.shape[0], *transposed_to)))(x)[0]

    op = Op(name, either, backends)
    op.def_batch_by_folding()

    @op.def_linear
    def _(cotangent: Array, x: Any, *, transposed_to: Any, **params: Any) -> Array:
        return op(cotangent, transposed_to=x.shape[1:] if transposed_to is None else None, **params)

    return functools.partial(op, transposed_to=None)


def trace(f: Rule, tree: Any, leaves: Any, *static: Any, **params: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr of `f(*static, *operands, **params)`, and its results' types."""
    return _tracer(f, tree, *static, **params)(*leaves)


@cached  # JAX keeps a function's traces while it lives.
def _tracer(f: Rule, tree: Any, /, *static: Any, **params: Any) -> Rule:
    return jax.make_jaxpr(lambda *xs: f(*static, *tree.unflatten(xs), **params), return_shape=True)


def require_plans(program: ClosedJaxpr) -> None:
    for eqn in explanation.equations(program.jaxpr):
        if eqn.primitive in planners:
            planners[eqn.primitive](eqn)


def needs_a_kernel(arrays: Sequence[Any]) -> bool:
    """Not if one is empty. For types that no kernel takes, it raises `UnsupportedError`."""
    require_static([size for x in arrays for size in x.shape])
    for i, x in enumerate(arrays):
        if x.dtype not in FLOATS and not (i and x.dtype in _INDICES):
            raise UnsupportedError(f"a kernel takes {', '.join(map(str, FLOATS))}, not {x.dtype}")
    return all(x.size for x in arrays)


def type_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _types(eqn: Any) -> list[jax.ShapeDtypeStruct]:
    return [type_of(x.aval) for x in eqn.invars]


def moving_leaves(operands: Any, tangents: Any) -> tuple[bool, ...]:
    return tuple(jax.tree.leaves(jax.tree.map(lambda _, t: t is not None, operands, tangents)))


def restricted(f: Rule, operands: Any, moving: Sequence[bool]) -> tuple[Rule, tuple[Any, ...]]:
    """`f` as a function of the leaves of `operands` that are `moving`, and those leaves."""
    leaves, tree = jax.tree.flatten(operands)
    pairs = list(zip(leaves, moving, strict=True))

    def of_moving(*values: Array) -> Any:
        new = iter(values)
        return f(*jax.tree.unflatten(tree, [next(new) if moves else x for x, moves in pairs]))

    return of_moving, tuple(x for x, moves in pairs if moves)


def jvp_of(f: Rule, operands: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, in only the operands that have a tangent."""
    g, point = restricted(f, operands, moving_leaves(operands, tangents))
    return jax.jvp(g, point, tuple(jax.tree.leaves(tangents)))


def spread(x: Array, size: int) -> Array:
    """In a batching rule that `broadcasts`, gives an unmapped operand the mapped axis."""
    return jnp.broadcast_to(x, (size, *x.shape[1:]))


def is_linear(operand: Any) -> bool:
    return isinstance(operand, jax.core.ShapedArray)
