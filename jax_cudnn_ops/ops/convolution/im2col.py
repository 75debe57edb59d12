"""`im2col`: every window of an array, written out."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, Context, Implementation, Shape, arguments, choose, linear_op
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis, Window
from jax_cudnn_ops.ops.convolution import cudnn
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.runtime import Step, View, custom_call, map_items, packed_strides


def im2col(
    x: ArrayLike,
    window_shape: Sequence[int],
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each window as channels, as `lax.conv_general_dilated_patches` does.

    `(*batch, *spatial, C)` gives `(*batch, *windows, C * K)` for a window of `K` places. Channel
    `c * K + k` holds place `k` of channel `c`. The keywords are those of `conv`.

    Examples:
        >>> print(jco.im2col(jnp.array([[1.0], [2.0], [3.0]]), (2,)))
        [[1. 2.]
         [2. 3.]]
    """
    op = "im2col"
    x, shape = arguments.array(op, "x", x), windows.window_shape(op, window_shape)
    images = Images.parse(op, "x", x, len(shape), channels_first)
    window = Window.parse(op, shape, images.sizes, strides, padding, dilation)
    context = choose(op, implementation, BACKENDS, [x])
    return images.apply(functools.partial(_im2col, context=context, window=window), x)


def _reference(x: Array, *, window: Window) -> Array:
    shape = (x.shape[0], *window.output_sizes, x.shape[-1] * math.prod(window.shape))
    if 0 in shape:
        return jnp.zeros_like(x, shape=shape)
    y = windows.pad(x.astype(accumulator(x.dtype)), window.padding)  # The gradient is a sum.
    axes = zip(window.output_sizes, window.strides, window.spans, window.dilation, strict=True)
    for axis, (count, stride, span, dilation) in enumerate(axes, 1):
        places = [
            lax.slice_in_dim(y, start, start + (count - 1) * stride + 1, stride, axis)
            for start in range(0, span, dilation)
        ]
        y = jnp.stack(places, -1)
    return y.reshape(shape).astype(x.dtype)


def _on_cudnn(context: Context, x: Array, *, window: Window, transposed_to: Shape | None) -> Array:
    places = math.prod(window.shape)
    item = transposed_to or (*window.output_sizes, x.shape[-1] * places)

    def copy(x: Array) -> Array:
        """From a view in which the windows overlap."""
        x = windows.pad(x, window.padding)
        batch, *steps, _ = packed_strides(x.shape)
        dims = (len(x), *window.output_sizes, x.shape[-1], *window.shape)
        between, within = np.multiply(steps, [window.strides, window.dilation]).tolist()
        source = View(0, dims, (batch, *between, 1, *within))
        step = Step("transform", [source, View.packed(1, dims)])
        return custom_call.run([step], [x], ShapeDtypeStruct((len(x), *item), x.dtype))

    def scatter(y: Array) -> Array:
        """The data gradient of a convolution that picks each place of each channel."""
        picks = jnp.tile(jnp.eye(places, dtype=y.dtype), item[-1]).reshape(*window.shape, 1, -1)
        conv = Convolution(window, item[-1], lax.Precision.HIGHEST)
        return cudnn.solve(dataclasses.replace(context, devices=1), picks, y, conv=conv, wanted="x")

    kernel = scatter if transposed_to else copy
    return map_items(kernel, [x], math.prod(item), shards=context.shards(len(x)))


BACKENDS = (Backend("cudnn", _on_cudnn, slower="XLA copies windows faster than cuDNN"),)
_im2col = linear_op("im2col", _reference, BACKENDS)
