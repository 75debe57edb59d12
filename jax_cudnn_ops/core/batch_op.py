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

from jax_cudnn_ops.core import primitive, sharding
from jax_cudnn_ops.core.backend import Backend, Context, walk
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Op, Rule
from jax_cudnn_ops.core.vjp import over_groups


class BatchOp(Op):
    """Each backend's `run` is differentiable, most often as a `CustomVjp`.

    A call's `axes` are the batch axes of its operands and of its results, as in `vmap`, with None
    for a weight. If the first operand has none, the op mixes its rows, which then stay together.
    """

    def __init__(self, name: str, reference: Rule, backends: Sequence[Backend]) -> None:
        super().__init__(
            name,
            lambda *operands, axes, **params: over_groups(reference)(*operands, **params),
            [replace(b, run=functools.partial(_by_shards, b.run)) for b in backends if b.run],
        )
        self.def_value_and_jvp(self._jvp)
        self.def_batch(self._batch, broadcasts=True)

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return super().__call__(*operands, **{"axes": (0, 0), "groups": 0, **params})

    def _jvp(self, operands: Any, tangents: Any, *, context: Context, **params: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        devices = sharding.devices_in_sight(list(map(jax.typeof, leaves)))
        context = replace(context, devices=devices)
        types = tuple(map(primitive.type_of, leaves))
        moving = primitive.moving_leaves(operands, tangents)
        run = self._choose(context, tree, types, moving, **params)
        return primitive.jvp_of(functools.partial(run, context, **params), operands, tangents)

    @primitive.cached
    def _choose(self, context: Context, tree: Any, types: Any, moving: Any, **params: Any) -> Rule:
        if any(x.size == 0 for x in types):
            return self.fallback.run
        backends = [b for b in (*self.backends, self.fallback) if b.name in context.backends]

        def attempt(backend: Backend) -> Rule:
            # The last has no successor, and forward mode may never need its backward pass.
            if backend is not backends[-1] and primitive.needs_a_kernel(types):
                static = backend.run, context, moving
                program, _ = primitive.trace(_both_passes, tree, types, *static, **params)
                try:
                    primitive.require_plans(program)
                except (ImportError, RuntimeError) as error:
                    # A missing library is for a GPU's lowering to report. This may be for a CPU.
                    if isinstance(error, UnsupportedError):
                        raise
            return backend.run

        return next(walk(context, backends, attempt))

    def _batch(self, *operands: Any, axes: Any, groups: int, **params: Any) -> Any:
        """With shared weights, a mapped axis is just more batch."""
        (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in jax.tree.leaves(operands)))
        call = functools.partial(self, axes=axes, **params)

        def fold(x: Array, axis: int | None) -> Array:
            return _join(x if axis is None else primitive.spread(x, size), axis, groups)

        unshared = _map_axes(lambda x, axis: axis is None and x.shape[0] != 1, axes[0], operands)
        if size == 0 or any(jax.tree.leaves(unshared)):
            mapped = jax.tree.map(lambda x: primitive.spread(x, size), operands)
            return call(*mapped, groups=groups + 1)
        results = call(*_map_axes(fold, axes[0], operands), groups=groups)
        return _map_axes(lambda y, axis: _split(y, axis, groups, size), axes[1], results)


def _both_passes(run: Rule, context: Context, moving: Any, *operands: Any, **params: Any) -> Any:
    f, point = primitive.restricted(functools.partial(run, context, **params), operands, moving)
    results, pullback = jax.vjp(f, *point)
    return results, pullback(results)


def _by_shards(
    run: Rule, context: Context, *operands: Any, axes: Any, groups: int, **params: Any
) -> Any:
    """Calls `run` with one group for each shard that the batch may have."""
    f = functools.partial(over_groups(run, static=1), context, **params)
    axis, first = jax.tree.leaves(axes, lambda a: a is None)[0], jax.tree.leaves(operands)[0]
    shards = 1 if axis is None else context.shards(first.shape[groups + axis])
    if shards == 1:
        return f(*operands, groups=groups)
    split = _map_axes(lambda x, axis: _split(x, axis, groups, shards), axes[0], operands)
    return _map_axes(lambda y, axis: _join(y, axis, groups), axes[1], f(*split, groups=groups + 1))


def _map_axes(f: Rule, axes: Any, arrays: Any) -> Any:
    def on_subtree(axis: int | None, subtree: Any) -> Any:
        return jax.tree.map(lambda x: f(x, axis), subtree)

    return jax.tree.map(on_subtree, axes, arrays, is_leaf=lambda axis: axis is None)


def _split(x: Array, axis: int | None, groups: int, shards: int) -> Array:
    """Makes the shards of a batch axis the first group axis. A weight goes to every shard."""
    if axis is None:
        return jnp.broadcast_to(x, (shards, *x.shape))
    at = groups + axis
    parts = x.reshape(*x.shape[:at], shards, x.shape[at] // shards, *x.shape[at + 1 :])
    return jnp.moveaxis(parts, at, 0)


def _join(x: Array, axis: int | None, groups: int) -> Array:
    """The inverse of `_split`."""
    if axis is None:
        return x[0]
    at = groups + axis
    return jax.lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2)
