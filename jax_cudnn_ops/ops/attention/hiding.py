"""What keeps hidden keys out of cuDNN's attention, whatever they hold.

cuDNN has no boolean mask, so one becomes part of the bias. There, each way to hide a key is a huge
negative power of two, which swallows the logit and which cuDNN's fused multiply-add cancels
exactly. So a query that sees no key averages those with its top bias, as in the reference.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import FLOAT32, type_of
from jax_cudnn_ops.ops.attention import reference
from jax_cudnn_ops.ops.attention.reference import MASKING_BIAS, Operands, SlidingWindow
from jax_cudnn_ops.ops.common.shapes import next_power_of_two
from jax_cudnn_ops.runtime import kernels

_HIGHEST, _MASKED, _UNREACHED = -(2.0**60), -(2.0**100), -(2.0**101)
_AMPLIFIED = 2 * _HIGHEST / MASKING_BIAS
_SKIPPED = 2.0**100  # As the log of a softmax's sum, it makes every weight zero.
_HARMLESS = 2.0**15  # No product of such a hidden element overflows or outweighs its bias.


class Residuals(NamedTuple):
    """Both are `(B, N, T, 1)`, as `attention_redo.cu` leaves them."""

    sums: Any  # The log of each softmax's sum.
    shares: Any  # None if every query sees a key.


def is_skewed(window: SlidingWindow) -> bool:
    """Whether the window lies wholly to one side of its query. cuDNN has none such."""
    return min(side or 0 for side in window) < 0


def has_bias(given: Operands, window: SlidingWindow) -> bool:
    return given.bias is not None or given.mask is not None or is_skewed(window)


def has_lengths(given: Operands, window: SlidingWindow) -> bool:
    """cuDNN takes a window over more queries than keys only with lengths."""
    overhangs = window.left is not None and given.query.shape[1] > given.key.shape[1]
    return given.query_lengths is not None or given.key_lengths is not None or overhangs


def has_shares(given: Operands, window: SlidingWindow) -> bool:
    return has_bias(given, window) or has_lengths(given, window)


def bias(given: Operands, window: SlidingWindow) -> Array | None:
    if not has_bias(given, window):
        return None
    x = jnp.zeros((1,) * 4, jnp.bfloat16) if given.bias is None else given.bias
    x = jnp.where(x < MASKING_BIAS, _level(x), x)
    if given.mask is not None:
        x = jnp.where(given.mask != 0, x, _MASKED)
    if is_skewed(window):
        x = jnp.where(reference.reach(Operands(*given[:3]), window), x, _UNREACHED)
    return jnp.broadcast_to(x, (*x.shape[:3], given.key.shape[1]))


def _level(bias: Array) -> Array:
    """Rounding could make a row's highest masking bias tie with a lower one, so it stands apart."""
    highest = jnp.where(bias < MASKING_BIAS, bias, -jnp.inf).max(-1, keepdims=True)
    amplified = jnp.maximum(bias, _MASKED / 2 / _AMPLIFIED) * _AMPLIFIED
    level = jnp.where(bias == highest, _HIGHEST, lax.reduce_precision(amplified, 8, 0))
    return jnp.where(bias == -jnp.inf, _MASKED, level)


def lengths(given: Operands, *, least: int) -> list[Array]:
    """Of the queries and the keys, as `(B, 1, 1, 1)`. By default all their positions."""

    def clipped(lengths: Array | None, x: Array) -> Array:
        full = jnp.full(len(x), x.shape[1], jnp.int32)
        return (full if lengths is None else jnp.clip(lengths, least, full)).reshape(-1, 1, 1, 1)

    return [clipped(given.query_lengths, given.query), clipped(given.key_lengths, given.key)]


