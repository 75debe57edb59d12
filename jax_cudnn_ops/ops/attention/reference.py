"""Attention in `jax.numpy`: the reference, and which keys a query sees."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator

MASKING_BIAS = -(2.0**24)
"""A bias below it acts as a mask, since float32 loses the logit."""
NO_RESIDUAL = -0.7 * float(np.finfo(np.float32).max)
"""The residual of a query that sees no key, as in `jax.nn`."""


class Operands(NamedTuple):
    query: Array  # (B, T, N, H)
    key: Array  # (B, S, K, H)
    value: Array
    bias: Array | None = None  # Four axes, which broadcast to (B, N, T, S).
    mask: Array | None = None
    query_lengths: Array | None = None  # (B,)
    key_lengths: Array | None = None


class SlidingWindow(NamedTuple):
    """Query `i` reaches the keys from `i - left` to `i + right`. None is no bound."""

    left: int | None
    right: int | None


class Hooks(NamedTuple):
    """What Flax's layers may change, and no kernel can."""

    dropout: Callable[[Array], Array] | None = None  # Takes and gives the weights, (B, N, T, S).
    wants_weights: bool = False
    score_einsum: Callable[..., Array] | None = None
    value_einsum: Callable[..., Array] | None = None


class Sight(NamedTuple):
    """Which keys each query has, in four axes that broadcast to `(B, N, T, S)`."""

    reached: Array  # By the window and the lengths. No other key ever counts.
    allowed: Array  # Those that neither the mask nor a bias of minus infinity hides.
    seen: Array  # Those whose bias is not a masking one either.

    @classmethod
    def of(cls, operands: Operands, window: SlidingWindow) -> "Sight":
        allowed = seen = reached = reach(operands, window)
        if operands.mask is not None:
            allowed = seen = reached & operands.mask.astype(bool)
        if operands.bias is not None:
            allowed &= operands.bias != -jnp.inf
            seen = allowed & ~(operands.bias < MASKING_BIAS)
        return cls(reached, allowed, seen)

    @property
    def attended(self) -> Array:
        """A query that sees no key makes do with the next best."""
        fallback = jnp.where(_any(self.allowed), self.allowed, self.reached)
        return jnp.where(_any(self.seen), self.seen, fallback)


def attend(
    operands: Operands,
    *,
    scale: float | Array,
    window: SlidingWindow,
    precision: lax.Precision,
    wants_residual: bool,
    hooks: Hooks = Hooks(),  # noqa: B008 (it is immutable)
) -> tuple[Any, ...]:
    """Returns the result, and the log of each softmax's sum as `(B, T, N, 1)` or None.

    The weights follow as `(B, T, N, S)` if the hooks want them.
    """
    query, key, value, bias, *_ = operands
    wide, sight, is_spoiled = accumulator(query.dtype), None, None
    bias = None if bias is None else bias.astype(wide)
    if hides(operands, window):
        sight = Sight.of(operands._replace(bias=bias), window)
        query, key, value, is_spoiled = _without_hidden_nan(operands, sight.seen)

    if isinstance(scale, float) and abs(scale) <= 1 and query.dtype == wide:
        # With nothing between the product and the softmax, XLA makes one kernel of the latter.
        logits = _scores(query * scale, key, precision, hooks.score_einsum)
    else:
        scores = _scores(query, key, precision, hooks.score_einsum)
        if sight is not None and not isinstance(scale, float):  # They could spoil its gradient.
            scores = jnp.where(sight.attended & sight.allowed, scores, 0)
        logits = scores * jnp.asarray(scale, wide)
    logits = logits if bias is None else logits + bias
    if sight is None:
        weights = jax.nn.softmax(logits)
    else:
        logits = logits if is_spoiled is None else jnp.where(is_spoiled, jnp.nan, logits)
        attended = sight.attended
        logits = jnp.where(_any(sight.allowed), logits, 0)
        logits = jnp.where(attended | ~_any(sight.reached), logits, -jnp.inf)
        weights = jnp.where(attended, jax.nn.softmax(logits), 0)

    weights = weights.astype(value.dtype)
    more = [weights.swapaxes(1, 2)] if hooks.wants_weights else []
    weights = weights if hooks.dropout is None else hooks.dropout(weights)
    y = _average(weights, value, precision, hooks.value_einsum)
    y = zero_padding(y, operands.query_lengths)
    if not wants_residual:
        return y, None, *more
    residual = jax.nn.logsumexp(lax.stop_gradient(logits), -1, keepdims=True)
    residual = residual if sight is None else jnp.where(_any(sight.seen), residual, NO_RESIDUAL)
    return y, residual.swapaxes(1, 2), *more


