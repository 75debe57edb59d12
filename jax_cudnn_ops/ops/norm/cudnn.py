"""Batch, layer and RMS norm on the graph API."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.dtypes import FLOAT32
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import kept, type_of
from jax_cudnn_ops.ops.norm.reference import normalise
from jax_cudnn_ops.ops.pointwise.activation import Activation
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.graph import Graph, Value
from jax_cudnn_ops.runtime.program import View

_PARTIAL_SUMS = 1024  # For each channel: the most that a plan keeps in its workspace.


@dataclasses.dataclass(frozen=True)
class Norm(reserve.Routine):
    """Takes `x (N, C)`, scale and bias `(1, C)`, and if it `has_residual` that.

    Gives `y`, the mean, the inverse deviation and the variance. Those carry no gradient, and only a
    batch norm's variance is exact. With `relu`, a batch norm's reserve has a bit for each `y > 0`.
    """

    kind: str
    epsilon: float
    relu: bool = False
    has_residual: bool = False
    # The height and width of a batch norm's images. cuDNN's choice of plan goes by them.
    image: tuple[int, int] = (1, 1)

    @property
    def axis(self) -> int:
        return 0 if self.kind == "batch" else 1

    @property
    def operand_axes(self) -> reserve.Axes:
        return [self.result_axes[0], None, None] + [None] * self.has_residual

    @property
    def result_axes(self) -> reserve.Axes:
        return [None if self.kind == "batch" else 0] * 4

    def reference(self, *operands: Array) -> list[Array]:
        return self.compose(Options("xla"), *operands)

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        if not self.relu:
            return super().reference_reserve(operands, results)
        return jnp.packbits(results[0].ravel() > 0, bitorder="little")

    def compose(self, options: Options, x: Array, scale: Array, *addends: Array) -> list[Array]:
        y, mean, variance = normalise(
            x,
            (self.axis,),
            scale,
            addends[self.kind == "rms" :],
            epsilon=self.epsilon,
            function=Activation.after("norm", "relu" if self.relu else None),
            options=options,
            centred=self.kind != "rms",
        )
        mean = jnp.zeros_like(variance) + mean
        return [y, *lax.stop_gradient([mean, lax.rsqrt(variance + self.epsilon), variance])]

    def simpler(self) -> reserve.Routine | None:
        return _Composed(**dataclasses.asdict(self))

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x = operands[0]
        self._check_limits(context, x)
        statistic = ShapeDtypeStruct(kept(x.shape, (self.axis,)), FLOAT32)
        if self.kind == "batch":
            return self._batch_forward(context.options, operands, statistic, training)
        is_rms = self.kind == "rms"
        call = _Call(self, operands[:2] if is_rms else operands)
        values = call.add("norm", [self.epsilon, *call.inputs], 3 - is_rms)
        types = [type_of(x), statistic, statistic][: len(values)]
        y, *means, inverse = call.run(context.options, values, types)
        return [y, *(means or [0 * inverse]), inverse, inverse**-2 - self.epsilon]

    def _batch_forward(
        self, options: Options, operands: Arrays, statistic: ShapeDtypeStruct, training: bool
    ) -> list[Array]:
        """With a momentum of 1, the next running variance is the batch's own, unbiased."""
        x = operands[0]
        call = _Call(self, operands, running=custom_call.constant(0, 2 * x.shape[1], FLOAT32))
        value, *statistics = call.add(
            "norm", [self.epsilon, *call.inputs[:3], *call.inputs[-2:], 1.0], 5
        )
        if self.has_residual:
            value += call.inputs[3]
        if self.relu:
            value = value.apply("RELU_FWD")
        values, types = [value, *statistics], [type_of(x), *[statistic] * 4]
        if self.relu and training:
            values.append(value > 0)
            types.append(ShapeDtypeStruct((x.size // 8,), jnp.uint8))
        y, mean, inverse, _, unbiased, *mask = call.run(options, values, types)
        return [y, mean, inverse, unbiased * (1 - 1 / len(x)), *mask]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        (x, scale, bias, *_), (_, mean, inverse, _) = saved.operands, saved.results
        self._check_limits(context, x)
        is_rms = self.kind == "rms"
        operands = [cotangents[0], x, scale, *([inverse] if is_rms else [mean, inverse])]
        call = _Call(self, [*operands, saved.reserve] if self.relu else operands)
        dy, *rest = call.inputs[: len(operands)]
        if self.relu:
            dy = dy.apply("MUL", call.inputs[-1], dtype=x.dtype.name)
        values = call.add("norm_backward", [dy, *rest], 3 - is_rms) + [dy] * self.has_residual
        types = [type_of(a) for a in saved.operands[: len(values)]]
        return call.run(context.options, values, types) + [0 * bias] * is_rms

    def _check_limits(self, context: Context, x: Array) -> None:
        sharding.check_size(x)
        if self.kind == "batch" and context.devices > 1:
            raise UnsupportedError("cuDNN's batch norm sees only its own device")
        if x.shape[self.axis] == 1:
            raise UnsupportedError("cuDNN takes no norm of one element")


class _Composed(Norm):
    """The same norm out of sums and elementwise ops, which also work across devices."""

    def simpler(self) -> None:
        return None

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        return self.compose(context.options.unless_auto(), *operands)

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        options = context.options.unless_auto()
        _, pullback = jax.vjp(lambda *arrays: self.compose(options, *arrays)[0], *saved.operands)
        return pullback(cotangents[0])


class _Call:
    """A graph over whole arrays. Those of bytes are masks, and `running` holds two statistics."""

    def __init__(self, norm: Norm, operands: Arrays, running: Array | None = None) -> None:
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

    def run(
        self, options: Options, values: Sequence[Value], types: Sequence[ShapeDtypeStruct]
    ) -> list[Array]:
        outputs = [self._view(index, y) for index, y in enumerate(types, len(self._operands))]
        masks = [i for i, view in enumerate([*self._views, *outputs]) if len(view.dims) == 1]
        step = self._graph.step(values, outputs, options, masks=masks)
        rows, channels = self._operands[0].shape
        wanted = 2**20 + 8 * min(rows, _PARTIAL_SUMS) * channels
        found = custom_call.run_many(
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
