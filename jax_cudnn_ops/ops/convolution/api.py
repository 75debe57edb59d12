"""Convolution and transposed convolution: the public functions and their arguments."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Implementation, arguments
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.common.activations import IDENTITY, Activation
from jax_cudnn_ops.ops.common.shapes import with_rank
from jax_cudnn_ops.ops.common.windows import SAME, Padding, PerAxis, Window, per_axis
from jax_cudnn_ops.ops.convolution import checks, primitives
from jax_cudnn_ops.ops.convolution.choice import Case, choose_for
from jax_cudnn_ops.ops.convolution.reference import Convolution
from jax_cudnn_ops.ops.pointwise.activation import activate


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    flip_kernel: bool = False,
    channels_first: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `activation(conv(x, kernel) + bias + residual)`, over 1 to 3 spatial axes.

    Args:
        x: `(*batch, *spatial, C_in)`.
        kernel: `(*window, C_in / groups, C_out)`.
        bias: `(C_out,)`.
        strides: an int, or one for each spatial axis.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, in one dimension `"CAUSAL"`, an int, or for
            each axis an int or a `(low, high)` pair.
        dilation: the spacing of the kernel's entries, given as `strides` is.
        groups: the number of independent groups of channels.
        residual: an array of the result's shape.
        activation: a name that `jco.activation` takes.
        flip_kernel: whether this is a true convolution, and not a cross-correlation.
        channels_first: whether `x`, `residual` and the result are `(*batch, C, *spatial)`.
        precision: `"highest"` keeps float32 products out of TF32.

    Examples:
        >>> jco.conv(jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 16)), strides=2).shape
        (2, 4, 4, 16)
    """
    op = "conv"
    x, kernel, images, groups = checks.operands(op, x, kernel, groups, channels_first)
    window = checks.window(op, x, kernel, images, groups, strides, padding, dilation)
    features = kernel.shape[-1]
    bias = _check_bias(op, bias, features)
    residual = checks.residual(op, residual, images.shape(window.output_sizes, features))
    function = Activation.after(op, activation)
    flip_kernel = arguments.flag(op, "flip_kernel", flip_kernel)
    dtype = _result_dtype(x, kernel, bias, residual)
    convolution = Convolution(window, groups, arguments.precision(op, precision))
    count = (bias is not None) + (residual is not None)
    case = Case(convolution, math.prod(images.batch), kernel.shape, dtype, addends=count)
    context = choose_for(op, implementation, [x, kernel], case)

    def convolve(x: Array, kernel: Array, bias: Array | None, residual: Array | None) -> Array:
        kernel = jnp.flip(kernel, range(kernel.ndim - 2)) if flip_kernel else kernel
        addends = [] if residual is None else [images.canonical(residual)]
        addends += [] if bias is None else [bias]
        operands = [array.astype(dtype) for array in (x, kernel, *addends)]
        return primitives.fused(convolution, function, operands, context)

    return images.apply(convolve, x, kernel, bias, residual)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_first: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> Array:
    """The transpose of `conv` with this kernel, strides and padding, as in PyTorch, plus `bias`.

    Args:
        x: `(*batch, *spatial, C_in)`.
        kernel: `(*window, C_out / groups, C_in)`.
        bias: `(C_out,)`.
        padding: what that convolution would add to this result. `"SAME"` multiplies each size by
            its stride.
        output_padding: lengthens the result at the high end, by less than the stride or dilation.

    The other arguments are those of `conv`.

    Examples:
        >>> x, kernel = jnp.array([[1.0], [2.0]]), jnp.array([[[1.0]], [[10.0]]])
        >>> print(jco.conv_transpose(x, kernel, strides=2)[:, 0])
        [ 1. 10.  2. 20.]
    """
    op = "conv_transpose"
    x, kernel, images, groups = checks.operands(op, x, kernel, groups, channels_first)
    *shape, per_group, channels = kernel.shape
    if channels != images.channels or channels % groups:
        raise ValueError(
            f"{op}: kernel must end in the {images.channels} channels of x {x.shape}, "
            f"a multiple of {groups} groups, got {kernel.shape}. "
            "Its shape is (*window, C_out / groups, C_in)."
        )
    window = Window.parse(op, tuple(shape), images.sizes, strides, padding, dilation)
    window = _transposed(window, padding, output_padding)
    result = images.shape(window.sizes, per_group * groups)
    limits.check_growth(op, x, result, "strides, dilation and padding")
    bias = _check_bias(op, bias, per_group * groups)
    dtype = _result_dtype(x, kernel, bias)
    convolution = Convolution(window, groups, arguments.precision(op, precision))
    case = Case(convolution, math.prod(images.batch), kernel.shape, dtype, is_transposed=True)
    context = choose_for(op, implementation, [x, kernel], case)

    def convolve(x: Array, kernel: Array, bias: Array | None) -> Array:
        y = primitives.solve(convolution, dict(w=kernel.astype(dtype), y=x.astype(dtype)), context)
        addends = [y] if bias is None else [y, with_rank(bias, y.ndim)]
        return activate(IDENTITY, addends, dtype, context.if_cudnn_is_required)

    return images.apply(convolve, x, kernel, bias)


def _check_bias(op: str, value: Any, features: int) -> Array | None:
    bias = None if value is None else arguments.array(op, "bias", value)
    if bias is not None and bias.shape != (features,):
        raise ValueError(
            f"{op}: bias must have shape ({features},), got {bias.shape}. "
            "Pass one value for each output channel."
        )
    return bias


def _result_dtype(*arrays: Array | None) -> np.dtype:
    return arguments.inexact_dtype(jnp.result_type(*(x for x in arrays if x is not None)))


def _transposed(window: Window, padding: Any, output_padding: Any) -> Window:
    """The window whose output has the sizes of this one's input."""
    op, rank = "conv_transpose", len(window.shape)
    extra = per_axis(op, "output_padding", output_padding, rank, minimum=0)
    if isinstance(padding, str) and padding.upper() in SAME:
        if any(extra):
            raise ValueError(
                f"{op}: output_padding must be 0 with {padding!r}, got {output_padding}. "
                "Pass padding as numbers."
            )
        sizes = tuple(n * stride for n, stride in zip(window.sizes, window.strides, strict=True))
        return Window.parse(op, window.shape, sizes, window.strides, padding, window.dilation)
    if any(e >= max(s, d) for e, s, d in zip(extra, window.strides, window.dilation, strict=True)):
        raise ValueError(
            f"{op}: output_padding must be less than the strides {window.strides} or the dilation, "
            f"got {extra}. Pad the result instead."
        )
    pairs = tuple((low, high - e) for (low, high), e in zip(window.padding, extra, strict=True))
    axes = zip(window.sizes, window.strides, window.spans, pairs, strict=True)
    sizes = tuple((n - 1) * stride + span - sum(pair) for n, stride, span, pair in axes)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(
            f"{op}: padding must leave a result, got {window.padding}, which gives sizes {sizes}. "
            "It is taken off the result here, so pass less."
        )
    return dataclasses.replace(window, padding=pairs, sizes=sizes)
