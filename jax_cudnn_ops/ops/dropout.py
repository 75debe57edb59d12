"""Dropout. JAX draws the mask, so that it is the same on every implementation."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.sharding import keep_sharded
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise
from jax_cudnn_ops.runtime import legacy
from jax_cudnn_ops.runtime.graph import where


def dropout(
    key: Array, x: ArrayLike, rate: ArrayLike, *, implementation: Implementation | None = None
) -> Array:
    """Zeroes each element of `x` with probability `rate`, and divides the rest by `1 - rate`.

    It keeps the elements where `jax.random.bernoulli(key, 1 - rate, x.shape)` holds. A traced
    `rate` runs on XLA.

    Examples:
        >>> print(jnp.unique(jco.dropout(jax.random.key(0), jnp.ones(100), 0.5)))
        [0. 2.]
    """
    op = "dropout"
    key, x = arguments.key(op, key), arguments.inexact(arguments.array(op, "x", x))
    checked = arguments.coefficient(op, "rate", rate, most=1)
    is_static = isinstance(checked, float)
    chance = arguments.inexact(jnp.asarray(1 - rate))  # Its dtype decides the random bits.

    def compute(options: Options) -> Array:
        if not is_static and options.implementation != "xla":
            raise UnsupportedError("cuDNN takes rate as a constant")

        def drop(x: Array, key: Array, chance: Array) -> Array:
            keep = 1 - checked if is_static else chance
            mask = jax.random.bernoulli(key, chance, x.shape)
            return _masked(x, mask, scale=1 / (keep + (keep == 0)), options=options)

        return x if is_static and checked == 0 else keep_sharded(drop, x, key, chance)

    return dispatch(op, compute, [x], implementation, lambda: "XLA draws and applies in one pass")


def _reference(x: Array, mask: Array, *, scale: float | Array) -> Array:
    return jnp.where(mask, x.astype(accumulator(x.dtype)) * scale, 0).astype(x.dtype)


def _route(context: Context, x: Array, mask: Array, *, scale: float) -> Array:
    formula = elementwise.Formula(
        lambda x, mask: where(mask > 0, x * scale, 0),
        lambda x, mask: jnp.where(mask > 0, legacy.op_tensor("mul", x, mask * scale), 0),
    )
    return elementwise.run(context, formula, [x, mask.astype(x.dtype)], x.dtype)


_masked = Op("masked", _reference, _route, other_dtypes=[jnp.bool_])
_masked.def_batch(_masked)


@_masked.def_jvp
def _jvp(result: Array, operands: Sequence[Array], tangents: Any, **params: Any) -> Array:
    return _masked(tangents[0], operands[1], **params)


@_masked.def_transpose
def _transpose(cotangent: Array, operands: Sequence[Any], index: int, **params: Any) -> Array:
    return _masked(cotangent, operands[1], **params)
