"""Attention in `jax.numpy`: the reference, and which keys a query sees."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import accumulator


class Operands(NamedTuple):
    query: Array  # (B, T, N, H)
    key: Array  # (B, S, K, H)
    value: Array
    bias: Array | None = None  # Four axes, which broadcast to (B, N, T, S).
    mask: Array | None = None
    query_lengths: Array | None = None  # (B,)
    key_lengths: Array | None = None


class SlidingWindow(NamedTuple):
    """Query `i` sees the keys from `i - left` to `i + right`. None is no bound."""

    left: int | None
    right: int | None


def attend(
    operands: Operands, *, scale: float | Array, window: SlidingWindow, precision: lax.Precision
) -> Array:
    """As in `jax.nn`, a query that sees no key gets the mean of all values."""
    query, key, value, bias, *_ = operands
    (batch, queries, heads, size), (_, keys, shared, _) = query.shape, key.shape
    wide, grouped = accumulator(query.dtype), (shared, heads // shared)
    einsum = functools.partial(jnp.einsum, precision=precision)

    query = query.reshape(batch, queries, *grouped, size)
    logits = einsum("btkgh,bskh->bkgts", query, key, preferred_element_type=wide)
    logits = lax.collapse(logits, 1, 3) * jnp.asarray(scale, wide)
    if bias is not None:
        logits += bias.astype(wide)
    if (is_seen := visibility(operands, window)) is not None:
        logits = jnp.where(is_seen, logits, -0.7 * jnp.finfo(jnp.float32).max.item())
    weights = jax.nn.softmax(logits).astype(value.dtype).reshape(batch, *grouped, queries, keys)
    y = lax.collapse(einsum("bkgts,bskh->btkgh", weights, value), 2, 4)
    return zero_padding(y, operands.query_lengths)


def visibility(operands: Operands, window: SlidingWindow) -> Array | None:
    """Which keys each query sees, in four axes that broadcast to `(B, N, T, S)`. None is all."""
    queries = jnp.arange(operands.query.shape[1])[None, None, :, None]
    keys = jnp.arange(operands.key.shape[1])[None, None, None, :]
    rules = [] if operands.mask is None else [operands.mask.astype(bool)]
    if window.left is not None:
        rules.append(queries - keys <= window.left)
    if window.right is not None:
        rules.append(keys - queries <= window.right)
    if operands.key_lengths is not None:
        rules.append(keys < operands.key_lengths[:, None, None, None])
    return functools.reduce(jnp.logical_and, rules) if rules else None


def is_within(x: Array, lengths: Array) -> Array:
    """Which positions of `x (B, positions, heads, size)` come before their row's length."""
    return jnp.arange(x.shape[1])[None, :, None, None] < lengths[:, None, None, None]


def zero_padding(x: Array, lengths: Array | None) -> Array:
    return x if lengths is None else jnp.where(is_within(x, lengths), x, 0)
