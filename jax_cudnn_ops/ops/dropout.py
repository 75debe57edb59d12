"""Dropout. JAX draws the mask, so that it is the same on every implementation."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, Context, Implementation, Op, arguments, choose, sharding
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.ops.common import elementwise
from jax_cudnn_ops.runtime import legacy, where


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
    context = choose(op, implementation, BACKENDS, [x], is_static)

    def drop(x: Array, key: Array, chance: Array) -> Array:
        mask = jax.random.bernoulli(key, chance, x.shape)
        if is_static:
            return _dropout(x, mask, scale=1 / (1 - checked or 1), context=context)
        scale = 1 / jnp.where(chance == 0, 1, chance).astype(accumulator(x.dtype))
        # The rate's gradient is a sum over x, which a dropped NaN must not reach.
        return _dropout(jnp.where(mask, x, 0), mask, scale=scale, context=context)

    return x if is_static and checked == 0 else sharding.keep_sharded(drop, x, key, chance)


def _reference(x: Array, mask: Array, *, scale: float | Array) -> Array:
    return jnp.where(mask, x.astype(accumulator(x.dtype)) * scale, 0).astype(x.dtype)


def _on_cudnn(context: Context, x: Array, mask: Array, *, scale: float) -> Array:
    formula = elementwise.Formula(
        lambda x, mask: where(mask > 0, x * scale, 0),
        lambda x, mask: jnp.where(mask > 0, legacy.op_tensor("mul", x, mask * scale), 0),
    )
    return elementwise.run(context, formula, [x, mask.astype(x.dtype)], x.dtype)


def _unsupported(is_static: bool) -> str | None:
    return None if is_static else "cuDNN takes rate as a constant"


BACKENDS = (Backend("cudnn", _on_cudnn, _unsupported, slower="XLA draws and applies in one pass"),)
_dropout = Op("dropout", _reference, BACKENDS)
_dropout.def_batch(_dropout)
# For a given mask it is a diagonal linear map, and so its own derivative and its own transpose.
_dropout.def_jvp(lambda y, operands, ts, **params: _dropout(ts[0], operands[1], **params))
_dropout.def_transpose(lambda g, operands, **params: _dropout(g, operands[1], **params))
