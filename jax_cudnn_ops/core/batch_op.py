"""`BatchOp`: the primitive of an op whose backends bring their own backward passes.

Backends save different residuals, whose shapes are fixed while tracing. So differentiating the op
chooses one backend for both passes, and puts that backend's primitives in its place.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import functions, planning, primitive, settings, sharding
from jax_cudnn_ops.core.backend import Backend, Context, Need, walk
from jax_cudnn_ops.core.batch_axes import BatchAxes, join, map_axes, split
from jax_cudnn_ops.core.functions import Rule
from jax_cudnn_ops.core.primitive import Op
from jax_cudnn_ops.core.vjp import of_groups, over_groups


class BatchOp(Op):
    """Each backend's `run` is differentiable, most often as a `CustomVjp`.

    It gets the call's `BatchAxes` as `axes`.
    """

    def __init__(
        self, name: str, reference: Rule, backends: Sequence[Backend], like: Rule | None = None
    ) -> None:
        super().__init__(
            name,
            of_groups(reference),
            [replace(b, run=functools.partial(_over_groups, b.run)) for b in backends if b.run],
            like=like and of_groups(like),
        )
        self.def_value_and_jvp(self._jvp)
        self.def_batch(self._batch, broadcasts=True)

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return super().__call__(*operands, **{"axes": BatchAxes(), "groups": 0, **params})

    def _jvp(self, operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        devices = sharding.devices_in_sight(list(map(jax.typeof, leaves)))
        context = replace(context, devices=devices)
        types = tuple(map(functions.type_of, leaves))
        moving = functions.moving_leaves(operands, tangents)
        run = self._choose(context, tree, types, moving, **params)
        return functions.jvp_of(functools.partial(run, context, **params), operands, tangents)

    @functions.cached
    def _choose(self, context: Context, tree: Any, types: Any, moving: Any, **params: Any) -> Rule:
        if any(x.size == 0 for x in types):
            return self.fallback.run
        backends = [b for b in (*self.backends, self.fallback) if b.name in context.backends]
        if context.needs == Need.STORED_OPERAND:
            return backends[0].run  # Lowering will choose between it and the reference.

        def attempt(backend: Backend) -> Rule:
            # The last has no successor, and forward mode may never need its backward pass.
            if backend is not backends[-1] and primitive.needs_a_kernel(types):
                static = backend.run, context, moving
                program, _ = functions.trace(_both_passes, tree, types, *static, **params)
                planning.build(planning.jobs_for(program.jaxpr))
                planning.require_plans(program.jaxpr)
            return backend.run

        with settings.ambient(context.options):
            return next(walk(context, backends, attempt))

    def _batch(self, *operands: Any, axes: BatchAxes, groups: int, **params: Any) -> Any:
        """With shared weights, a mapped axis is just more batch."""
        (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in jax.tree.leaves(operands)))
        call = functools.partial(self, axes=axes, **params)

        def fold(x: Array, axis: int | None) -> Array:
            return x[0] if axis is None else join(primitive.spread(x, size), axis, groups)

        unshared = map_axes(lambda x, a: a is None and x.shape[0] != 1, axes.operands, operands)
        if size == 0 or any(jax.tree.leaves(unshared)):
            mapped = jax.tree.map(lambda x: primitive.spread(x, size), operands)
            return call(*mapped, groups=groups + 1)
        results = call(*map_axes(fold, axes.operands, operands), groups=groups)
        return map_axes(lambda y, axis: split(y, axis, groups, size), axes.results, results)


def _both_passes(run: Rule, context: Context, moving: Any, *operands: Any, **params: Any) -> Any:
    f, point = functions.restricted(functools.partial(run, context, **params), operands, moving)
    results, pullback = jax.vjp(f, *point)
    return results, pullback(results)


def _over_groups(
    run: Rule, context: Context, *operands: Any, axes: BatchAxes, groups: int, **params: Any
) -> Any:
    axes = axes._replace(depth=groups)
    return over_groups(run, static=1)(context, *operands, axes=axes, groups=groups, **params)
