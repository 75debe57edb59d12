"""Reads a `lax` convolution as the forward pass, or a gradient, of one with no dilated input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import Need, Shape, arguments, choose
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.ops.convolution.choice import BACKENDS, Case
from jax_cudnn_ops.ops.convolution.primitives import solve
from jax_cudnn_ops.ops.convolution.reference import Convolution


def _match(
    lhs: Any,
    rhs: Any,
    out: Any,
    *,
    window_strides: Shape,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    **_: Any,
) -> Callable[[Array, Array], Array] | None:
    """Each reading takes `(N, *inputs, C)` and `(*taps, C, O)`, and gives `(N, *outputs, O)`."""
    (n, c, *of_lhs), (o, i, *of_rhs), (out_n, out_c, *of_out) = dimension_numbers
    inputs, taps, outputs = (
        tuple(x.shape[axis] for axis in axes)
        for x, axes in [(lhs, of_lhs), (rhs, of_rhs), (out, of_out)]
    )
    if not 1 <= len(taps) <= 3 or out.dtype != lhs.dtype:
        return None
    lows, spatial = np.array(padding)[:, 0], range(len(taps))
    groups, is_dilated = feature_group_count * batch_group_count, max(lhs_dilation) > 1

    def forward(x: Array, w: Array, solve_for: Any) -> Array:
        window = _window(taps, window_strides, rhs_dilation, lows, inputs, outputs)
        return solve_for(window, x=x, w=w)

    def data_gradient(y: Array, w: Array, solve_for: Any) -> Array:
        turned = np.subtract(taps, 1) * rhs_dilation - lows
        window = _window(taps, lhs_dilation, rhs_dilation, turned, outputs, inputs)
        return solve_for(window, w=_swap_channels(jnp.flip(w, spatial), groups), y=y)

    def kernel_gradient(x: Array, y: Array, solve_for: Any) -> Array:
        window = _window(outputs, rhs_dilation, window_strides, lows, inputs, taps)
        return jnp.moveaxis(solve_for(window, x=x.swapaxes(0, -1), y=jnp.moveaxis(y, -2, 0)), -2, 0)

    def transposed_kernel_gradient(y: Array, x: Array, solve_for: Any) -> Array:
        turned = np.subtract(outputs, 1) * window_strides - lows
        window = _window(outputs, lhs_dilation, window_strides, turned, taps, inputs)
        w = solve_for(window, x=jnp.moveaxis(x, -2, 0), y=y.swapaxes(0, -1))
        return jnp.moveaxis(_swap_channels(jnp.flip(w, spatial), groups), -2, 0)

    # A kernel's gradient is a convolution with a window about as large as its input.
    is_mostly_window = math.prod(outputs) < math.prod(taps) and all(
        (count - 1) * stride < size
        for count, stride, size in zip(outputs, window_strides, taps, strict=True)
    )
    # In that of a dilated kernel, the dilation has become the stride.
    is_of_dilated_kernel = is_mostly_window and feature_group_count == 1 and max(window_strides) > 1
    is_depthwise = not is_dilated and 1 < feature_group_count == lhs.shape[c]
    is_of_depthwise_kernel = not is_dilated and 1 < batch_group_count == lhs.shape[n]
    reading: Callable[..., Array]
    if is_dilated and is_mostly_window and max(*rhs_dilation, feature_group_count) == 1:
        reading = transposed_kernel_gradient
    elif is_dilated:
        if max(*window_strides, batch_group_count) > 1:
            return None
        reading = data_gradient
    elif is_depthwise:
        reading = forward
    elif is_of_depthwise_kernel or is_of_dilated_kernel:
        reading = kernel_gradient
    elif not is_mostly_window and max(rhs_dilation) > 1 and batch_group_count == 1:
        reading = forward
    else:
        return None
    op = "conv_transpose" if is_dilated else "conv"
    resolved = arguments.precision(op, precision or "default")

    def replacement(lhs: Array, rhs: Array) -> Array:
        def solve_for(window: Window, **known: Array) -> Array:
            conv, images = (
                Convolution(window, groups, resolved),
                known["x" if "x" in known else "y"],
            )
            kernel = known["w"].shape if "w" in known else conv.shape_of("w", known)
            case = Case(conv, images.shape[0], kernel, lhs.dtype, is_dilated)
            context = choose(op, None, BACKENDS, [lhs, rhs], case)
            is_gradient = "w" not in known or (is_dilated and groups > 1)
            return solve(conv, known, context.given(Need.GRADIENT) if is_gradient else context)

        found = reading(lhs.transpose(n, *of_lhs, c), rhs.transpose(*of_rhs, i, o), solve_for)
        return found.transpose(np.argsort([out_n, *of_out, out_c]))

    return replacement


def _window(
    shape: Shape, strides: Shape, dilation: Shape, lows: Any, sizes: Shape, outputs: Shape
) -> Window:
    """The window with this low padding that has so many outputs."""
    reach = np.subtract(outputs, 1) * strides + np.subtract(shape, 1) * dilation + 1
    padding = zip(lows.tolist(), (reach - lows - sizes).tolist(), strict=True)
    return Window(shape, tuple(strides), tuple(dilation), tuple(padding), sizes)


def _swap_channels(kernel: Array, groups: int) -> Array:
    """Turns `(*window, a, groups * b)` into `(*window, b, groups * a)`."""
    split = kernel.reshape(*kernel.shape[:-1], groups, -1)
    return lax.collapse(split.swapaxes(-3, -1), -2)


RULES: dict[str, Callable[..., Any]] = {"conv_general_dilated": _match}
