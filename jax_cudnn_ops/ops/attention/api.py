"""Attention: the public function and its arguments."""

import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_ops.core import Backend, BatchAxes, BatchOp, Shape, arguments, choose, sharding
from jax_cudnn_ops.core.arguments import LARGEST_SIZE
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.ops.attention import cudnn, reference
from jax_cudnn_ops.ops.attention.reference import Hooks, Operands, SlidingWindow
from jax_cudnn_ops.ops.common.shapes import broadcasts_to, with_rank

_OP = "dot_product_attention"
BACKENDS = (Backend("cudnn", cudnn.attend, cudnn.unsupported, cudnn.slower),)
_attend = BatchOp("attention", reference.attend, BACKENDS)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Array] | None = None,
    attn_weights_value_einsum: Callable[..., Array] | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Returns `softmax(scale * query @ key.T + bias) @ value` for each head, as `jax.nn` does.

    It also serves as the `attention_fn` of Flax's layers, and gives their results.

    Args:
        query: `(*batch, T, N, H)`, with any number of batch axes.
        key: `(*batch, S, K, H)`, where `K` divides `N`. Adjacent query heads share one of the `K`.
        value: `(*batch, S, K, V)`. The result is `(*batch, T, N, V)`.
        bias: broadcasts to `(*batch, N, T, S)`.
        mask: broadcasts likewise. True, or any number but zero, lets a query see a key.
        scale: by default `H ** -0.5`.
        is_causal: whether query `i` sees only the keys up to `i`.
        query_seq_lengths: of the shape `batch`. Past its length, a row's result is zero.
        key_value_seq_lengths: likewise. No query sees a key past it.
        local_window_size: `(left, right)`, or one int for both: query `i` sees only the keys from
            `i - left` to `i + right`.
        return_residual: whether to return a pair, whose second is the log of each softmax's sum.
            That is `(*batch, T, N)`, and has no gradient.
        dropout_rng: the random key for dropout.
        dropout_rate: for the weights.
        broadcast_dropout: whether all rows and heads drop the same weights.
        deterministic: if True, there is no dropout.
        dtype: of the computation and the result. By default the three inputs promote.
        precision: `"highest"` keeps float32 products out of TF32.
        module: a Flax module, which sows the weights as `"attention_weights"`.
        force_fp32_for_softmax: the softmax runs in at least float32 either way.
        qk_attn_weights_einsum: replaces `jnp.einsum` in the first product.
        attn_weights_value_einsum: replaces it in the second.

    Examples:
        >>> x = jnp.arange(3.0).reshape(3, 1, 1)
        >>> print(jco.dot_product_attention(0 * x, x, 2 * x, is_causal=True)[:, 0, 0])
        [0. 1. 2.]
    """
    query, key, value = _check_heads(query, key, value, dtype)
    *batch, queries, heads, size = query.shape
    logits, rows = (*batch, heads, queries, key.shape[-3]), math.prod(batch)
    rest = (
        None if bias is None else _check_logits("bias", bias, logits),
        None if mask is None else _check_mask(mask, logits),
        _check_lengths("query_seq_lengths", query_seq_lengths, query),
        _check_lengths("key_value_seq_lengths", key_value_seq_lengths, key),
    )
    window = _check_window(local_window_size, arguments.flag(_OP, "is_causal", is_causal))
    factor = _check_scale(scale, size)
    dropout = _check_dropout(dropout_rng, dropout_rate, broadcast_dropout, deterministic)
    hooks = Hooks(dropout, module is not None, qk_attn_weights_einsum, attn_weights_value_einsum)
    params: dict[str, Any] = dict(
        precision=arguments.precision(_OP, precision),
        wants_residual=arguments.flag(_OP, "return_residual", return_residual),
    )
    context = choose(_OP, implementation, BACKENDS, [query, key], query, value, hooks, factor)

    def as_rows(x: Array) -> Array:
        """With one batch axis, whose size stays 1 if `x` does not vary along any."""
        if all(n == 1 for n in x.shape[:-3]):
            return x.reshape(1, *x.shape[-3:])
        return jnp.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(rows, *x.shape[-3:])

    def run(query: Array, others: Any, lengths: Any, traced: dict[str, Array]) -> Any:
        arrays = jax.tree.map(as_rows, (query, *others))
        operands = Operands(*arrays, *jax.tree.map(jnp.ravel, lengths))
        scale = traced.get("scale", factor)
        if context.backend == "xla":
            y, *more = reference.attend(operands, scale=scale, window=window, hooks=hooks, **params)
        else:
            operands, scale, bounds = cudnn.prepare(operands, scale, window)
            axes = BatchAxes((jax.tree.map(lambda x: 0 if len(x) == rows else None, operands),))
            y, *more = _attend(
                operands, context=context, axes=axes, scale=scale, window=bounds, **params
            )
        results = y[..., : value.shape[-1]], *more
        return jax.tree.map(
            lambda x: x[:, :queries].reshape(*batch, queries, *x.shape[2:]), results
        )

    others = key, value, *rest[:2]
    traced = arguments.traced(scale=factor)
    y, sums, *weights = sharding.keep_sharded(run, query, others, rest[2:], traced)
    if module is not None:
        module.sow(_intermediates(module), "attention_weights", weights[0].swapaxes(-2, -3))
    return y if sums is None else (y, sums[..., 0].astype(y.dtype))


def _check_heads(query: Any, key: Any, value: Any, dtype: Any) -> list[Array]:
    named = dict(query=query, key=key, value=value)
    query, key, value = arrays = [arguments.real(_OP, *item) for item in named.items()]
    if query.ndim < 3:
        raise ValueError(
            f"{_OP}: query must have shape (*batch, positions, heads, size), got {query.shape}. "
            "For one head add an axis of size 1."
        )
    batch, size = query.shape[:-3], query.shape[-1]
    if key.ndim != query.ndim or (key.shape[:-3], key.shape[-1]) != (batch, size):
        expected = ", ".join(map(str, (*batch, "positions", "heads", size)))
        raise ValueError(
            f"{_OP}: key must have shape ({expected}) to match query {query.shape}, "
            f"got {key.shape}. Positions come before heads."
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"{_OP}: value must have the shape of key {key.shape} but for the last axis, "
            f"got {value.shape}. Pass one value for each key of each head."
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"{_OP}: the heads of key must divide the {query.shape[-2]} of query {query.shape}, "
            f"got {key.shape}. Positions come before heads."
        )
    if dtype is None:
        dtype = arguments.inexact_dtype(jnp.result_type(*arrays))
    else:
        arguments.float_dtype(_OP, dtype)
    return [x.astype(dtype) for x in arrays]


def _check_logits(name: str, value: Any, logits: Shape) -> Array:
    x, full = arguments.real(_OP, name, value), (1,) * (4 - len(logits)) + logits
    if not broadcasts_to(x.shape, full):
        raise ValueError(
            f"{_OP}: {name} must broadcast to (*batch, heads, queries, keys), here {logits}, "
            f"got {x.shape}. Insert axes of size 1 where it does not vary."
        )
    return with_rank(x, len(full))


def _check_mask(value: Any, logits: Shape) -> Array:
    mask = _check_logits("mask", value, logits)
    if mask.dtype == jnp.bool_:
        return mask
    with jax.ensure_compile_time_eval():
        lowest = jnp.asarray(value).min(initial=0)
    if not isinstance(lowest, jax.core.Tracer) and float(lowest) < 0:
        raise ValueError(
            f"{_OP}: mask must not be negative, got {lowest}. Pass an additive mask as bias."
        )
    return mask.astype(bool)


def _check_lengths(name: str, value: Any, x: Array) -> Array | None:
    if value is None:
        return None
    lengths, batch = arguments.integers(_OP, name, value, most=x.shape[-3]), x.shape[:-3]
    if with_rank(lengths, 1).shape != (batch or (1,)):
        raise ValueError(
            f"{_OP}: {name} must have shape {batch}, got {lengths.shape}. Pass one for each row."
        )
    return lengths


def _check_dropout(key: Any, rate: Any, broadcasts: Any, deterministic: Any) -> Any:
    """Returns the function that drops weights as Flax does, or None."""
    rate = arguments.bounded(_OP, "dropout_rate", rate, most=1)
    if not rate or arguments.flag(_OP, "deterministic", deterministic):
        return None
    if key is None:
        raise ValueError(
            f"{_OP}: dropout_rate must come with dropout_rng, got {rate} and none. "
            "Pass a random key, or deterministic=True for inference."
        )
    key, broadcasts = arguments.key(_OP, key), arguments.flag(_OP, "broadcast_dropout", broadcasts)

    def drop(weights: Array) -> Array:
        shape = (1, 1, *weights.shape[2:]) if broadcasts else weights.shape
        is_kept = jax.random.bernoulli(key, 1 - rate, shape)
        return weights * (is_kept.astype(weights.dtype) / (1 - rate or 1))

    return drop


def _intermediates(module: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"


def _check_window(window: Any, is_causal: bool) -> SlidingWindow:
    if window is None:
        return SlidingWindow(None, 0 if is_causal else None)
    sides = window if arguments.is_sequence(window) else [window] * 2
    if len(sides) != 2:
        raise ValueError(
            f"{_OP}: local_window_size must be an int or (left, right), got {window!r}. "
            "Pass two numbers."
        )
    sides = [arguments.integer(_OP, "local_window_size", side) for side in sides]
    left, right = (max(-LARGEST_SIZE, min(side, LARGEST_SIZE)) for side in sides)
    return SlidingWindow(left, min(right, 0) if is_causal else right)


def _check_scale(value: Any, size: Any) -> float | Array:
    if value is None:
        return max(size, 1) ** -0.5 if isinstance(size, int) else jnp.asarray(size) ** -0.5
    if isinstance(value, jax.core.Tracer):
        return arguments.coefficient(_OP, "scale", value)
    return arguments.number(_OP, "scale", value)
