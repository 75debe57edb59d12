"""Reads a `lax` convolution as the forward pass, or a gradient, of one with no dilated input."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import Need, Shape, arguments
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.ops.convolution import primitives
from jax_cudnn_ops.ops.convolution.choice import Case, choose_for
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import Atom, Graph, dtype_of, require, shape_of
from jax_cudnn_ops.rewrite.layouts import Factors, Layout
from jax_cudnn_ops.rewrite.matches import Match, NearMiss
from jax_cudnn_ops.rewrite.rules.epilogue import Epilogue


class Call(NamedTuple):
    """As one that takes `(N, *inputs, C)` and `(*taps, C, O)`, and gives `(N, *outputs, O)`."""

    orders: tuple[Shape, Shape, Shape]  # Of those axes in the three arrays.
    inputs: Shape
    taps: Shape
    outputs: Shape
    strides: Shape
    lows: Shape  # The padding before each axis.
    lhs_dilation: Shape
    rhs_dilation: Shape
    groups: int
    precision: lax.Precision

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Call":
        params = eqn.params
        (n, c, *of_lhs), (o, i, *of_rhs), (out_n, out_c, *of_out) = params["dimension_numbers"]
        arrays, spatial = (*eqn.invars, *eqn.outvars), (of_lhs, of_rhs, of_out)
        pairs = zip(map(shape_of, arrays), spatial, strict=True)
        inputs, taps, outputs = (tuple(shape[axis] for axis in axes) for shape, axes in pairs)
        return cls(
            ((n, *of_lhs, c), (*of_rhs, i, o), (out_n, *of_out, out_c)),
            inputs,
            taps,
            outputs,
            tuple(params["window_strides"]),
            tuple(low for low, _ in params["padding"]),
            tuple(params["lhs_dilation"]),
            tuple(params["rhs_dilation"]),
            params["feature_group_count"] * params["batch_group_count"],
            arguments.precision("conv", params["precision"] or "default"),
        )

    @property
    def op(self) -> str:
        return "conv_transpose" if max(self.lhs_dilation) > 1 else "conv"

    @property
    def forward(self) -> Convolution:
        """On an input that is already dilated."""
        sizes = np.subtract(self.inputs, 1) * self.lhs_dilation + 1
        geometry = self.taps, self.strides, self.rhs_dilation, self.lows
        window = _window(*geometry, tuple(sizes.tolist()), self.outputs)
        return Convolution(window, self.groups, self.precision)


def match(graph: Graph, eqn: JaxprEqn) -> Match:
    require(dtype_of(eqn.invars[0]) != jnp.int8)  # That has a rule of its own.
    shapes = [shape_of(x) for x in (*eqn.invars, *eqn.outvars)]
    if not 3 <= len(shapes[0]) <= 5 or dtype_of(eqn.outvars[0]) != dtype_of(eqn.invars[0]):
        raise NearMiss("conv", "ours has 1 to 3 spatial axes, and one dtype", *eqn.invars)
    space, call = [layouts.dense(shape) for shape in shapes][-1], Call.of(eqn)
    reading = _reading(eqn, call)
    if reading is not _forward:
        params = dict(call=call, reading=reading)
        return Match(call.op, eqn.invars, eqn.outvars, _gradient, params, is_harmless=True)
    x, call = unpadded(graph, eqn.invars[0], call)
    end = Epilogue(eqn.outvars[0], space).with_bias_and_residual(graph, space[call.orders[2][-1]])
    end = end.with_activation(graph)
    params = dict(
        call=call,
        factors=tuple(addend.factors for addend in end.addends),
        activation=end.activation,
        space=layouts.pick(space, call.orders[2]),
        result=end.layout,
    )
    operands = [x, eqn.invars[1], *(addend.array for addend in end.addends)]
    return Match("conv", operands, [end.result], _forward, params, dtype_of(x), is_harmless=True)


def _reading(eqn: JaxprEqn, call: Call) -> Any:
    feature_groups, batch_groups = (eqn.params[f"{of}_group_count"] for of in ("feature", "batch"))
    batch, *_, channels = (shape_of(eqn.invars[0])[axis] for axis in call.orders[0])
    # A kernel's gradient is a convolution with a window about as large as its input.
    is_mostly_window = math.prod(call.outputs) < math.prod(call.taps) and all(
        (count - 1) * stride < size
        for count, stride, size in zip(call.outputs, call.strides, call.taps, strict=True)
    )
    if max(call.lhs_dilation) > 1:
        if is_mostly_window and max(*call.rhs_dilation, feature_groups) == 1:
            return _transposed_kernel_gradient
        if max(*call.strides, batch_groups) == 1:
            return _data_gradient
        raise NearMiss(call.op, "it has both a stride and a dilated input", *eqn.invars)
    if 1 < feature_groups == channels:
        return _forward
    # In that of a dilated kernel, the dilation has become the stride.
    if 1 < batch_groups == batch or (is_mostly_window and feature_groups == 1 < max(call.strides)):
        return _kernel_gradient
    if not is_mostly_window and batch_groups == 1:
        return _forward
    raise NearMiss(call.op, "XLA is as fast on this kind of kernel gradient", *eqn.invars)


def unpadded(graph: Graph, x: Atom, call: Call) -> tuple[Atom, Call]:
    """XLA would fold zeros around the input into the convolution, and so must we."""
    pad = graph.maker(x, "pad")
    if pad is None or graph.constant(pad.invars[1]) != 0 or len(graph.readers(x)) > 1:
        return x, call
    batch, *spatial, channels = (pad.params["padding_config"][axis] for axis in call.orders[0])
    if any((*batch, *channels)) or any(gap or min(low, high) < 0 for low, high, gap in spatial):
        return x, call
    inputs = tuple(shape_of(pad.invars[0])[axis] for axis in call.orders[0][1:-1])
    lows = tuple(own + low for own, (low, *_) in zip(call.lows, spatial, strict=True))
    return pad.invars[0], call._replace(inputs=inputs, lows=lows)


def _forward(
    lhs: Array,
    rhs: Array,
    *addends: Array,
    call: Call,
    factors: Sequence[Factors],
    activation: str | None,
    space: Layout,
    result: Layout,
) -> Array:
    x, w = lhs.transpose(call.orders[0]), rhs.transpose(call.orders[1])
    conv = call.forward
    context = choose_for(
        "conv", None, [x, w], Case(conv, len(x), w.shape, x.dtype, addends=len(addends))
    )
    pairs = zip(addends, factors, strict=True)
    arranged = (layouts.rearrange(a.astype(x.dtype), held, space) for a, held in pairs)
    operands = [x, w, *sorted(arranged, key=jnp.size, reverse=True)]
    y = primitives.fused(conv, Activation.after("conv", activation), operands, context)
    return layouts.spread(y, layouts.joined(*space), result)


def _gradient(lhs: Array, rhs: Array, *, call: Call, reading: Any) -> Array:
    found = reading(call, lhs.transpose(call.orders[0]), rhs.transpose(call.orders[1]))
    return found.transpose(np.argsort(call.orders[2]))


def _data_gradient(call: Call, y: Array, w: Array) -> Array:
    turned = np.subtract(call.taps, 1) * call.rhs_dilation - call.lows
    window = _window(
        call.taps, call.lhs_dilation, call.rhs_dilation, turned, call.outputs, call.inputs
    )
    return _solve(call, window, w=_turned(w, call.groups), y=y)


def _kernel_gradient(call: Call, x: Array, y: Array) -> Array:
    window = _window(
        call.outputs, call.rhs_dilation, call.strides, call.lows, call.inputs, call.taps
    )
    return jnp.moveaxis(_solve(call, window, x=x.swapaxes(0, -1), y=jnp.moveaxis(y, -2, 0)), -2, 0)


def _transposed_kernel_gradient(call: Call, y: Array, x: Array) -> Array:
    turned = np.subtract(call.outputs, 1) * call.strides - call.lows
    window = _window(call.outputs, call.lhs_dilation, call.strides, turned, call.taps, call.inputs)
    w = _solve(call, window, x=jnp.moveaxis(x, -2, 0), y=y.swapaxes(0, -1))
    return jnp.moveaxis(_turned(w, call.groups), -2, 0)


def _solve(call: Call, window: Window, **known: Array) -> Array:
    conv, is_transposed = Convolution(window, call.groups, call.precision), call.op != "conv"
    images = known["x" if "x" in known else "y"]
    kernel = known["w"].shape if "w" in known else conv.shape_of("w", known)
    case = Case(conv, len(images), kernel, images.dtype, is_transposed)
    context = choose_for(call.op, None, list(known.values()), case)
    is_gradient = "w" not in known or (is_transposed and call.groups > 1)
    return primitives.solve(conv, known, context.given(Need.GRADIENT) if is_gradient else context)


def _window(
    shape: Shape, strides: Shape, dilation: Shape, lows: Any, sizes: Shape, outputs: Shape
) -> Window:
    """The window with this low padding that has so many outputs."""
    reach = np.subtract(outputs, 1) * strides + np.subtract(shape, 1) * dilation + 1
    padding = zip(map(int, lows), (reach - lows - sizes).tolist(), strict=True)
    return Window(shape, tuple(strides), tuple(dilation), tuple(padding), sizes)


def _turned(kernel: Array, groups: int) -> Array:
    """Flips `(*window, a, groups * b)`, and makes it `(*window, b, groups * a)`."""
    split = jnp.flip(kernel, range(kernel.ndim - 2)).reshape(*kernel.shape[:-1], groups, -1)
    return lax.collapse(split.swapaxes(-3, -1), -2)
