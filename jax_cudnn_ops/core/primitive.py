"""`Op`: a JAX primitive made from a reference, a GPU route and the rules that relate ops."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.backend import unsupported
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import active_log
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.runtime import custom_call

Rule = Callable[..., Any]
Params = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Context:
    """What a route knows beside its operands."""

    options: Options
    devices: int = 1

    def shards(self, batch: int) -> int:
        """A multiple of the number of equal shards that an axis of this size can have."""
        return math.gcd(batch, self.devices)


class Op:
    """A primitive. Call it as `op(*operands, options=options, **params)`.

    Args:
        name: as printed in jaxprs.
        reference: `(*operands, **params)` in `jax.numpy`. It gives the result's type, the
            lowering for other platforms, and the JVP unless `def_jvp` replaces that.
        route: `(context, *operands, **params)` on cuDNN or our own kernels, for floats and
            non-empty arrays. It raises `UnsupportedError` past a limit. None leaves the op to XLA.
        multiple_results: whether these and the rules return lists of arrays.
        other_dtypes: what the route takes beside floats, after the first operand.
    """

    is_cacheable = True
    """Whether JAX may lower the route once for all calls of the same types."""

    def __init__(
        self,
        name: str,
        reference: Rule,
        route: Rule | None,
        *,
        multiple_results: bool = False,
        other_dtypes: Sequence[DTypeLike] = (),
    ) -> None:
        self.name, self.reference, self.route = name, reference, route
        self.dtypes = (*FLOATS, *other_dtypes)
        self.primitive = Primitive(f"jax_cudnn_ops_{name}")
        self.primitive.multiple_results = multiple_results
        self.primitive.def_impl(self._run_eagerly)
        self.primitive.def_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self.primitive, self.lower_reference)
        if route is not None:
            mlir.register_lowering(
                self.primitive, self.lower_route, "cuda", cacheable=self.is_cacheable
            )
        self.def_jvp(self._reference_tangent)
        OPS.append(self)

    def __call__(self, *operands: Array, options: Options, **params: Any) -> Any:
        if options.implementation == "xla":
            return self.reference(*operands, **params)
        if options.provider and self.route is not None:
            types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
            route = _trace_route(self, types, options, tuple(params.items()))
            if active_log.value is not None:
                custom_call.ask_gpu(route)
        return self.primitive.bind(*sharding.vary_together(operands), options=options, **params)

    def def_jvp(self, rule: Rule) -> Rule:
        """`rule(result, operands, tangents, **params)` gives the tangent. Zeros come as None."""

        def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
            result = self.primitive.bind(*operands, **params)
            return result, rule(result, operands, tangents, **params)

        self.def_value_and_jvp(jvp)
        return rule

    def def_linear(self, transpose: Rule) -> Rule:
        """For a linear op of one operand. `transpose(cotangent, operand_type, **params)`."""
        self.def_jvp(lambda result, operands, tangents, **params: self(*tangents, **params))
        self.def_transpose(lambda y, operands, index, **params: transpose(y, *operands, **params))
        return transpose

    def def_value_and_jvp(self, rule: Rule) -> Rule:
        """As `def_jvp`, but `rule(operands, tangents, **params)` gives the result too."""

        def jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
            nonzero = [None if isinstance(t, ad.Zero) else jnp.asarray(t) for t in tangents]
            return rule(list(map(jnp.asarray, operands)), nonzero, **params)

        ad.primitive_jvps[self.primitive] = jvp
        return rule

    def def_transpose(self, rule: Rule) -> Rule:
        """`rule(cotangent, operands, index, **params)` gives the cotangent of `operands[index]`.

        Linear operands come as their types, for which `is_linear` holds.
        """

        def transpose(cotangent: Any, *operands: Any, **params: Any) -> list[Array | None]:
            if isinstance(cotangent, ad.Zero):
                return [None] * len(operands)
            cotangent = jnp.asarray(cotangent)
            known = [x.aval if ad.is_undefined_primal(x) else jnp.asarray(x) for x in operands]
            return [
                sharding.reshard_as(rule(cotangent, known, i, **params), x)
                if is_linear(x)
                else None
                for i, x in enumerate(known)
            ]

        ad.primitive_transposes[self.primitive] = transpose
        return rule

    def def_transpose_through(self, expansion: Rule) -> None:
        """For a fusion of other ops, which `expansion(*operands, **params)` calls in turn."""

        def transpose(cotangent: Any, *operands: Any, **params: Any) -> list[Array | None]:
            def of_linear(linear: dict[int, Array]) -> Array:
                return expansion(*(linear.get(i, x) for i, x in enumerate(operands)), **params)

            types = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
            (found,) = jax.linear_transpose(of_linear, types)(ad.instantiate_zeros(cotangent))
            return [found.get(i) for i in range(len(operands))]

        ad.primitive_transposes[self.primitive] = transpose

    def def_batch(self, rule: Rule, *, broadcasts: bool = False) -> Rule:
        """`rule(*operands, **params)` is the op on operands with one more leading axis.

        If the op `broadcasts`, that axis has size 1 in unmapped operands.
        """

        def batch(axis_data: Any, operands: Sequence[Array], axes: Any, /, **params: Any) -> Any:
            if all(axis is None for axis in axes):
                result = self.primitive.bind(*operands, **params)
                return result, jax.tree.map(lambda _: None, result)

            def lead(x: Array, axis: int | None) -> Array:
                if axis is None and broadcasts:
                    return x[None]
                return batching.bdim_at_front(x, axis, axis_data.size, axis_data.explicit_mesh_axis)

            result = rule(*map(lead, operands, axes), **params)
            return result, jax.tree.map(lambda _: 0, result)

        batching.fancy_primitive_batchers[self.primitive] = batch
        return rule

    def def_batch_by_folding(self) -> None:
        """For an op on each item of a batch, which all its operands and results have first."""

        def fold(*operands: Array, **params: Any) -> Any:
            results = self(*(jax.lax.collapse(x, 0, 2) for x in operands), **params)
            return jax.tree.map(lambda y: y.reshape(*operands[0].shape[:2], *y.shape[1:]), results)

        self.def_batch(fold)

    def lower_reference(self, ctx: Any, *operands: Any, options: Options, **params: Any) -> Any:
        if options.provider and self.route is not None:
            platforms = " or ".join(p for p in ctx.module_context.platforms if p != "cuda")
            limit = f"{options.provider} needs an NVIDIA GPU, not {platforms}"
            raise unsupported("jax_cudnn_ops", limit)
        return mlir.lower_fun(self.reference, self.primitive.multiple_results)(
            ctx, *operands, **params
        )

    def lower_route(self, ctx: Any, *operands: Any, options: Options, **params: Any) -> Any:
        context = Context(options, sharding.partitions(ctx.module_context.axis_context))

        def route_or_reference(*operands: Array) -> Any:
            try:
                route = functools.partial(self.follow_route, context, **params)
                return custom_call.follow(route, *operands)
            except UnsupportedError as limit:
                if options.provider:
                    raise unsupported(self.name, str(limit)) from None
                return self.reference(*operands, **params)

        compute: Rule = route_or_reference
        # Routes reshape freely, which types on an Explicit mesh do not allow.
        if explicit := sharding.explicit_sharding(ctx.avals_out[0]):
            shardings = self._as_returned([aval.sharding for aval in ctx.avals_out])
            compute = jax.sharding.auto_axes(
                compute, axes=explicit.mesh.explicit_axes, out_sharding=shardings
            )
        return mlir.lower_fun(compute, self.primitive.multiple_results)(ctx, *operands)

    def follow_route(self, context: Context, *operands: Array, **params: Any) -> Any:
        results = jax.eval_shape(functools.partial(self.reference, **params), *operands)
        arrays = [*operands, *jax.tree.leaves(results)]
        for i, x in enumerate(arrays):
            if x.dtype not in (self.dtypes if i else FLOATS):
                provider, floats = context.options.provider or "cuDNN", ", ".join(map(str, FLOATS))
                raise UnsupportedError(f"{provider} takes {floats}, not {x.dtype}")
        # Bytes are a reserve, which may be empty when nothing else is.
        if self.route is None or any(x.size == 0 and x.dtype != jnp.uint8 for x in arrays):
            return self.reference(*operands, **params)
        return self.route(context, *operands, **params)

    def _as_returned(self, results: Sequence[Any]) -> Any:
        return list(results) if self.primitive.multiple_results else results[0]

    def _abstract_eval(self, *avals: Any, options: Options, **params: Any) -> Any:
        traced = jax.make_jaxpr(functools.partial(self.reference, **params))(*avals)
        return self._as_returned(traced.out_avals)

    def _run_eagerly(self, *operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _jitted(self.primitive, tuple(params.items()))(*operands)

    def _reference_tangent(
        self,
        result: Array,
        operands: Sequence[Array],
        tangents: Sequence[Array | None],
        *,
        options: Options,
        **params: Any,
    ) -> Any:
        return jvp_of(functools.partial(self.reference, **params), operands, tangents)[1]


OPS: list[Op] = []


def jvp_of(f: Rule, operands: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Any, Any]:
    """`jax.jvp`, in only the operands that have a tangent."""
    moving = {i: t for i, t in enumerate(tangents) if t is not None}
    return jax.jvp(*restricted(f, operands, list(moving)), tuple(moving.values()))


def restricted(f: Rule, operands: Sequence[Any], moving: Sequence[int]) -> tuple[Rule, Any]:
    """`f` as a function of the operands at the `moving` places, and those."""

    def of_moving(*values: Array) -> Any:
        changed = dict(zip(moving, values, strict=True))
        return f(*(changed.get(i, x) for i, x in enumerate(operands)))

    return of_moving, tuple(operands[i] for i in moving)


def spread(x: Array, size: int) -> Array:
    """In a batching rule that `broadcasts`, gives an unmapped operand the mapped axis."""
    return jnp.broadcast_to(x, (size, *x.shape[1:]))


def is_linear(operand: Any) -> bool:
    return isinstance(operand, jax.core.ShapedArray)


@functools.lru_cache(maxsize=2048)
def _jitted(primitive: Primitive, params: Params) -> Rule:
    return jax.jit(functools.partial(primitive.bind, **dict(params)))


@functools.lru_cache(maxsize=256)  # An entry may hold a kernel's source.
def _trace_route(op: Op, types: Any, options: Options, params: Params) -> Any:
    route = functools.partial(op.follow_route, Context(options), **dict(params))
    return jax.make_jaxpr(route)(*types)
