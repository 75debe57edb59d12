"""Softmax and its logarithm."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.runtime import legacy

Axes = int | Sequence[int] | None


def softmax(
    x: ArrayLike, axis: Axes = -1, *, implementation: Implementation | None = None
) -> Array:
    """`jax.nn.softmax` over one axis or several. The result has the shape of `x`.

    Examples:
        >>> print(jco.softmax(jnp.zeros((1, 4))))
        [[0.25 0.25 0.25 0.25]]
    """
    return _run("softmax", _Softmax(log=False), x, axis, implementation)


def log_softmax(
    x: ArrayLike, axis: Axes = -1, *, implementation: Implementation | None = None
) -> Array:
    """`jax.nn.log_softmax` over one axis or several. The result has the shape of `x`.

    Examples:
        >>> print(jco.log_softmax(jnp.array([0.0, -200.0])))
        [   0. -200.]
    """
    return _run("log_softmax", _Softmax(log=True), x, axis, implementation)


def _run(op: str, routine: "_Softmax", x: Any, axis: Any, implementation: str | None) -> Array:
    x = arguments.inexact(arguments.real(op, "x", x))
    axes = sorted(range(x.ndim) if axis is None else arguments.axes(op, axis, x.shape))

    def compute(options: Options) -> Array:
        if options.implementation == "xla" or x.size == 0:
            return routine.over(x, axes)
        last = list(range(x.ndim - len(axes), x.ndim))

        def by_rows(x: Array) -> Array:
            x = jnp.moveaxis(x, axes, last)
            rows = x.reshape(-1, math.prod(x.shape[axis] for axis in last))
            (y,) = reserve.run(routine, [rows], options)
            return jnp.moveaxis(y.reshape(x.shape), last, axes)

        return sharding.keep_sharded(by_rows, x)

    reason = "cuDNN needs a second pass for rows of minus infinity, and is then slower than XLA"
    return dispatch(op, compute, [x], implementation, lambda: reason)


@dataclasses.dataclass(frozen=True)
class _Softmax(reserve.Routine):
    """Over each row of a matrix."""

    log: bool

    operand_axes = (0,)

    def over(self, x: Array, axes: Sequence[int]) -> Array:
        function: Any = jax.nn.log_softmax if self.log else jax.nn.softmax
        return function(x.astype(accumulator(x.dtype)), tuple(axes)).astype(x.dtype)

    def reference(self, *operands: Array) -> list[Array]:
        return [self.over(operands[0], [1])]

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        # For a row of minus infinity, cuDNN gives the result of no probability at all.
        is_undefined = jnp.all(operands[0] == -jnp.inf, 1, keepdims=True)
        return [jnp.where(is_undefined, jnp.nan, self._call(operands, backward=False))]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Array]:
        return [self._call([*saved.results, *cotangents], backward=True)]

    def _call(self, operands: Arrays, *, backward: bool) -> Array:
        def kernel(*part: Array) -> Array:
            parameters: Any = dict(channels_first=True, log=self.log, backward=backward)
            return legacy.layer("softmax", part, [type_of(part[0])], **parameters)[0]

        return sharding.map_items(kernel, operands, most_rows=sharding.MAX_ELEMENTS)