def redo(
    given: Operands, y: Array, sums: Any, *, scale: float, window: SlidingWindow, training: bool
) -> tuple[Array, Residuals]:
    """Corrects the results of cuDNN's forward pass in place."""
    (batch, queries, heads, size), (_, keys, key_heads, _) = y.shape, given.key.shape
    added, is_ragged = bias(given, window), has_lengths(given, window)
    b, n, t, s = (1,) * 4 if added is None else added.shape
    lanes = next_power_of_two(size // 8)
    shares = type_of(sums) if training and has_shares(given, window) else None
    y, sums, shares = kernels.launch(
        "ops/attention/attention_redo",
        [*given[:3], added, *(lengths(given, least=0) if is_ragged else [None] * 2)],
        [y, sums, shares],
        blocks=kernels.count_blocks(batch * queries * heads * lanes),
        T=y.dtype,
        Bias=FLOAT32 if added is None else added.dtype,
        kBatch=batch,
        kQueries=queries,
        kKeys=keys,
        kHeads=heads,
        kKeyHeads=key_heads,
        kSize=size,
        kLanes=lanes,
        kScale=scale,
        kLeft=queries if window.left is None else window.left,
        kRight=keys if window.right is None else window.right,
        kHasLengths=is_ragged,
        kHasSums=sums is not None,
        kHasShares=shares is not None,
        kHasBias=added is not None,
        kBatchStride=n * t * s * (b > 1),
        kHeadStride=t * s * (n > 1),
        kQueryStride=s * (t > 1),
        kMaskingBias=f"float({MASKING_BIAS})",
        kSkipped=f"float({_SKIPPED})",
    )
    return y, Residuals(sums, shares)


def residuals(
    operands: Any, results: Any, *, scale: float, window: SlidingWindow, precision: Any, **_: Any
) -> Residuals:
    (given,) = operands
    keywords: Any = dict(scale=scale, window=window, precision=precision, wants_residual=True)
    sums = reference.attend(given, **keywords)[1].swapaxes(1, 2)
    if not has_shares(given, window):
        return Residuals(sums, None)
    added = bias(given, window)
    added = jnp.zeros((), FLOAT32) if added is None else added.astype(FLOAT32)
    reached = jnp.where(reference.reach(given, window), added, -jnp.inf)
    top = reached.max(-1, keepdims=True)
    share = jnp.where(top < MASKING_BIAS, 1 / (reached == top).sum(-1, FLOAT32, keepdims=True), 1)
    sums = jnp.where(top == -jnp.inf, _SKIPPED, jnp.where(top < MASKING_BIAS, top, sums))
    return Residuals(sums, jnp.broadcast_to(jnp.where(top == -jnp.inf, 0, share), sums.shape))


def as_residual(sums: Array) -> Array:
    """As the reference gives it."""
    sees_none = (sums == _SKIPPED) | (sums < MASKING_BIAS)
    return jnp.where(sees_none, reference.NO_RESIDUAL, sums).swapaxes(1, 2)


def has_logits(sums: Array) -> Array:
    """As `(B, T, N, 1)`: the queries on which the result depends."""
    return ~((sums == _SKIPPED) | (sums <= _MASKED)).swapaxes(1, 2)


def cleaned(given: Operands, dy: Array, saved: Residuals, window: SlidingWindow) -> list[Array]:
    """The query, the key, the value and `dy`, with zeros for what would spoil a gradient."""
    query, key, value, *_ = given
    (_, queries, _, _), keys, added = query.shape, key.shape[1], bias(given, window)
    if saved.shares is not None:
        shares = saved.shares.swapaxes(1, 2)
        dy = jnp.where(shares > 0, dy.astype(FLOAT32) * shares, 0).astype(dy.dtype)
        sees_keys = (saved.sums > MASKING_BIAS).swapaxes(1, 2)
        is_kept = has_logits(saved.sums) & (sees_keys | (jnp.abs(query) < _HARMLESS))
        query = jnp.where(is_kept, query, 0)

    ends = lengths(given, least=0)
    end = ends[1] if window.right is None else jnp.minimum(ends[1], ends[0] + window.right)
    is_seen = reference.is_within(key, end.ravel())
    if added is not None:
        is_shown = ~(added < MASKING_BIAS).all(1, keepdims=True)
        if added.shape[2] > 1:
            is_shown &= reference.reach(given, window)
        is_seen &= is_shown.any((1, 2))[:, :, None, None]
    if saved.shares is not None or (window.right is not None and queries + window.right < keys):
        key, value = (
            jnp.where(jnp.abs(x) < jnp.where(is_seen, jnp.inf, _HARMLESS).astype(x.dtype), x, 0)
            for x in (key, value)
        )
    return [query, key, value, dy]


def bias_gradient(gradient: Array, given: Operands, window: SlidingWindow) -> Array:
    """From that of the bias that cuDNN got."""
    x, added = given.bias, bias(given, window)
    assert x is not None
    assert added is not None
    axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return (
        jnp.where(added <= _MASKED, 0, gradient).sum(axes, FLOAT32, keepdims=True).astype(x.dtype)
    )
