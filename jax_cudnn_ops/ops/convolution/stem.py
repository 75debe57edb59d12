"""A network's first convolution, with the columns of its window moved into the channels.

Tensor cores take channels in eights or more, so an image's three waste most of their work. No zero
in the new kernel meets a pixel, so a NaN stays in its own windows.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.runtime import kernels


def is_stem(window: Window, kernel: Shape, dtype: Any) -> bool:
    *_, columns, channels, features = kernel
    is_strided_image = len(window.shape) == 2 and window.strides[1] > 1 == window.dilation[1]
    fills_tiles = channels <= 4 and columns * channels > 16 and features % 8 == 0
    reach = window.sizes[-1] + window.strides[-1] + sum(map(abs, window.padding[-1]))
    return is_strided_image and fills_tiles and reach < 2**28 and dtype.itemsize <= 2


def unfold_window(window: Window) -> Window:
    return dataclasses.replace(
        window,
        shape=(window.shape[0], 1),
        strides=(window.strides[0], 1),
        padding=(window.padding[0], (0, 0)),
        sizes=(window.sizes[0], window.output_sizes[1]),
    )


def unfolded_shape(image: Shape, window: Window) -> Shape:
    return *image[:2], window.output_sizes[1], round_up(window.shape[1] * image[3], 16)


def unfold_image(x: Array, window: Window) -> Array:
    *lines, width, channels = x.shape
    y = ShapeDtypeStruct(unfolded_shape(x.shape, window), x.dtype)
    threads = y.size * x.itemsize // 16
    return kernels.launch(
        "ops/convolution/unfold",
        [x],
        [y],
        blocks=kernels.count_blocks(threads),
        T=x.dtype,
        Index=kernels.index_type(threads),
        kLines=math.prod(lines),
        kLength=width * channels,
        kWindow=window.shape[1] * channels,
        kStride=window.strides[1] * channels,
        kLow=window.padding[1][0] * channels,
        kWindows=y.shape[2],
        kChannels=y.shape[-1],
    )[0]


def unfold_kernel(w: Array) -> Array:
    w = w.reshape(len(w), 1, -1, w.shape[-1])
    return jnp.pad(w, [(0, 0), (0, 0), (0, -w.shape[2] % 16), (0, 0)])


def fold_kernel(w: Array, shape: Shape) -> Array:
    return w[:, :, : shape[1] * shape[2]].reshape(shape)
