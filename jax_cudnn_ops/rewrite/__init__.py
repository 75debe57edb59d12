"""`accelerate`: traces a function, and gives the work that XLA does slowly to our ops."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_cudnn_ops.rewrite.jaxprs import rewrite

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def accelerate(f: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Returns `f` with its pools, and transposed, depthwise and dilated convolutions, on our ops.

    Each call traces `f`, so put `jax.jit` around the result. What is not recognised, or is faster
    on XLA, stays as it was. `explain` lists what is replaced.

    Args:
        f: any function that JAX can trace, such as a model or a whole training step. It gets its
            arguments as they were passed, so they need not be arrays.

    Examples:
        >>> def pool(x):
        ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2,), (2,), "VALID")
        >>> x = jnp.arange(4.0)
        >>> print(jax.jit(jco.accelerate(pool))(x))
        [1. 3.]
        >>> [entry.op for entry in jco.explain(jco.accelerate(pool), x)]
        ['max_pool']
    """
    if not callable(f):
        raise TypeError(
            f"accelerate: f must be callable, got {type(f).__name__}. "
            "Pass the function, and call what comes back."
        )

    @functools.wraps(f, updated=())
    def accelerated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if isinstance(f, types.MethodType):  # Its object may be one that NNX changes.
            return _run_with_nnx_state((f.__func__, (f.__self__, *args), kwargs))
        return _run_with_nnx_state((f, args, kwargs))

    return accelerated


def _run_with_nnx_state(call: Any) -> Any:
    """Flax NNX refuses changes to an object from inside a trace, so copies take them."""
    nnx: Any = sys.modules.get("flax.nnx")

    def is_mutable(x: Any) -> bool:
        return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(call, is_mutable)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_mutable(leaf)}
    if not objects:
        return _run(functools.partial(call[0], *call[1], **call[2]))
    graph, state = nnx.split(objects)

    def on_copies() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        f, args, kwargs = jax.tree.unflatten(
            structure, [copies.get(i, x) for i, x in enumerate(leaves)]
        )
        return f(*args, **kwargs), nnx.state(copies)

    result, changed = _run(on_copies)
    nnx.update(objects, changed)
    return result


def _run(f: Callable[[], Any]) -> Any:
    """`f()`, rewritten. Of the result, only the leaves that were computed go through the trace."""
    leaves: list[Any] = []
    structures = []

    def computed() -> dict[int, Any]:
        found, structure = jax.tree.flatten(f())
        structures.append(structure)
        leaves.extend(None if isinstance(x, jax.core.Tracer) else x for x in found)
        return {i: x for i, x in enumerate(found) if isinstance(x, jax.core.Tracer)}

    traced, places = jax.make_jaxpr(computed, return_shape=True)()
    values = jax.core.eval_jaxpr(rewrite(traced.jaxpr), traced.consts)
    for i, value in zip(sorted(places), values, strict=True):
        leaves[i] = value
    return jax.tree.unflatten(structures[0], leaves)
