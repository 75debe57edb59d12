"""Changes of layout: transposition, padding and the folding of image blocks."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_ops.core import arguments
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.sharding import map_groups, reshape_behind
from jax_cudnn_ops.ops.common.shapes import collapse, shifted
from jax_cudnn_ops.ops.layout.primitives import Piece, splice
from jax_cudnn_ops.ops.pointwise import cudnn as elementwise
from jax_cudnn_ops.ops.pointwise.polynomial import polynomial
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.program import Step, View, packed_strides

_SLOW_PERMUTATION = "cuDNN permutes more slowly than XLA"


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
    factors = arguments.scale("transform", "scale", scale)
    promoted = jnp.result_type(x, *factors)
    result_dtype = promoted if dtype is None else _check_dtype(dtype)
    product_dtype = result_dtype if promoted in FLOATS and result_dtype in FLOATS else promoted

    def compute(options: Options) -> Array:
        y = permute(x, order, options)
        for axis, (low, high) in enumerate(widths):
            size = y.shape[axis]
            y = splice([y], [Piece(0, low, size)], axis, low + size + high, options)
        return polynomial([[y, *factors]], product_dtype, options).astype(result_dtype)

    def objection() -> str | None:
        if order != tuple(range(x.ndim)):
            return _SLOW_PERMUTATION
        if any(map(any, widths)):
            return "cuDNN pads one axis at a time"
        return elementwise.objection([x], jnp.promote_types(promoted, result_dtype))

    return dispatch("transform", compute, [x], implementation, objection)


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

    def compute(options: Options) -> Array:
        y = permute(reshape_behind(x, len(batch), [sizes[f] for f in factors]), order, options)
        image = [math.prod(sizes[f] for f in axis) for axis in after.split()]
        return reshape_behind(y, len(batch), image)

    return dispatch(op, compute, [x], implementation, lambda: _SLOW_PERMUTATION)


def _check_images(op: str, x: Any, block: Any, channels_first: bool) -> tuple[Array, int, Shape]:
    """Returns `x`, `block`, and the height, width and bands."""
    x = arguments.array(op, "x", x)
    if x.ndim < 3:
        raise ValueError(
            f"{op}: x must have a height, a width and bands, got shape {x.shape}. "
            "Add the missing axes with size 1."
        )
    sizes = (*x.shape[-2:], x.shape[-3]) if channels_first else x.shape[-3:]
    return x, arguments.integer(op, "block", block, minimum=1), sizes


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


def permute(x: Array, order: tuple[int, ...], options: Options) -> Array:
    return x if order == tuple(range(x.ndim)) else _permute(x, order=order, options=options)


def _permute_reference(x: Array, *, order: tuple[int, ...]) -> Array:
    return jnp.transpose(x, order)


def _permute_route(context: Context, x: Array, *, order: tuple[int, ...]) -> Array:
    # A leading axis that moves is cut into groups too: XLA then puts the groups in their place.
    def kernel(x: Array) -> Array:
        shape = tuple(x.shape[axis] for axis in order)
        source = [packed_strides(x.shape)[axis] for axis in order]
        # Neighbours merge where the source's strides are in proportion to the packed ones.
        ratios = [Fraction(a, b) for a, b in zip(source, packed_strides(shape), strict=True)]
        dims, merged = collapse(shape, ratios)
        if len(dims) > 8:
            raise UnsupportedError(f"cuDNN permutes at most 8 axes, not {len(dims)}")
        strides = [int(r * s) for r, s in zip(merged, packed_strides(dims), strict=True)]
        ones = max(0, 4 - len(dims))
        dims, strides = (1,) * ones + dims, [x.size] * ones + strides
        step = Step("transform", [View(0, dims, tuple(strides)), View.packed(1, dims)])
        return custom_call.run([step], [x], ShapeDtypeStruct(shape, x.dtype))

    groups = map_groups(kernel, [x], shards=context.shards(x.shape[0]), elements=x.size)
    return jnp.moveaxis(groups, 0, order.index(0)).reshape([x.shape[axis] for axis in order])


_permute = Op("permute", _permute_reference, _permute_route)


@_permute.def_linear
def _permute_transpose(
    cotangent: Array, x: Any, *, order: tuple[int, ...], options: Options
) -> Array:
    return _permute(cotangent, order=tuple(map(order.index, range(len(order)))), options=options)


@_permute.def_batch
def _permute_batch(x: Array, *, order: tuple[int, ...], options: Options) -> Array:
    return _permute(x, order=(0, *shifted(order)), options=options)
