"""Batch, layer and RMS norm on the graph API."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import FLOAT32, Context, CustomVjp, Options, Saved, UnsupportedError
from jax_cudnn_ops.ops.common.shapes import kept
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.reference import Norm, Normalised
from jax_cudnn_ops.runtime import Graph, Value, View, check_size, custom_call, kernels

_PARTIAL_SUMS = 1024  # For each channel: the most that a plan keeps in its workspace.


def composed(context: Context, *operands: Any, norm: Norm, **_: Any) -> Normalised:
    """Out of sums and elementwise graphs, which take any shape and work across devices."""
    return reference.matrix_norm(*operands, norm=norm, context=context)


def _forward(
    context: Context, *operands: Any, training: bool, norm: Norm
) -> tuple[Normalised, Any]:
    x, scale, bias, residual = operands
    if _must_compose(context, x, norm):
        results = composed(context, *operands, norm=norm)
        return results, reference.relu_mask(operands, results, norm=norm) if training else None
    statistic, is_rms = ShapeDtypeStruct(kept(x.shape, (norm.axis,)), FLOAT32), norm.kind == "rms"
    if norm.kind != "batch":
        call = _Call(norm, [x, scale] if is_rms else [x, scale, bias])
        values = call.add("norm", [norm.epsilon, *call.inputs], 3 - is_rms)
        types = [x, statistic, statistic][: len(values)]
        y, *means, inverse = call.run(context.options, values, types)
        mean = means[0] if means else 0 * inverse
        if not is_rms:
            y, mean, inverse = _redo_far_rows([x, scale, bias], [y, mean, inverse], norm)
        return Normalised(y, mean, inverse, inverse**-2 - norm.epsilon), None

    # With a momentum of 1, the next running variance is the batch's own, unbiased.
    running = custom_call.constant(0, 2 * x.shape[1], FLOAT32)
    call = _Call(norm, jax.tree.leaves(operands), running)
    inputs: Any = [norm.epsilon, *call.inputs[:3], *call.inputs[-2:], 1.0]
    value, *statistics = call.add("norm", inputs, 5)
    if residual is not None:
        value += call.inputs[3]
    if norm.relu:
        value = value.apply("RELU_FWD")
    values, types = [value, *statistics], [x, *[statistic] * 4]
    if norm.relu and training:
        values.append(value > 0)
        types.append(ShapeDtypeStruct((x.size // 8,), jnp.uint8))
    y, mean, inverse, _, unbiased, *mask = call.run(context.options, values, types)
    return Normalised(y, mean, inverse, unbiased * (1 - 1 / len(x))), mask[0] if mask else None


def _redo_far_rows(operands: list[Array], results: list[Array], norm: Norm) -> list[Array]:
    x = operands[0]
    return kernels.launch(
        "ops/norm/layer_norm_redo",
        operands,
        results,
        blocks=kernels.count_blocks(32 * len(x)),
        T=x.dtype,
        kRows=len(x),
        kChannels=x.shape[1],
        kEpsilon=norm.epsilon,
    )


def _backward(context: Context, saved: Saved, cotangents: Normalised, *, norm: Norm) -> Any:
    """With `z` for `x` normalised and `g = scale dy`: `dx = (g - mean(g) - z mean(g z)) / std`.

    An RMS norm has no `mean(g)`.
    """
    (x, scale, bias, residual), (_, mean, inverse, _) = saved.operands, saved.results
    if _must_compose(context, x, norm):
        _, pullback = jax.vjp(lambda *xs: composed(context, *xs, norm=norm).y, *saved.operands)
        return pullback(cotangents.y)
    is_rms = norm.kind == "rms"
    operands = [cotangents.y, x, scale, *([inverse] if is_rms else [mean, inverse])]
    call = _Call(norm, [*operands, saved.residuals] if norm.relu else operands)
    dy, *rest = call.inputs[: len(operands)]
    if norm.relu:
        dy = dy.apply("MUL", call.inputs[-1], dtype=x.dtype.name)
    values = call.add("norm_backward", [dy, *rest], 3 - is_rms) + [dy] * (residual is not None)
    dx, dscale, *more = call.run(context.options, values, saved.operands[: len(values)])
    return dx, dscale, 0 * bias if is_rms else more[0], None if residual is None else more[1]


batch_norm, layer_norm, rms_norm = (
    CustomVjp("cudnn", op, reference.matrix_norm, _forward, _backward, reference.relu_mask)
    for op in ("batch_norm", "layer_norm", "rms_norm")
)


def _must_compose(context: Context, x: Array, norm: Norm) -> bool:
    """The number of devices may show only after the backend was chosen for both passes."""
    spans_devices = norm.kind == "batch" and context.devices > 1
    if spans_devices and context.is_required:
        return True
    if spans_devices:
        raise UnsupportedError("cuDNN's batch norm sees only its own device")
    if x.shape[norm.axis] == 1:
        raise UnsupportedError("cuDNN takes no norm of one element")
    check_size(x)
    return False


class _Call:
    """A graph over whole arrays. Those of bytes are masks, and `running` holds two statistics."""

    def __init__(self, norm: Norm, operands: Sequence[Array], running: Array | None = None) -> None:
        self._norm, self._operands = norm, list(operands)
        views = [self._view(index, x) for index, x in enumerate(operands)]
        if running is not None:
            channels = operands[0].shape[1]
            mean = View.image(len(operands), (1, 1, 1, channels))
            views += [mean, dataclasses.replace(mean, offset=channels)]
            self._operands.append(running)
        self._views, self._graph = views, Graph(*views)
        self.inputs = self._graph.inputs

    def add(self, op: str, inputs: Sequence[Value | float], results: int) -> list[Value]:
        return self._graph.add_many(op, inputs, results, kind=self._norm.kind)

    def run(self, options: Options, values: Sequence[Value], types: Sequence[Any]) -> list[Array]:
        outputs = [self._view(index, y) for index, y in enumerate(types, len(self._operands))]
        masks = [i for i, view in enumerate([*self._views, *outputs]) if len(view.dims) == 1]
        step = self._graph.step(values, outputs, options, masks=masks)
        rows, channels = self._operands[0].shape
        wanted = 2**20 + 8 * min(rows, _PARTIAL_SUMS) * channels
        found = custom_call.run(
            [step],
            [_padded(x) for x in self._operands],
            [jax.eval_shape(_padded, y) for y in types],
            workspace_bytes=custom_call.optional_workspace(options, wanted),
        )
        return [flat[: y.size].reshape(y.shape) for flat, y in zip(found, types, strict=True)]

    def _view(self, buffer: int, x: Any) -> View:
        if x.dtype == jnp.uint8:
            return View.packed(buffer, x.shape)
        rows, channels = x.shape
        height, width = self._norm.image if rows > 1 else (1, 1)
        return View.image(buffer, (rows // (height * width), height, width, channels))


def _padded(x: Array) -> Array:
    """Keeps every group on 16 bytes. The engines need that, whatever a tensor declares."""
    spare = -x.size % (16 // x.dtype.itemsize)
    return jnp.pad(x.ravel(), (0, spare)) if spare else x.ravel()
