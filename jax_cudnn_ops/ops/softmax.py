"""Softmax and its logarithm."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import (
    Backend,
    BatchOp,
    Context,
    CustomVjp,
    Saved,
    arguments,
    choose,
    sharding,
)
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.runtime import MAX_ELEMENTS, legacy, map_items

Axes = int | Sequence[int] | None


def softmax(
    x: ArrayLike, axis: Axes = -1, *, implementation: Implementation | None = None
) -> Array:
    """`jax.nn.softmax` over one axis or several. The result has the shape of `x`.

    Examples:
        >>> print(jco.softmax(jnp.zeros((1, 4))))
        [[0.25 0.25 0.25 0.25]]
    """
    return _run("softmax", x, axis, implementation)


def log_softmax(
    x: ArrayLike, axis: Axes = -1, *, implementation: Implementation | None = None
) -> Array:
    """`jax.nn.log_softmax` over one axis or several. The result has the shape of `x`.

    Examples:
        >>> print(jco.log_softmax(jnp.array([0.0, -200.0])))
        [   0. -200.]
    """
    return _run("log_softmax", x, axis, implementation)


def _run(op: str, x: Any, axis: Any, implementation: str | None) -> Array:
    x = arguments.inexact(arguments.real(op, "x", x))
    axes = sorted(range(x.ndim) if axis is None else arguments.axes(op, axis, x.shape))
    context, log = choose(op, implementation, BACKENDS, [x]), op == "log_softmax"
    if context.backend == "xla" or x.size == 0:
        return _reference(x, log=log, axes=axes)
    last = list(range(x.ndim - len(axes), x.ndim))

    def by_rows(x: Array) -> Array:
        x = jnp.moveaxis(x, axes, last)
        rows = x.reshape(-1, math.prod(x.shape[axis] for axis in last))
        return jnp.moveaxis(_softmax(rows, context=context, log=log).reshape(x.shape), last, axes)

    return sharding.keep_sharded(by_rows, x)


def _reference(x: Array, *, log: bool, axes: Sequence[int] = (1,)) -> Array:
    function: Any = jax.nn.log_softmax if log else jax.nn.softmax
    return function(x.astype(accumulator(x.dtype)), tuple(axes)).astype(x.dtype)


def _forward(context: Context, x: Array, *, training: bool, log: bool) -> tuple[Array, None]:
    # For a row of minus infinity, cuDNN gives the result of no probability at all.
    is_undefined = jnp.all(x == -jnp.inf, 1, keepdims=True)
    return jnp.where(is_undefined, jnp.nan, _call([x], log=log, backward=False)), None


def _backward(context: Context, saved: Saved, dy: Array, *, log: bool) -> list[Array]:
    """dx = y (dy - sum(y dy)), or for the logarithm dx = dy - exp(y) sum(dy)."""
    return [_call([saved.results, dy], log=log, backward=True)]


def _call(operands: list[Array], **parameters: Any) -> Array:
    def kernel(*part: Array) -> Array:
        return legacy.layer("softmax", part, part[:1], channels_first=True, **parameters)[0]

    return map_items(kernel, operands, most_rows=MAX_ELEMENTS)


_SLOWER = "cuDNN needs a second pass for rows of minus infinity, and is then slower than XLA"
_on_cudnn = CustomVjp("cudnn", "softmax", _reference, _forward, _backward)
BACKENDS = (Backend("cudnn", _on_cudnn, slower=_SLOWER),)
_softmax = BatchOp("softmax", _reference, BACKENDS)
