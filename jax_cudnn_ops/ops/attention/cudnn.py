"""Attention on cuDNN's fused kernels, and what XLA does around them.

cuDNN has no boolean mask, so one becomes part of the bias. A fully masked query, which sees no key,
is taken out of cuDNN's hands in both passes. The residuals are the log of each softmax's sum.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT32, Context, CustomVjp, Options, Saved, UnsupportedError
from jax_cudnn_ops.ops.attention import reference
from jax_cudnn_ops.ops.attention.reference import Operands, SlidingWindow, is_within, zero_padding
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.runtime import Graph, View, custom_call, map_items

_LARGEST_HEAD = 256
_HIDDEN = -(2.0**41)  # A power of two, so that cuDNN's fused multiply-add cancels it exactly.
_MASKING_BIAS = -(2.0**24)  # A bias below it acts as a mask, since float32 loses the logit.
_SKIPPED = -_HIDDEN  # As a query's log of the sum of exponentials, it makes every weight zero.
_SCRATCH = 2**20  # Bytes.


class _Node(NamedTuple):
    """The first inputs and results have positions before heads, and cuDNN wants them after."""

    op: str
    required_inputs: int
    swapped_inputs: int
    swapped_results: int


_FORWARD, _BACKWARD = _Node("attention", 3, 3, 1), _Node("attention_backward", 6, 5, 3)


def unsupported(query: Any) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN's attention takes bfloat16 and float16, and no {query.dtype}"
    if query.shape[-1] > _LARGEST_HEAD:
        return f"cuDNN takes head sizes to {_LARGEST_HEAD}"
    return None


def prepare(
    operands: Operands, scale: float | Array, window: SlidingWindow
) -> tuple[Operands, float, SlidingWindow]:
    """The same attention in a form that cuDNN takes, but with its heads padded to eights."""
    query, key, value, bias, mask, *lengths = operands
    if not isinstance(scale, float) or not 2**-64 < scale < 2**64:
        query, scale = (query.astype(FLOAT32) * jnp.asarray(scale, FLOAT32)).astype(key.dtype), 1.0
    if min(side or 0 for side in window) < 0:
        mask = reference.visibility(Operands(query, key, value, mask=mask), window)
        window = SlidingWindow(None, None)
    reach = query.shape[1] - 1, key.shape[1] - 1
    window = SlidingWindow(
        *(None if n is None or n >= most else n for n, most in zip(window, reach, strict=True))
    )
    if bias is not None and bias.dtype != jnp.bfloat16:  # Float16 could not hold `_HIDDEN`.
        bias = bias.astype(FLOAT32)
    if spare := -query.shape[3] % 8:
        query, key, value = (jnp.pad(x, [(0, 0)] * 3 + [(0, spare)]) for x in (query, key, value))
    mask = None if mask is None else mask.astype(jnp.uint8)
    return Operands(query, key, value, bias, mask, *lengths), scale, window


def _forward(
    context: Context,
    given: Operands,
    *,
    training: bool,
    scale: float,
    window: SlidingWindow,
    **_: Any,
) -> tuple[Array, Array | None]:
    wants_sums = training or _has_bias(given)

    def kernel(*inputs: Array) -> list[Array]:
        results = [inputs[0], _statistics_type(inputs[0])][: 1 + wants_sums]
        attributes = _attributes(given, scale, window) | dict(statistics=wants_sums)
        return _call(_FORWARD, context.options, inputs, results, 0, attributes)

    y, *sums = map_items(kernel, [*given[:3], *_masking(given, window)])
    if _may_mask_fully(given, window):
        is_masked = _sees_no_position(given, window)
        is_masked |= sums[0].swapaxes(1, 2) < _HIDDEN / 2 if _has_bias(given) else False
        mean = given.value.mean(1, FLOAT32, keepdims=True).astype(y.dtype)
        y = jnp.where(is_masked, jnp.repeat(mean, y.shape[2] // mean.shape[2], 2), y)
        sums = [jnp.where(is_masked.swapaxes(1, 2), _SKIPPED, s) for s in sums]
    if given.query_lengths is not None:
        is_real = is_within(y, given.query_lengths).swapaxes(1, 2)
        sums = [jnp.where(is_real, s, _SKIPPED) for s in sums]
    return zero_padding(y, given.query_lengths), sums[0] if training else None


def _backward(
    context: Context, saved: Saved, dy: Array, *, scale: float, window: SlidingWindow, **_: Any
) -> list[Operands]:
    """With `P = exp(logits - residuals)`: `dv = P.T dy`, and `dlogits = P (dy v.T - sum(dy y))`."""
    (given,), (wanted,), options = saved.operands, saved.wanted, context.options
    (_, queries, heads, _), keys = given.query.shape, given.key.shape[1]
    if queries == keys == 1:
        raise UnsupportedError("cuDNN has no gradient for one query and one key")
    wants_bias = bool(wanted.bias)

    def kernel(*inputs: Array) -> list[Array]:
        results: list[Any] = list(inputs[:3])
        if wants_bias:
            results.append(ShapeDtypeStruct((*inputs[6].shape[:2], queries, keys), dy.dtype))
        workspace = _workspace(*inputs[:2], keeps_logits=wants_bias or options.deterministic)
        attributes = dict(bias_gradient=wants_bias, deterministic=options.deterministic)
        attributes |= _attributes(given, scale, window)
        return _call(_BACKWARD, options, inputs, results, workspace, attributes)

    dy = zero_padding(dy, given.query_lengths)
    inputs = [*given[:3], saved.results, dy, saved.residuals, *_masking(given, window)]
    dq, dk, dv, *dbias = map_items(kernel, inputs, wants_bias * heads * queries * keys)
    # cuDNN need not write what lies past a length.
    dq = zero_padding(dq, given.query_lengths)
    dk, dv = (zero_padding(d, given.key_lengths) for d in (dk, dv))
    if _may_mask_fully(given, window):
        of_masked = jnp.where(saved.residuals.swapaxes(1, 2) == _SKIPPED, dy, 0)
        of_masked = of_masked.reshape(*dy.shape[:2], dv.shape[2], -1, dy.shape[3])
        dv = (dv + of_masked.sum((1, 3), FLOAT32)[:, None] / keys).astype(dv.dtype)
    return [Operands(dq, dk, dv, *(_sum_to(d, given.bias) for d in dbias))]


def _residuals(operands: Any, y: Array, **_: Any) -> Array:
    return jnp.zeros_like(y, FLOAT32, shape=_statistics_type(y).shape)


attend = CustomVjp("cudnn", "attention", reference.attend, _forward, _backward, _residuals)


def _has_bias(given: Operands) -> bool:
    return given.bias is not None or given.mask is not None


def _overhangs(given: Operands, window: SlidingWindow) -> bool:
    return window.left is not None and given.query.shape[1] > given.key.shape[1]


def _has_lengths(given: Operands, window: SlidingWindow) -> bool:
    """cuDNN takes a window over more queries than keys only with lengths."""
    is_ragged = given.query_lengths is not None or given.key_lengths is not None
    return is_ragged or _overhangs(given, window)


def _may_mask_fully(given: Operands, window: SlidingWindow) -> bool:
    return _has_bias(given) or given.key_lengths is not None or _overhangs(given, window)


def _sees_no_position(given: Operands, window: SlidingWindow) -> Array:
    """As `(B, T, 1, 1)`: the queries whose window starts after their row's last key."""
    queries = jnp.arange(given.query.shape[1])[None, :, None, None]
    firsts = 0 if window.left is None else jnp.maximum(queries - window.left, 0)
    return firsts >= _clipped(given.key_lengths, given.key, least=0)


