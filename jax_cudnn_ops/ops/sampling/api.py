"""The spatial transformer: a grid of points, and an image's values at them."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_cudnn_ops.core import Backend, BatchOp, Need, arguments, choose, linear_op, sharding
from jax_cudnn_ops.core.dtypes import FLOATS, accumulator, promote
from jax_cudnn_ops.core.settings import Implementation
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.sampling import cudnn, native, reference
from jax_cudnn_ops.ops.sampling.reference import Sampler

_MOST_POINTS = 10**9 - 1

GRID_BACKENDS = (
    Backend("cudnn", cudnn.affine_grid, cudnn.unsupported_grid, needs=Need.EAGER_CALL),
)
SAMPLE_BACKENDS = (
    Backend("native", native.grid_sample),
    Backend("cudnn", cudnn.grid_sample, cudnn.unsupported, cudnn.slower),
)
_affine_grid = linear_op("affine_grid", reference.affine_grid, GRID_BACKENDS)
_grid_sample = BatchOp("grid_sample", reference.grid_sample, SAMPLE_BACKENDS)


def affine_grid(
    theta: ArrayLike,
    size: Sequence[int],
    align_corners: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the points `theta @ (x, y, 1)` for each pixel, as PyTorch does: `(N, H, W, 2)`.

    For a volume they are `theta @ (x, y, z, 1)`: `(N, D, H, W, 3)`. They are float32 or wider,
    since 16 bits cannot tell the pixels of a large image apart.

    Args:
        theta: `(N, 2, 3)`, or `(N, 3, 4)` for a volume.
        size: `(H, W)`, or `(D, H, W)`.
        align_corners: whether -1 and 1 are the centres of the outer pixels, and not their edges.

    Examples:
        >>> print(jco.affine_grid(jnp.eye(2, 3)[None], (1, 2))[0, 0])
        [[-0.5  0. ]
         [ 0.5  0. ]]
    """
    op = "affine_grid"
    theta = arguments.inexact(arguments.real(op, "theta", theta))
    if theta.shape[1:] not in ((2, 3), (3, 4)):
        raise ValueError(
            f"{op}: theta must have shape (N, 2, 3) or (N, 3, 4), got {theta.shape}. "
            "For one transform add a batch axis with theta[None]."
        )
    rank = theta.shape[1]
    if not arguments.is_sequence(size) or len(size) != rank:
        raise ValueError(
            f"{op}: size must be ({', '.join('DHW'[-rank:])}) to match theta {theta.shape}, "
            f"got {size!r}. Leave out the batch and the channels."
        )
    sizes = tuple(arguments.size(op, "size", n) for n in size)
    if limits.exceeds(math.prod(sizes), _MOST_POINTS):
        raise ValueError(
            f"{op}: a grid must have under 10^9 points, got size {sizes}. "
            "Pass a smaller size, and warp a larger image in tiles."
        )
    limits.check_growth(op, theta, (theta.shape[0], *sizes, rank), "size")
    align_corners = arguments.flag(op, "align_corners", align_corners)
    context = choose(op, implementation, GRID_BACKENDS, [theta], sizes, sizes=sizes)

    def points(theta: Array) -> Array:
        wide = theta.astype(accumulator(theta.dtype))
        extents = [reference.extent(n, align_corners, wide.dtype) for n in sizes[::-1]]
        scaled = wide * jnp.array([[[*extents, 1]]], wide.dtype)
        return _affine_grid(scaled, context=context, sizes=sizes)

    return sharding.keep_batch_sharded(points, [theta], (theta, 0), 0)


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    channels_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the images' values at the grid's points, as PyTorch does: `(N, H_out, W_out, C)`.

    The result has the type that `x` and `grid` promote to.

    Args:
        x: `(N, H, W, C)`, or volumes `(N, D, H, W, C)`.
        grid: `(N, H_out, W_out, 2)`, of `(x, y)` from -1 to 1 across the image. For volumes it
            is `(N, D_out, H_out, W_out, 3)`, of `(x, y, z)`, and the result has `D_out` too.
        mode: `"bilinear"`, `"nearest"` or `"bicubic"`, by those names for volumes too.
        padding_mode: what lies outside: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: whether -1 and 1 are the centres of the outer pixels, and not their edges.
        channels_first: whether `x` and the result have `C` after `N`.

    Examples:
        >>> x = jnp.array([[1.0, 2.0], [3.0, 4.0]])[None, :, :, None]
        >>> print(jco.grid_sample(x, jnp.zeros((1, 1, 1, 2))))
        [[[[2.5]]]]
    """
    op = "grid_sample"
    x, grid = arguments.real(op, "x", x), arguments.real(op, "grid", grid)
    sampler = Sampler(
        arguments.choice(op, "mode", mode, reference.MODES),
        arguments.choice(op, "padding_mode", padding_mode, reference.PADDING_MODES),
        arguments.flag(op, "align_corners", align_corners),
        arguments.flag(op, "channels_first", channels_first),
    )
    rank = x.ndim - 2
    if rank not in (2, 3) or 0 in sampler.sizes(x):
        raise ValueError(
            f"{op}: x must be a batch of images or volumes with at least one pixel, got {x.shape}. "
            "Add axes of size 1 for a batch or channels that it lacks."
        )
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        sizes, point = ", ".join(f"{n}_out" for n in "DHW"[-rank:]), ", ".join("xyz"[:rank])
        raise ValueError(
            f"{op}: grid must have shape ({x.shape[0]}, {sizes}, {rank}) to match x {x.shape}, "
            f"got {grid.shape}. Pass one ({point}) for each output pixel of each item."
        )
    return _sample(x, grid, sampler, implementation)


def sample_pixels(x: Array, places: Array, mode: str) -> Array:
    """Private. `grid_sample` at places counted in pixels, which no rounding moves off a pixel."""
    return _sample(x, places, Sampler(mode, "zeros", False, False, in_pixels=True), None)


def _sample(x: Array, grid: Array, sampler: Sampler, implementation: str | None) -> Array:
    dtype = arguments.inexact_dtype(promote(x, grid))
    context = choose("grid_sample", implementation, SAMPLE_BACKENDS, [x, grid], x, sampler)
    wide = dtype if context.backend == "native" else accumulator(dtype)

    def as_float(a: Array) -> Array:
        """Our kernels read each operand in its own dtype."""
        return a.astype(a.dtype if a.dtype in FLOATS and a.itemsize < dtype.itemsize else wide)

    def sample(*operands: Array) -> Array:
        y = _grid_sample(*map(as_float, operands), context=context, sampler=sampler)
        return y.astype(dtype)

    return sharding.keep_batch_sharded(sample, (x, grid), (x, 0), 0)
