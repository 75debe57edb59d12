"""Attention on cuDNN's fused kernels, and what XLA does around them.

cuDNN has no boolean mask, so one becomes part of the bias. A *blind* query, which sees no key, is
taken out of cuDNN's hands in both passes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.dtypes import FLOAT32
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.attention import reference as formulas
from jax_cudnn_ops.ops.attention.reference import Band, Operands, is_within, zero_padding
from jax_cudnn_ops.ops.common.shapes import round_up, type_of
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.graph import Graph
from jax_cudnn_ops.runtime.program import View

_LARGEST_HEAD = 256
_HIDDEN = -(2.0**41)  # A power of two, so that cuDNN's fused multiply-add cancels it exactly.
_DROWNING = -(2.0**24)  # Added to a bias below it, a logit is lost in float32.
_SKIPPED = -_HIDDEN  # As a query's log of the sum of exponentials, it makes every weight zero.
_SCRATCH = 2**20  # Bytes.


class _Node(NamedTuple):
    """The first inputs and results have positions before heads, and cuDNN wants them after."""

    op: str
    required_inputs: int
    swapped_inputs: int
    swapped_results: int


_FORWARD, _BACKWARD = _Node("attention", 3, 3, 1), _Node("attention_backward", 6, 5, 3)


def limit(query: Any) -> str | None:
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN's attention takes bfloat16 and float16, and no {query.dtype}"
    if query.shape[-1] > _LARGEST_HEAD:
        return f"cuDNN takes head sizes to {_LARGEST_HEAD}"
    return None


def attend(
    operands: Operands, scale: float | Array, band: Band, precision: lax.Precision, options: Options
) -> Array:
    """`attention_formulas.attend`, as a primitive."""
    query, key, value, bias, mask, *lengths = operands
    if reason := limit(query):
        raise UnsupportedError(reason)
    if not isinstance(scale, float) or not 2**-64 < scale < 2**64:
        query, scale = (query.astype(FLOAT32) * jnp.asarray(scale, FLOAT32)).astype(key.dtype), 1.0
    if min(side or 0 for side in band) < 0:
        mask, band = formulas.sight(Operands(query, key, value, mask=mask), band), Band(None, None)
    reach = query.shape[1] - 1, key.shape[1] - 1
    band = Band(
        *(None if n is None or n >= most else n for n, most in zip(band, reach, strict=True))
    )
    if bias is not None and bias.dtype != jnp.bfloat16:  # Float16 could not hold `_HIDDEN`.
        bias = bias.astype(FLOAT32)
    size = query.shape[3]
    heads = [
        jnp.pad(x, [(0, 0)] * 3 + [(0, -size % 8)]) if size % 8 else x for x in (query, key, value)
    ]
    arrays = [*heads, bias, None if mask is None else mask.astype(jnp.uint8), *lengths]
    present = {name: x for name, x in zip(Operands._fields, arrays, strict=True) if x is not None}
    axes = tuple(0 if len(x) == len(query) else None for x in present.values())
    routine = _Attention(tuple(present), axes, scale, band, precision)
    return reserve.run(routine, list(present.values()), options)[0][..., :size]


@dataclasses.dataclass(frozen=True)
class _Attention(reserve.Routine):
    """Takes the `Operands` of these `names`. The reserve is the log of each softmax's sum."""

    names: tuple[str, ...]
    axes: tuple[int | None, ...]
    scale: float
    band: Band
    precision: lax.Precision

    needs_its_reserve = True

    @property
    def operand_axes(self) -> reserve.Axes:
        return self.axes

    def reference(self, *operands: Array) -> list[Array]:
        return [formulas.attend(self._named(operands), self.scale, self.band, self.precision)]

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        return jnp.zeros_like(results[0], FLOAT32, shape=_statistics_type(results[0]).shape)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        given, wants_sums = self._named(operands), training or self._has_bias

        def kernel(*inputs: Array) -> list[Array]:
            results = [type_of(inputs[0]), _statistics_type(inputs[0])][: 1 + wants_sums]
            return self._call(_FORWARD, context.options, inputs, results, statistics=wants_sums)

        y, *sums = sharding.map_items(kernel, [*given[:3], *self._masking(given)])
        if self._may_be_blind(given):
            is_blind = self._sees_no_position(given)
            is_blind |= sums[0].swapaxes(1, 2) < _HIDDEN / 2 if self._has_bias else False
            mean = given.value.mean(1, FLOAT32, keepdims=True).astype(y.dtype)
            y = jnp.where(is_blind, jnp.repeat(mean, y.shape[2] // mean.shape[2], 2), y)
            sums = [jnp.where(is_blind.swapaxes(1, 2), _SKIPPED, s) for s in sums]
        if given.query_lengths is not None:
            is_real = is_within(y, given.query_lengths).swapaxes(1, 2)
            sums = [jnp.where(is_real, s, _SKIPPED) for s in sums]
        return [zero_padding(y, given.query_lengths), *sums[:training]]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        given, options = self._named(saved.operands), context.options
        (_, queries, heads, _), keys = given.query.shape, given.key.shape[1]
        if queries == keys == 1:
            raise UnsupportedError("cuDNN has no gradient for one query and one key")
        wants_bias = "bias" in [self.names[index] for index in saved.wanted]

        def kernel(*inputs: Array) -> list[Array]:
            results = [type_of(x) for x in inputs[:3]]
            if wants_bias:
                results.append(ShapeDtypeStruct((*inputs[6].shape[:2], queries, keys), dy.dtype))
            room = _room(*inputs[:2], keeps_logits=wants_bias or options.deterministic)
            attributes = dict(bias_gradient=wants_bias, deterministic=options.deterministic)
            return self._call(_BACKWARD, options, inputs, results, room, **attributes)

        dy = zero_padding(cotangents[0], given.query_lengths)
        inputs = [*given[:3], *saved.results, dy, saved.reserve, *self._masking(given)]
        dq, dk, dv, *dbias = sharding.map_items(kernel, inputs, wants_bias * heads * queries * keys)
        # cuDNN need not write what lies past a length.
        dq = zero_padding(dq, given.query_lengths)
        dk, dv = (zero_padding(d, given.key_lengths) for d in (dk, dv))
        if self._may_be_blind(given):
            of_blind = jnp.where(saved.reserve.swapaxes(1, 2) == _SKIPPED, dy, 0)
            of_blind = of_blind.reshape(*dy.shape[:2], dv.shape[2], -1, dy.shape[3])
            dv = (dv + of_blind.sum((1, 3), FLOAT32)[:, None] / keys).astype(dv.dtype)
        return [dq, dk, dv, *(_sum_to(d, given.bias) for d in dbias)]

    def _named(self, operands: Arrays) -> Operands:
        return Operands(**dict(zip(self.names, operands, strict=True)))

    @property
    def _has_bias(self) -> bool:
        return "bias" in self.names or "mask" in self.names

    def _may_be_blind(self, given: Operands) -> bool:
        return self._has_bias or given.key_lengths is not None or self._overhangs(given)

    def _overhangs(self, given: Operands) -> bool:
        """cuDNN takes a window over more queries than keys only with lengths."""
        return self.band.left is not None and given.query.shape[1] > given.key.shape[1]

    def _sees_no_position(self, given: Operands) -> Array:
        """As `(B, T, 1, 1)`: the queries whose window starts after their row's last key."""
        queries = jnp.arange(given.query.shape[1])[None, :, None, None]
        firsts = 0 if self.band.left is None else jnp.maximum(queries - self.band.left, 0)
        return firsts >= _clipped(given.key_lengths, given.key, least=0)

    def _masking(self, given: Operands) -> list[Array]:
        """cuDNN's optional inputs: a bias, and both lengths."""
        query, key, _, bias, mask, *lengths = given
        inputs = []
        if self._has_bias:
            bias = jnp.zeros((1,) * 4, jnp.bfloat16) if bias is None else bias
            is_hidden = bias < _DROWNING if mask is None else (bias < _DROWNING) | (mask == 0)
            bias = jnp.where(is_hidden, _HIDDEN, bias)
            inputs.append(jnp.broadcast_to(bias, (*bias.shape[:3], key.shape[1])))
        if any(x is not None for x in lengths) or self._overhangs(given):
            inputs += [_clipped(*pair, least=1) for pair in zip(lengths, (query, key), strict=True)]
        return inputs

    def _call(
        self,
        node: _Node,
        options: Options,
        inputs: Arrays,
        results: Any,
        room: int = 0,
        **attributes: Any,
    ) -> list[Array]:
        views = [View.packed(i, x.shape) for i, x in enumerate([*inputs, *results])]
        for first, count in [(0, node.swapped_inputs), (len(inputs), node.swapped_results)]:
            views[first : first + count] = [v.swap(1, 2) for v in views[first : first + count]]
        required = node.required_inputs
        if self._has_bias and node is _BACKWARD:
            # Given one row for all queries, cuDNN's backward pass is accepted and wrong.
            views[required] = views[required].repeat(2, inputs[0].shape[1])
        bounds = {side: n for side, n in self.band._asdict().items() if n is not None}
        has_lengths = len(inputs) > required + self._has_bias
        attributes |= dict(scale=self.scale, has_bias=self._has_bias, has_lengths=has_lengths)
        graph = Graph(*views[: len(inputs)])
        values = graph.add_many(node.op, graph.inputs, len(results), **attributes, **bounds)
        step = graph.step(values, views[len(inputs) :], options)
        workspace_bytes = custom_call.aligned(_SCRATCH + room)
        return custom_call.run_many([step], inputs, results, workspace_bytes=workspace_bytes)


def _room(query: Array, key: Array, *, keeps_logits: bool) -> int:
    """The backward pass's workspace, in bytes."""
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
