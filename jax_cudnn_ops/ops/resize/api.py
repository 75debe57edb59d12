"""Resizing of signals, images and volumes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, Context, Op, Shape, arguments, choose, sharding
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.common.windows import Images
from jax_cudnn_ops.ops.resize import native, reference
from jax_cudnn_ops.ops.resize.axis import LONGEST, Axis, Filter

_METHODS = {
    "nearest": "nearest",
    "nearest_floor": "nearest_floor",
    **dict.fromkeys(["linear", "bilinear", "trilinear", "triangle"], "linear"),
    **dict.fromkeys(["cubic", "bicubic", "tricubic"], "cubic"),
}

BACKENDS = (Backend("native", native.resize, slower=native.slower),)
_resize = Op("resize", reference.resize, BACKENDS, witness=lambda x: x)
_resize.def_batch_by_folding()


def _pass(x: Array, context: Context, axes: Sequence[Axis]) -> Array:
    """The op and its gradient save nothing for each other, so each chooses for itself."""
    if context.backend == "native" and not context.is_required:
        context = dataclasses.replace(context, needs=native.needs(axes, x.shape[-1]))
    return _resize(x, context=context, axes=tuple(axes))


@_resize.def_linear
def _(cotangent: Array, x: Any, *, context: Context, axes: Sequence[Axis]) -> Array:
    return _pass(cotangent, context, [axis.transpose() for axis in axes])


def resize(
    x: ArrayLike,
    size: int | Sequence[int],
    method: str | jax.image.ResizeMethod = "linear",
    *,
    align_corners: bool = False,
    antialias: bool = True,
    cubic_coef: float = -0.5,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x` with spatial axes of `size`. With the defaults it is `jax.image.resize`.

    The nearest methods keep any dtype. The others turn integers into floats.

    Args:
        x: `(*batch, *spatial, C)`.
        size: one for each of 1 to 3 spatial axes. An int is for all but the batch and the channels.
        method: `"nearest"`, `"linear"`, `"cubic"` or another of JAX's names for those, or
            `"nearest_floor"`, which is PyTorch's `"nearest"`.
        align_corners: whether the outer pixels' centres stay in place, and not their edges.
        antialias: whether a linear or cubic filter widens along an axis that shrinks.
        cubic_coef: the cubic filter's slope at a distance of one pixel. PyTorch's is -0.75.
        channels_first: whether the arrays are `(*batch, C, *spatial)`.

    Examples:
        >>> print(jco.resize(jnp.array([[0.0], [1.0]]), (4,))[:, 0])
        [0.   0.25 0.75 1.  ]
    """
    op = "resize"
    x = arguments.array(op, "x", x)
    sizes = _sizes(op, x, size)
    images = Images.parse(op, "x", x, len(sizes), channels_first)
    if any(old == 0 and new != 0 for old, new in zip(images.sizes, sizes, strict=True)):
        raise ValueError(
            f"{op}: x must have a pixel along each axis to fill, got {x.shape} for size {sizes}. "
            "Pass an array that is not empty."
        )
    if any(limits.exceeds(n, LONGEST) for n in (*images.sizes, *sizes)):
        raise ValueError(
            f"{op}: a spatial axis must have under 2^29 pixels, got {images.sizes} for size "
            f"{sizes}. Resize a longer one in parts."
        )
    shape = images.shape(sizes, images.channels)
    limits.check_growth(op, x, shape, "size")
    weighing = _filter(op, method, align_corners, antialias, cubic_coef)
    x = x if weighing.is_nearest else arguments.inexact(x)
    axes = tuple(Axis(*pair, weighing) for pair in zip(images.sizes, sizes, strict=True))
    planes = math.prod(images.batch) * images.channels
    context = choose(op, implementation, BACKENDS, [x], axes, planes, sizes=sizes)

    def run(x: Array) -> Array:
        """With the channels first, each is an image of its own."""
        items = (planes, 1) if images.channels_first else (math.prod(images.batch), images.channels)
        x = x.reshape(items[0], *images.sizes, items[1])
        return _pass(x, context, axes).reshape(shape)

    return sharding.keep_batch_sharded(run, [x], (x, 0 if images.batch else None), 0)


def _sizes(op: str, x: Array, size: Any) -> Shape:
    sizes = size if arguments.is_sequence(size) else [size] * max(x.ndim - 2, 1)
    if not 1 <= len(sizes) <= 3 or len(sizes) >= x.ndim:
        raise ValueError(
            f"{op}: size must give 1 to 3 spatial axes of x, which also has channels, got "
            f"{size!r} for {x.shape}. Leave the batch and the channels out of size, and for one "
            "channel add an axis of size 1 to x."
        )
    return tuple(arguments.size(op, "size", n) for n in sizes)


def _filter(op: str, method: Any, align_corners: Any, antialias: Any, cubic_coef: Any) -> Filter:
    name = method.name.lower() if isinstance(method, jax.image.ResizeMethod) else method
    cubic_coef = arguments.number(op, "cubic_coef", cubic_coef)
    if not -3 <= cubic_coef <= 0:  # Outside, the filter no longer falls from its centre.
        raise ValueError(
            f"{op}: cubic_coef must lie in [-3, 0], got {cubic_coef}. "
            "Pass -0.5 as JAX does, or -0.75 as PyTorch does."
        )
    return Filter(
        _METHODS[arguments.choice(op, "method", name, _METHODS)],
        arguments.flag(op, "align_corners", align_corners),
        arguments.flag(op, "antialias", antialias),
        cubic_coef,
    )
