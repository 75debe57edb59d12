"""`im2col`: every window of an array, written out."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, Context, Implementation, Shape, arguments, choose, linear_op
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.ops.common import limits, windows
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis, Window
from jax_cudnn_ops.ops.convolution import cudnn
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.runtime import Step, View, custom_call, map_items, packed_strides

_MOST_SLICES = 32  # Along an axis. Slices are faster than a gather, but each adds to the program.
_MOST_PICKS = 256  # Places in a window. cuDNN's gradient takes a kernel of their square.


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
    padded = tuple(n + sum(pair) for n, pair in zip(images.sizes, window.padding, strict=True))
    causes = "window_shape, padding and dilation"
    limits.check_growth(op, x, images.shape(padded, images.channels), causes, what="the padded x")
    result = images.shape(window.output_sizes, images.channels * math.prod(shape))
    limits.check_growth(op, x, result, causes)
    context = choose(op, implementation, BACKENDS, [x])
    return images.apply(functools.partial(_im2col, context=context, window=window), x)


def _reference(x: Array, *, window: Window) -> Array:
    shape = (x.shape[0], *window.output_sizes, x.shape[-1] * math.prod(window.shape))
    if 0 in shape:
        return jnp.zeros_like(x, shape=shape)
    y = windows.pad(x.astype(accumulator(x.dtype)), window.padding)  # The gradient is a sum.
    axes = zip(window.output_sizes, window.shape, window.strides, window.dilation, strict=True)
    for axis, walk in enumerate(axes, 1):
        y = _unfold(y, axis, *walk)
    return y.reshape(shape).astype(x.dtype)


def _unfold(x: Array, axis: int, count: int, places: int, stride: int, dilation: int) -> Array:
    """Leaves `count` windows along `axis`, and puts their places on a new last axis."""
    if isinstance(places, int) and places <= _MOST_SLICES:
        starts = range(0, places * dilation, dilation)
        length = (count - 1) * stride + 1
        return jnp.stack([lax.slice_in_dim(x, i, i + length, stride, axis) for i in starts], -1)
    indices = stride * jnp.arange(count)[:, None] + dilation * jnp.arange(places)[None]
    if limits.exceeds(x.shape[axis], jnp.iinfo(indices.dtype).max):
        raise ValueError(
            f"im2col: a window of over {_MOST_SLICES} places needs an axis under 2^31, "
            f"got {x.shape[axis]}. Enable jax_enable_x64, or cut x into parts."
        )
    return jnp.moveaxis(jnp.take(x, indices, axis, mode="clip"), axis + 1, -1)


def _on_cudnn(context: Context, x: Array, *, window: Window, transposed_to: Shape | None) -> Array:
    places = math.prod(window.shape)
    item = transposed_to or (*window.output_sizes, x.shape[-1] * places)
    if transposed_to and places > _MOST_PICKS:
        like = jnp.zeros_like(x, shape=(len(x), *item))
        return jax.linear_transpose(functools.partial(_reference, window=window), like)(x)[0]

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
