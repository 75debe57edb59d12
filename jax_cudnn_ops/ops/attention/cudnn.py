"""Attention on cuDNN's fused kernels."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import (
    FLOAT32,
    Context,
    CustomVjp,
    Options,
    Saved,
    UnsupportedError,
    patches,
)
from jax_cudnn_ops.ops.attention import hiding, reference
from jax_cudnn_ops.ops.attention.hiding import Residuals
from jax_cudnn_ops.ops.attention.reference import Hooks, Operands, SlidingWindow, zero_padding
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.runtime import Graph, View, custom_call, device, map_items

_LARGEST_HEAD = 256
_LARGEST_PORTABLE_HEAD = 128  # For the gradient, on compute capability 8 and 12.
_KEY_TILE = 128
_SCRATCH = 2**20  # Bytes.


class _Node(NamedTuple):
    """The first inputs and results have positions before heads, and cuDNN wants them after."""

    op: str
    required_inputs: int
    swapped_inputs: int
    swapped_results: int


_FORWARD, _BACKWARD = _Node("attention", 3, 3, 1), _Node("attention_backward", 6, 5, 3)


def unsupported(query: Any, value: Any, hooks: Hooks, scale: Any) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN's attention takes bfloat16 and float16, and no {query.dtype}"
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return f"cuDNN takes head sizes to {_LARGEST_HEAD}"
    if any(hooks):
        return "cuDNN cannot apply Flax's dropout mask or einsums, nor sow its weights"
    return patches.of_products()


def slower(query: Any, value: Any, hooks: Hooks, scale: Any) -> str | None:
    if query.dtype == jnp.float16 and not _takes(scale):
        return "cuDNN cannot take this scale, and times the query it could overflow float16"
    keys = value.shape[-3]
    logits = math.prod(query.shape[:-1]) * keys
    return sizes.too_few(query.shape[-3] * keys, 11, "logits a head") or sizes.too_few(
        logits, 22, "logits"
    )


def _takes(scale: float | Array) -> bool:
    return isinstance(scale, float) and 2**-20 < scale < 2**20


def prepare(
    operands: Operands, scale: float | Array, window: SlidingWindow
) -> tuple[Operands, float, SlidingWindow]:
    """The same attention in a form that cuDNN takes. Its result may have more queries and size."""
    query, key, value, bias, mask, *lengths = operands
    if not _takes(scale):
        factor = jnp.asarray(scale, FLOAT32)
        query = reference.on_finite(lambda x: (x.astype(FLOAT32) * factor).astype(x.dtype), query)
        scale = 1.0
    # With one query, cuDNN is wrong from compute capability 10 on, and has no gradient for one key.
    gpu = device.target()
    is_trusted = gpu.is_attached and (gpu.compute_capability or 0) < 10
    if query.shape[1] == 1 and (key.shape[1] == 1 or not is_trusted):
        query = jnp.pad(query, [(0, 0), (0, 1), (0, 0), (0, 0)])
        if lengths[0] is not None or window.right is not None:  # The new one must reach no further.
            lengths[0] = hiding.lengths(operands, least=0)[0].ravel()
    reach = query.shape[1] - 1, key.shape[1] - 1
    window = SlidingWindow(
        *(None if n is None or n >= most else n for n, most in zip(window, reach, strict=True))
    )
    if bias is not None and bias.dtype != jnp.bfloat16:  # Float16 could not hide a key.
        bias = bias.astype(FLOAT32)
    size = round_up(max(query.shape[3], value.shape[3]), 8)
    query, key, value = (
        jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[3])]) if x.shape[3] < size else x
        for x in (query, key, value)
    )
    mask = None if mask is None else mask.astype(jnp.uint8)
    return Operands(query, key, value, bias, mask, *lengths), float(scale), window


def _forward(
    context: Context,
    given: Operands,
    *,
    training: bool,
    scale: float,
    window: SlidingWindow,
    wants_residual: bool,
    **_: Any,
) -> tuple[Any, Residuals]:
    wants_sums = training or wants_residual or hiding.has_bias(given, window)
    optional, attributes = _options(given, scale, window, hiding.has_lengths(given, window))

    def kernel(*inputs: Array) -> list[Array]:
        batch, queries, heads, _ = inputs[0].shape
        results = [inputs[0], ShapeDtypeStruct((batch, heads, queries, 1), FLOAT32)]
        attributes["statistics"] = wants_sums
        return _call(_FORWARD, context.options, inputs, results[: 1 + wants_sums], 0, attributes)

    y, *sums = map_items(kernel, [*given[:3], *optional])
    saved = Residuals(sums[0] if sums else None, None)
    if reference.hides(given, window):
        y, saved = hiding.redo(given, y, saved.sums, scale=scale, window=window, training=training)
    return (y, hiding.as_residual(saved.sums) if wants_residual else None), saved


def _backward(
    context: Context,
    saved: Saved,
    cotangents: Any,
    *,
    scale: float,
    window: SlidingWindow,
    **_: Any,
) -> list[Operands]:
    """With `P = exp(logits - sums)`: `dv = P.T dy`, and `dlogits = P (dy v.T - sum(dy y))`."""
    (given,), (wanted,), options = saved.operands, saved.wanted, context.options
    (_, queries, heads, size), keys = given.query.shape, given.key.shape[1]
    if options.compute_capability and size > _LARGEST_PORTABLE_HEAD:
        raise UnsupportedError(
            f"some GPUs have no gradient for heads over {_LARGEST_PORTABLE_HEAD}"
        )
    wants_bias = bool(wanted.bias)
    # Without lengths, the keys that pad cuDNN's last tile give NaN where all logits are very low.
    has_lengths = hiding.has_lengths(given, window) or keys % _KEY_TILE > 0 or queries == 1
    optional, attributes = _options(given, scale, window, has_lengths)
    attributes |= dict(bias_gradient=wants_bias, deterministic=options.deterministic)

    def kernel(*inputs: Array) -> list[Array]:
        results: list[Any] = list(inputs[:3])
        if wants_bias:
            results.append(ShapeDtypeStruct((*inputs[6].shape[:2], queries, keys), dy.dtype))
        workspace = _workspace(*inputs[:2], keeps_logits=wants_bias or options.deterministic)
        return _call(_BACKWARD, options, inputs, results, workspace, attributes)

    *heads_read, dy = hiding.cleaned(given, cotangents[0], saved.residuals, window)
    inputs = [*heads_read, saved.results[0], dy, saved.residuals.sums, *optional]
    dq, dk, dv, *dbias = map_items(kernel, inputs, wants_bias * heads * queries * keys)
    # cuDNN need not write what lies past a length.
    if saved.residuals.shares is not None:
        dq = jnp.where(hiding.has_logits(saved.residuals.sums), dq, 0)
    dk, dv = (zero_padding(d, given.key_lengths) for d in (dk, dv))
    return [Operands(dq, dk, dv, *(hiding.bias_gradient(d, given, window) for d in dbias))]


attend = CustomVjp("cudnn", "attention", reference.attend, _forward, _backward, hiding.residuals)


def _options(
    given: Operands, scale: float, window: SlidingWindow, has_lengths: bool
) -> tuple[list[Array], dict[str, Any]]:
    """cuDNN's optional inputs, a bias and both lengths, and the attributes that go with them."""
    bias, sides = hiding.bias(given, window), {} if hiding.is_skewed(window) else window._asdict()
    inputs = jax.tree.leaves([bias, hiding.lengths(given, least=1) if has_lengths else None])
    bounds = {side: n for side, n in sides.items() if n is not None}
    return inputs, dict(scale=scale, has_bias=bias is not None, has_lengths=has_lengths, **bounds)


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