def hides(operands: Operands, window: SlidingWindow) -> bool:
    return any(x is not None for x in (*operands[3:], *window))


def reach(operands: Operands, window: SlidingWindow) -> Array:
    query, key, *_, query_lengths, key_lengths = operands
    queries = jnp.arange(query.shape[1], dtype=jnp.int32)[None, None, :, None]
    keys = jnp.arange(key.shape[1], dtype=jnp.int32)[None, None, None, :]
    rules = [jnp.ones(keys.shape, bool)]
    if window.left is not None:
        rules.append(queries - keys <= window.left)
    if window.right is not None:
        rules.append(keys - queries <= window.right)
    for positions, lengths in [(queries, query_lengths), (keys, key_lengths)]:
        if lengths is not None:
            rules.append(positions < lengths[:, None, None, None])
    return functools.reduce(jnp.logical_and, rules)


def _scores(query: Array, key: Array, precision: lax.Precision, einsum: Any) -> Array:
    """`query @ key.T` as `(B, N, T, S)`, in at least float32."""
    wide = accumulator(query.dtype)
    if einsum is None and query.shape[2] == key.shape[2]:
        einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=wide)
    if einsum is not None:
        return einsum("...qhd,...khd->...hqk", query, _for_each_head(key, query.shape[2])).astype(
            wide
        )
    query = query.reshape(
        *query.shape[:2], key.shape[2], query.shape[2] // key.shape[2], key.shape[3]
    )
    products = jnp.einsum(
        "btkgh,bskh->bkgts", query, key, precision=precision, preferred_element_type=wide
    )
    return lax.collapse(products, 1, 3)


def _average(weights: Array, value: Array, precision: lax.Precision, einsum: Any) -> Array:
    batch, heads, *positions = weights.shape
    if einsum is None and heads == value.shape[2]:
        einsum = functools.partial(jnp.einsum, precision=precision)
    if einsum is not None:
        return einsum("...hqk,...khd->...qhd", weights, _for_each_head(value, heads))
    weights = weights.reshape(batch, value.shape[2], heads // value.shape[2], *positions)
    return lax.collapse(jnp.einsum("bkgts,bskh->btkgh", weights, value, precision=precision), 2, 4)


def _without_hidden_nan(
    operands: Operands, seen: Array
) -> tuple[Array, Array, Array, Array | None]:
    """A weight of zero does not stop a NaN or an infinity, so those become zeros.

    The last result marks the logits that must be NaN even so, since their query sees such a key.
    """

    def cleared(x: Array, kept: Array, *, is_read: bool) -> Array:
        """A test of each element can cost XLA a kernel, so what nothing reads is dropped whole."""
        return jnp.where(jnp.isfinite(x) | kept if is_read else kept, x, 0)

    # A query that sees no key still reads values, and under a bias it has logits too.
    query, key, value, bias, mask, *_ = operands
    has_bias = bias is not None
    query = cleared(query, _any(seen).swapaxes(1, 2), is_read=has_bias)
    if seen.shape[1:3] == (1, 1):  # All queries see alike, which saves a pass over a cache.
        kept = seen.transpose(0, 3, 1, 2)
        value = cleared(value, kept, is_read=has_bias or mask is not None)
        return query, cleared(key, kept, is_read=has_bias), value, None
    is_finite = jnp.isfinite(key).all(-1) & jnp.isfinite(value).all(-1)
    is_finite = _for_each_head(is_finite, query.shape[2]).swapaxes(1, 2)[:, :, None]
    key, value = (jnp.where(jnp.isfinite(x), x, 0) for x in (key, value))
    return query, key, value, seen & ~is_finite


def on_finite(f: Callable[[Array], Array], x: Array) -> Array:
    """`f(x)`, or NaN where the last axis of `x` is not finite, which then spoils no gradient.

    `f` acts on that axis, and may replace it by several.
    """
    is_finite = jnp.isfinite(x).all(-1, keepdims=True)
    y = f(jnp.where(is_finite, x, 0))
    return jnp.where(lax.expand_dims(is_finite, range(x.ndim, y.ndim)), y, jnp.nan)


def _for_each_head(x: Array, heads: int) -> Array:
    return jnp.repeat(x, heads // x.shape[2], 2)


def _any(keys: Array) -> Array:
    return keys.any(-1, keepdims=True)


def is_within(x: Array, lengths: Array) -> Array:
    """Which positions of `x (B, positions, heads, size)` come before their row's length."""
    positions = jnp.arange(x.shape[1], dtype=jnp.int32)
    return positions[None, :, None, None] < lengths[:, None, None, None]


def zero_padding(x: Array, lengths: Array | None) -> Array:
    return x if lengths is None else jnp.where(is_within(x, lengths), x, 0)
