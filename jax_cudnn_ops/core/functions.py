"""Functions of pytrees: their cached traces, and their derivatives in some leaves alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.backend import register_backend_cache
from jax.extend.core import ClosedJaxpr

Rule = Callable[..., Any]


def cached(f: Rule) -> Rule:
    """Keeps the latest results until `jax.clear_caches()`. Some hold a kernel's source."""
    wrapper = functools.lru_cache(maxsize=2048)(f)
    register_backend_cache(wrapper, f.__qualname__)
    return wrapper


def trace(f: Rule, tree: Any, leaves: Any, *static: Any, **params: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr of `f(*static, *operands, **params)`, and its results' types."""
    return _tracer(f, tree, *static, **params)(*leaves)


@cached  # JAX keeps a function's traces while it lives.
def _tracer(f: Rule, tree: Any, /, *static: Any, **params: Any) -> Rule:
    return jax.make_jaxpr(lambda *xs: f(*static, *tree.unflatten(xs), **params), return_shape=True)


def type_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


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