def _masking(given: Operands, window: SlidingWindow) -> list[Array]:
    """cuDNN's optional inputs: a bias, and both lengths."""
    query, key, _, bias, mask, *lengths = given
    inputs = []
    if _has_bias(given):
        bias = jnp.zeros((1,) * 4, jnp.bfloat16) if bias is None else bias
        is_hidden = bias < _MASKING_BIAS if mask is None else (bias < _MASKING_BIAS) | (mask == 0)
        bias = jnp.where(is_hidden, _HIDDEN, bias)
        inputs.append(jnp.broadcast_to(bias, (*bias.shape[:3], key.shape[1])))
    if _has_lengths(given, window):
        inputs += [_clipped(*pair, least=1) for pair in zip(lengths, (query, key), strict=True)]
    return inputs


def _attributes(given: Operands, scale: float, window: SlidingWindow) -> dict[str, Any]:
    bounds = {side: n for side, n in window._asdict().items() if n is not None}
    flags = dict(has_bias=_has_bias(given), has_lengths=_has_lengths(given, window))
    return dict(scale=scale, **flags, **bounds)


def _call(
    node: _Node, options: Options, inputs: Any, results: Any, workspace: int, attributes: Any
) -> list[Array]:
    views = [View.packed(i, x.shape) for i, x in enumerate([*inputs, *results])]
    for first, count in [(0, node.swapped_inputs), (len(inputs), node.swapped_results)]:
        views[first : first + count] = [v.swap(1, 2) for v in views[first : first + count]]
    if attributes["has_bias"] and node is _BACKWARD:
        # Given one row for all queries, cuDNN's backward pass is accepted and wrong.
        views[node.required_inputs] = views[node.required_inputs].repeat(2, inputs[0].shape[1])
    graph = Graph(*views[: len(inputs)])
    values = graph.add_many(node.op, graph.inputs, len(results), **attributes)
    step = graph.step(values, views[len(inputs) :], options)
    size = custom_call.aligned(_SCRATCH + workspace)
    return custom_call.run([step], inputs, results, workspace_bytes=size, is_estimate=True)


def _workspace(query: Array, key: Array, *, keeps_logits: bool) -> int:
    """The bytes that cuDNN 9.19 asks for in the backward pass."""
    batch, _, heads, size = query.shape
    queries, keys = (round_up(x.shape[1], 64) for x in (query, key))
    float32_sums = 4 * queries * (size + 1)
    unshared_gradients = 4 * keys * size if key.shape[2] < heads else 0
    logits = 2 * queries * round_up(keys, 128) if keeps_logits else 0
    return batch * heads * (float32_sums + unshared_gradients + logits)


def _statistics_type(query: Any) -> ShapeDtypeStruct:
    batch, queries, heads, _ = query.shape
    return ShapeDtypeStruct((batch, heads, queries, 1), FLOAT32)


def _clipped(lengths: Array | None, x: Array, *, least: int) -> Array:
    """As `(B, 1, 1, 1)`. By default all the positions of `x`."""
    full = jnp.full(len(x), x.shape[1], jnp.int32)
    return (full if lengths is None else jnp.clip(lengths, least, full)).reshape(-1, 1, 1, 1)


def _sum_to(gradient: Array, x: Any) -> Array:
    axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return gradient.sum(axes, FLOAT32, keepdims=True).astype(x.dtype)
