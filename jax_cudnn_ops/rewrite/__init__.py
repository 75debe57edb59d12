"""`accelerate`: traces a function, and gives the work that XLA does slowly to our ops."""

import inspect
from typing import Any, TypeVar, cast

import jax

from jax_cudnn_ops.rewrite import frameworks, jitted, models, tracing

F = TypeVar("F")


def accelerate(f: F) -> F:
    """Returns `f` with its scans, convolutions, norms, attention and more on our ops.

    Nothing else changes: the result has the interface, the variables and the effects of `f`. Each
    call traces `f`, so put `jax.jit` around it. What is not recognised, or is faster on XLA, stays
    as it was. `explain` lists what is replaced and what is not. Put `jax.grad` outside too.

    Args:
        f: a function, jitted or not, such as a loss or a whole training step; a model of Linen,
            NNX, Equinox, Haiku or Keras, or its class; or the result of `hk.transform`.

    Examples:
        >>> def pool(x):
        ...     return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (2,), (2,), "VALID")
        >>> x = jnp.arange(4.0)
        >>> print(jax.jit(jco.accelerate(pool))(x))
        [1. 3.]
        >>> gradient = jax.grad(lambda x: jco.accelerate(pool)(x).sum())
        >>> (entry,) = jco.explain(gradient, jax.ShapeDtypeStruct((2**24,), "float32"))
        >>> entry.op, entry.implementation
        ('max_pool', 'native')
    """
    return cast(F, _accelerate(f))


def _accelerate(f: Any) -> Any:
    if isinstance(f, type):
        if framework := frameworks.of(f):
            return models.subclass(f, framework)
        raise TypeError(
            "accelerate: a class must be a model of Linen, NNX, Equinox, Haiku or Keras, "
            f"got {f.__name__}. Pass an instance of it, or decorate its method."
        )
    if jitted.is_jitted(f):
        return jitted.rejit(f)
    if framework := frameworks.of(type(f)):
        return models.instance(f, framework)
    if hasattr(f, "_replace") and hasattr(f, "apply"):  # Haiku's pair of `init` and `apply`.
        return f._replace(apply=jax.tree.map(_accelerate, f.apply))
    if inspect.isfunction(f) or inspect.ismethod(f):
        return tracing.wrap(f)
    if callable(f):
        return models.Accelerated(f)
    raise TypeError(
        f"accelerate: f must be callable or a model, got {type(f).__name__}. "
        "Pass the function, and call what comes back."
    )
