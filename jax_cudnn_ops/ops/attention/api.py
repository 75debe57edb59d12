"""Attention: the public functions and their arguments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, BatchOp, Implementation, Shape, arguments, choose, sharding
from jax_cudnn_ops.ops.attention import cudnn, reference
from jax_cudnn_ops.ops.attention.reference import Operands, SlidingWindow
from jax_cudnn_ops.ops.common.shapes import with_rank

_OP = "dot_product_attention"
BACKENDS = (Backend("cudnn", cudnn.attend, cudnn.unsupported),)
_attend = BatchOp("attention", reference.attend, BACKENDS)


class AttentionWeights(NamedTuple):
    """The projections of `multi_head_attention`, in Flax's shapes, for `N` heads of size `H`.

    `wq`, `wk` and `wv` are `(features, N, H)`, and their biases `(N, H)`. `wk` and `wv` may have
    fewer heads. `wo` is `(N, H, out)`, and its bias `(out,)`.
    """

    wq: ArrayLike
    wk: ArrayLike
    wv: ArrayLike
    wo: ArrayLike
    bq: ArrayLike | None = None
    bk: ArrayLike | None = None
    bv: ArrayLike | None = None
    bo: ArrayLike | None = None


# Pickles hold the name, so it must not follow the file.
AttentionWeights.__module__ = "jax_cudnn_ops"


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
    implementation: Implementation | None = None,
) -> Array:
    """Returns `softmax(scale * query @ key.T + bias) @ value` for each head, as `jax.nn` does.

    Args:
        query: `(B, T, N, H)`, or `(T, N, H)` unbatched. The result has its shape.
        key: `(B, S, K, H)`, where `K` divides `N`. Adjacent query heads share one of the `K`.
        value: of the shape of `key`.
        bias: broadcasts to `(B, N, T, S)`.
        mask: booleans that broadcast to `(B, N, T, S)`. True lets a query see a key.
        scale: by default `H ** -0.5`.
        is_causal: whether query `i` sees only the keys up to `i`.
        query_seq_lengths: `(B,)`. Past its length, a row's result is zero.
        key_value_seq_lengths: `(B,)`. No query sees a key past it.
        local_window_size: `(left, right)`, or one int for both: query `i` sees only the keys from
            `i - left` to `i + right`.

    Examples:
        >>> x = jnp.arange(3.0).reshape(3, 1, 1)
        >>> print(jco.dot_product_attention(0 * x, x, 2 * x, is_causal=True)[:, 0, 0])
        [0. 1. 2.]
    """
    query, key, value = _check_heads(query, key, value)
    shape = query.shape
    query, key, value = (with_rank(x, 4) for x in (query, key, value))
    batch, queries, heads, size = query.shape
    logits = batch, heads, queries, key.shape[1]
    operands = Operands(
        query,
        key,
        value,
        None if bias is None else _check_logits("bias", arguments.real(_OP, "bias", bias), logits),
        None if mask is None else _check_mask(mask, logits),
        _check_lengths("query_seq_lengths", query_seq_lengths, batch),
        _check_lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    window = _check_window(local_window_size, is_causal)
    factor = _check_scale(scale, size)
    precision = arguments.precision(_OP, None)
    context = choose(_OP, implementation, BACKENDS, [query, key], query)

    def run(query: Array, rest: Any, traced: dict[str, Array]) -> Array:
        given: Any = Operands(query, *rest), traced.get("scale", factor), window
        operands, scale, bounds = given if context.backend == "xla" else cudnn.prepare(*given)
        axes = jax.tree.map(lambda x: 0 if x.shape[0] == batch else None, operands)
        params = dict(scale=scale, window=bounds, precision=precision)
        return _attend(operands, context=context, axes=((axes,), 0), **params)[..., :size]

    y = sharding.keep_sharded(run, query, operands[1:], arguments.traced(scale=factor))
    return y if len(shape) == 4 else y[0]


def multi_head_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    weights: AttentionWeights,
    **attention_options: Any,
) -> Array:
    """Projects the inputs to heads, calls `dot_product_attention`, and projects its result.

    Args:
        query: `(B, T, features)`, or `(T, features)` unbatched.
        key: `(B, S, features)`. Each input may have its own number of features.
        value: `(B, S, features)`.
        weights: the four projections.
        **attention_options: the keywords of `dot_product_attention`, `bias` and `mask` included.

    Returns:
        `(B, T, out)`.

    Examples:
        >>> x, w = jnp.ones((2, 5, 16)), jnp.ones((16, 4, 8))
        >>> weights = jco.AttentionWeights(w, w, w, jnp.ones((4, 8, 10)))
        >>> jco.multi_head_attention(x, x, x, weights, is_causal=True).shape
        (2, 5, 10)
    """
    if not isinstance(weights, AttentionWeights):
        raise TypeError(
            f"multi_head_attention: weights must be an AttentionWeights, got "
            f"{type(weights).__name__}. Pass jco.AttentionWeights(wq, wk, wv, wo)."
        )
    inputs = dict(query=query, key=key, value=value)
    heads = [_project(name, x, weights, name[0]) for name, x in inputs.items()]
    return _project("the heads", dot_product_attention(*heads, **attention_options), weights, "o")


def _project(name: str, x: Any, weights: AttentionWeights, letter: str) -> Array:
    op, axes = "multi_head_attention", 2 if letter == "o" else 1
    x = arguments.real(op, name, x)
    w, b = getattr(weights, f"w{letter}"), getattr(weights, f"b{letter}")
    w = arguments.real(op, f"weights.w{letter}", w)
    if w.ndim != 3 or w.shape[:axes] != x.shape[-axes:]:
        raise ValueError(
            f"{op}: weights.w{letter} must have 3 axes and start with {x.shape[-axes:]} to match "
            f"{name} {x.shape}, got {w.shape}. Pass (features, heads, size), and for wo "
            "(heads, size, out)."
        )
    y = jnp.tensordot(x, w, axes)
    if b is None:
        return y
    b = arguments.real(op, f"weights.b{letter}", b)
    if b.shape != w.shape[axes:]:
        raise ValueError(
            f"{op}: weights.b{letter} must have shape {w.shape[axes:]} to match w{letter} "
            f"{w.shape}, got {b.shape}. Reshape it, or pass None."
        )
    return y + with_rank(b, y.ndim)


def _check_heads(*values: Any) -> list[Array]:
    names = "query", "key", "value"
    query, key, value = arrays = [arguments.real(_OP, *x) for x in zip(names, values, strict=True)]
    if query.ndim not in (3, 4):
        raise ValueError(
            f"{_OP}: query must have shape (batch, positions, heads, size) or (positions, heads, "
            f"size), got {query.shape}. Reshape it, or use jax.vmap for more batch axes."
        )
    batch, size = query.shape[:-3], query.shape[-1]
    if key.ndim != query.ndim or (key.shape[:-3], key.shape[-1]) != (batch, size):
        expected = ", ".join(map(str, (*batch, "positions", "heads", size)))
        raise ValueError(
            f"{_OP}: key must have shape ({expected}) to match query {query.shape}, "
            f"got {key.shape}. Positions come before heads."
        )
    if value.shape != key.shape:
        raise ValueError(
            f"{_OP}: value must have the shape of key {key.shape}, got {value.shape}. "
            "Pad the smaller head size with zeros."
        )
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2] != 0:
        raise ValueError(
            f"{_OP}: the heads of key must divide the {query.shape[-2]} of query {query.shape}, "
            f"got {key.shape}. Positions come before heads."
        )
    dtype = arguments.inexact_dtype(jnp.result_type(*arrays))
    return [x.astype(dtype) for x in arrays]


def _check_logits(name: str, x: Array, logits: Shape) -> Array:
    pairs = zip(reversed(x.shape), reversed(logits), strict=False)
    if x.ndim > 4 or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{_OP}: {name} must broadcast to (batch, heads, queries, keys), here {logits}, "
            f"got {x.shape}. Insert axes of size 1 where it does not vary."
        )
    return with_rank(x, 4)


def _check_mask(value: Any, logits: Shape) -> Array:
    mask = arguments.array(_OP, "mask", value)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"{_OP}: mask must hold booleans, got {mask.dtype}. "
            "Pass mask != 0, or an additive mask as bias."
        )
    return _check_logits("mask", mask, logits)


def _check_lengths(name: str, value: Any, batch: int) -> Array | None:
    if value is None:
        return None
    lengths = arguments.integers(_OP, name, value)
    if with_rank(lengths, 1).shape != (batch,):
        raise ValueError(
            f"{_OP}: {name} must have shape ({batch},), got {lengths.shape}. Pass one for each row."
        )
    return with_rank(lengths, 1)


def _check_window(window: Any, is_causal: Any) -> SlidingWindow:
    if isinstance(is_causal, jax.core.Tracer):
        raise TypeError(
            f"{_OP}: is_causal must be a static bool, got a traced one. Under jit mark it static."
        )
    if window is None:
        return SlidingWindow(None, 0 if is_causal else None)
    sides = window if arguments.is_sequence(window) else [window] * 2
    if len(sides) != 2:
        raise ValueError(
            f"{_OP}: local_window_size must be an int or (left, right), got {window!r}. "
            "Pass two numbers."
        )
    left, right = (arguments.integer(_OP, "local_window_size", side) for side in sides)
    return SlidingWindow(left, min(right, 0) if is_causal else right)


def _check_scale(value: Any, size: Any) -> float | Array:
    if value is None:
        return max(size, 1) ** -0.5 if isinstance(size, int) else jnp.asarray(size) ** -0.5
    if isinstance(value, jax.core.Tracer):
        return arguments.coefficient(_OP, "scale", value)
    return arguments.number(_OP, "scale", value)
