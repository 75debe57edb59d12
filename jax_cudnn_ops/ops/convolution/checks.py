"""The arguments that convolutions share."""

from typing import Any

from jax import Array

from jax_cudnn_ops.core import Shape, arguments
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.common.windows import SAME, Images, Padding, Window, per_axis

_LAYOUT_HINT = "The window comes first, and channels_first=True applies to x alone."


def operands(
    op: str, x: Any, kernel: Any, groups: Any, channels_first: bool
) -> tuple[Array, Array, Images, int]:
    x, kernel = arguments.array(op, "x", x), arguments.array(op, "kernel", kernel)
    if not 3 <= kernel.ndim <= 5 or 0 in kernel.shape[:-2]:
        raise ValueError(
            f"{op}: kernel must have 1 to 3 window axes, none empty, and two of channels, "
            f"got {kernel.shape}. {_LAYOUT_HINT}"
        )
    images = Images.parse(op, "x", x, kernel.ndim - 2, channels_first)
    return x, kernel, images, arguments.integer(op, "groups", groups, minimum=1)


def window(
    op: str,
    x: Array,
    kernel: Array,
    images: Images,
    groups: int,
    strides: Any,
    padding: Any,
    dilation: Any,
) -> Window:
    """Of a forward convolution, whose kernel must suit `images`."""
    *shape, per_group, features = kernel.shape
    if per_group * groups != images.channels or features % groups:
        raise ValueError(
            f"{op}: kernel must have shape (*window, {images.channels} / {groups}, a multiple of "
            f"{groups}) to match x {x.shape} and groups, got {kernel.shape}. {_LAYOUT_HINT}"
        )
    if isinstance(padding, str):
        padding = arguments.choice(op, "padding", padding.upper(), (*SAME, "VALID", "CAUSAL"))
        padding = _causal(op, shape, dilation) if padding == "CAUSAL" else padding
    found = Window.parse(op, tuple(shape), images.sizes, strides, padding, dilation)
    limits.check_growth(op, x, images.shape(found.output_sizes, features), "padding")
    return found


def residual(op: str, value: Any, result: Shape) -> Array | None:
    array = None if value is None else arguments.array(op, "residual", value)
    if array is not None and array.shape != result:
        raise ValueError(
            f"{op}: residual must have the result's shape {result}, got {array.shape}. "
            "Broadcast it, or check strides and padding."
        )
    return array


def _causal(op: str, shape: list[int], dilation: Any) -> Padding:
    if len(shape) != 1:
        raise ValueError(
            f'{op}: padding "CAUSAL" needs a window of one axis, got {tuple(shape)}. '
            "Pass a (low, high) pair for each axis."
        )
    return [((shape[0] - 1) * per_axis(op, "dilation", dilation, 1)[0], 0)]
