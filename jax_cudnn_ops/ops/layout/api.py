"""Changes of layout: transposition, padding and the folding of image blocks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_ops.core import (
    FLOATS,
    Backend,
    Implementation,
    Need,
    Shape,
    arguments,
    choose,
    sharding,
)
from jax_cudnn_ops.core.dtypes import promote
from jax_cudnn_ops.ops.common import elementwise, limits
from jax_cudnn_ops.ops.layout.permute import permute
from jax_cudnn_ops.ops.layout.slices import Slice, copy_slices
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial

_SLOW_PERMUTATION = "cuDNN permutes more slowly than XLA"


def _slower_transform(x: Array, order: Shape, widths: Any, dtype: np.dtype) -> str | None:
    if order != tuple(range(x.ndim)):
        return _SLOW_PERMUTATION
    is_padded = any(map(any, widths))
    return "cuDNN pads one axis at a time" if is_padded else elementwise.slower([x], dtype)


_TRANSFORM_BACKENDS = (Backend("cudnn", slower=_slower_transform, needs=Need.EAGER_CALL),)
_BLOCK_BACKENDS = (Backend("cudnn", slower=_SLOW_PERMUTATION),)


def transform(
    x: ArrayLike,
    *,
    permutation: Sequence[int] | None = None,
    padding: Sequence[tuple[int, int]] | None = None,
    scale: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Transposes `x`, then pads it with zeros, scales it and casts it.

    Args:
        x: any array.
        permutation: the axes of `x` in their new order.
        padding: one `(low, high)` pair for each axis of the transposed array.
        scale: a differentiable scalar.
        dtype: of the result. By default that of `scale * x`.

    Examples:
        >>> jco.transform(jnp.ones((2, 3)), permutation=(1, 0), padding=((0, 0), (1, 2))).shape
        (3, 5)
    """
    x = arguments.array("transform", "x", x)
    order, widths = _check_permutation(permutation, x.shape), _check_padding(padding, x.shape)
    if widths:
        padded = tuple(x.shape[axis] + sum(pair) for axis, pair in zip(order, widths, strict=True))
        limits.check_growth("transform", x, padded, "padding")
    factors = arguments.scale("transform", "scale", scale)
    promoted = jnp.result_type(x, *factors)
    result_dtype = promoted if dtype is None else _check_dtype(dtype)
    product_dtype = result_dtype if promoted in FLOATS and result_dtype in FLOATS else promoted
    case = x, order, widths, promote(promoted, result_dtype)
    context = choose("transform", implementation, _TRANSFORM_BACKENDS, [x], *case)
    y = permute(x, order, context)
    for axis, (low, high) in enumerate(widths):
        size = y.shape[axis]
        y = copy_slices([y], [Slice(0, low, size)], axis, low + size + high, context)
    return polynomial([[y, *factors]], product_dtype, context).astype(result_dtype)


def space_to_depth(
    x: ArrayLike,
    block: int,
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Folds `block` by `block` squares into bands: `(*batch, H, W, C)` to
    `(*batch, H / block, W / block, block * block * C)`.

    The pixel at `(i, j)` of a square puts its band `c` at `(i * block + j) * C + c`.
    With `channels_first`, images are `(*batch, C, H, W)`.

    Examples:
        >>> print(jco.space_to_depth(jnp.arange(4.0).reshape(1, 2, 2, 1), 2))
        [[[[0. 1. 2. 3.]]]]
    """
    op = "space_to_depth"
    x, block, (height, width, bands) = _check_images(op, x, block, channels_first)
    if height % block or width % block:
        raise ValueError(
            f"{op}: block must divide the height {height} and width {width} of x {x.shape}, "
            f"got {block}. Pad the images, or check channels_first."
        )
    sizes = dict(h=height // block, w=width // block, i=block, j=block, c=bands)
    return _rearrange(op, x, *_LAYOUTS[bool(channels_first)], sizes, implementation)


def depth_to_space(
    x: ArrayLike,
    block: int,
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """The inverse of `space_to_depth`: `(*batch, H, W, block * block * C)` to
    `(*batch, H * block, W * block, C)`.

    Examples:
        >>> jco.depth_to_space(jnp.ones((1, 3, 3, 8)), 2).shape
        (1, 6, 6, 2)
    """
    op = "depth_to_space"
    x, block, (height, width, bands) = _check_images(op, x, block, channels_first)
    if bands % block**2:
        raise ValueError(
            f"{op}: the square of block must divide the {bands} bands of x {x.shape}, "
            f"got {block}. Choose another block, or check channels_first."
        )
    sizes = dict(h=height, w=width, i=block, j=block, c=bands // block**2)
    unfolded, folded = _LAYOUTS[bool(channels_first)]
    return _rearrange(op, x, folded, unfolded, sizes, implementation)


# The factors of each image axis, unfolded and folded, by `channels_first`.
_LAYOUTS = {False: ("hi wj c", "h w ijc"), True: ("c hi wj", "ijc h w")}


def _rearrange(
    op: str,
    x: Array,
    before: str,
    after: str,
    sizes: dict[str, int],
    implementation: Implementation | None,
) -> Array:
    batch, factors = x.shape[:-3], before.replace(" ", "")
    order = (*range(len(batch)), *(len(batch) + factors.index(f) for f in after.replace(" ", "")))
    context = choose(op, implementation, _BLOCK_BACKENDS, [x])
    y = permute(sharding.reshape_behind(x, len(batch), [sizes[f] for f in factors]), order, context)
    image = [math.prod(sizes[f] for f in axis) for axis in after.split()]
    return sharding.reshape_behind(y, len(batch), image)


def _check_images(op: str, x: Any, block: Any, channels_first: bool) -> tuple[Array, int, Shape]:
    """Returns `x`, `block`, and the height, width and bands."""
    x = arguments.array(op, "x", x)
    if x.ndim < 3:
        raise ValueError(
            f"{op}: x must have a height, a width and bands, got shape {x.shape}. "
            "Add the missing axes with size 1."
        )
    is_first = arguments.flag(op, "channels_first", channels_first)
    sizes = (*x.shape[-2:], x.shape[-3]) if is_first else x.shape[-3:]
    return x, arguments.size(op, "block", block, minimum=1), sizes


def _check_permutation(permutation: Any, shape: Shape) -> tuple[int, ...]:
    if permutation is None:
        return tuple(range(len(shape)))
    order = arguments.axes("transform", permutation, shape, name="permutation")
    if len(order) != len(shape):
        raise ValueError(
            f"transform: permutation must name all {len(shape)} axes of x {shape}, got {order}. "
            "List the axes that stay in place too."
        )
    return order


def _check_padding(padding: Any, shape: Shape) -> list[list[int]]:
    if padding is None:
        return []
    if not (
        arguments.is_sequence(padding)
        and len(padding) == len(shape)
        and all(arguments.is_sequence(pair) and len(pair) == 2 for pair in padding)
    ):
        raise ValueError(
            f"transform: padding must hold {len(shape)} (low, high) pairs, one for each axis of x "
            f"{shape}, got {padding!r}. Use (0, 0) for an axis without padding."
        )
    return [
        [arguments.integer("transform", "padding", width, minimum=0) for width in pair]
        for pair in padding
    ]


def _check_dtype(dtype: Any) -> np.dtype:
    try:
        if arguments.is_numeric(jnp.dtype(dtype)):
            return jax.dtypes.canonicalize_dtype(dtype)
    except TypeError:
        pass
    raise TypeError(
        f"transform: dtype must be a numeric type, got {dtype!r}. Pass one such as jnp.bfloat16."
    )
