"""`im2col`: every window of an array, written out."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.linear import LinearMap
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.common import windows
from jax_cudnn_ops.ops.common.windows import Images, Padding, PerAxis, Window
from jax_cudnn_ops.ops.convolution import cudnn as convolution_route
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.program import Step, View, packed_strides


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
    patches = _Patches(Window.parse(op, shape, images.sizes, strides, padding, dilation))
    return dispatch(
        op,
        lambda options: images.apply(lambda x: patches(x, options), x),
        [x],
        implementation,
        lambda: "XLA copies windows faster than cuDNN",
    )


@dataclasses.dataclass(frozen=True)
class _Patches(LinearMap):
    window: Window

    def reference(self, x: Array) -> Array:
        window = self.window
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

    def forward(self, options: Options, x: Array, shape: Shape) -> Array:
        """A copy from a view in which the windows overlap."""
        window, x = self.window, windows.pad(x, self.window.padding)
        item, *steps, _ = packed_strides(x.shape)
        dims = (*shape[:-1], x.shape[-1], *window.shape)
        between, within = (
            np.multiply(steps, n).tolist() for n in (window.strides, window.dilation)
        )
        source = View(0, dims, (item, *between, 1, *within))
        step = Step("transform", [source, View.packed(1, dims)])
        return custom_call.run([step], [x], ShapeDtypeStruct(shape, x.dtype))

    def transposed(self, options: Options, y: Array, shape: Shape) -> Array:
        """The data gradient of a convolution that picks each place of each channel."""
        channels, places = shape[-1], math.prod(self.window.shape)
        picks = jnp.tile(jnp.eye(places, dtype=y.dtype), (1, channels))
        conv = convolution_route.Convolution(self.window, channels, lax.Precision.HIGHEST)
        kernel = picks.reshape(*self.window.shape, 1, -1)
        return convolution_route.solve(Context(options), kernel, y, conv=conv, wanted="x")
