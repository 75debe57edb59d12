"""Attention between its four projections."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.ops.attention.api import dot_product_attention
from jax_cudnn_ops.ops.attention.reference import on_finite
from jax_cudnn_ops.ops.common.shapes import with_rank

_PADDING = ("bias", "mask", "query_seq_lengths", "key_value_seq_lengths")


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


# Pickles and exported pytrees hold the name, so it must not follow the file.
AttentionWeights.__module__ = "jax_cudnn_ops"
jax.export.register_namedtuple_serialization(
    AttentionWeights, serialized_name="jax_cudnn_ops.AttentionWeights"
)


def multi_head_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    weights: AttentionWeights,
    **attention_options: Any,
) -> Any:
    """Projects the inputs to heads, calls `dot_product_attention`, and projects its result.

    Args:
        query: `(B, T, features)`, or `(T, features)` unbatched.
        key: `(B, S, features)`. Each input may have its own number of features.
        value: `(B, S, features)`.
        weights: the four projections.
        **attention_options: the keywords of `dot_product_attention`, `bias` and `mask` included.

    Returns:
        `(B, T, out)`, and under `return_residual` the residual too.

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
    pads = any(attention_options.get(name) is not None for name in _PADDING)
    heads = [_project(name, x, weights, name[0], pads) for name, x in inputs.items()]
    y = dot_product_attention(*heads, **attention_options)
    if isinstance(y, tuple):
        return _project("the heads", y[0], weights, "o"), y[1]
    return _project("the heads", y, weights, "o")


def _project(
    name: str, x: Any, weights: AttentionWeights, letter: str, pads: bool = False
) -> Array:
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
    product = functools.partial(jnp.tensordot, b=w, axes=axes)
    y = on_finite(product, x) if pads else product(x)
    if b is None:
        return y
    b = arguments.real(op, f"weights.b{letter}", b)
    if b.shape != w.shape[axes:]:
        raise ValueError(
            f"{op}: weights.b{letter} must have shape {w.shape[axes:]} to match w{letter} "
            f"{w.shape}, got {b.shape}. Reshape it, or pass None."
        )
    return y + with_rank(b, y.ndim)
