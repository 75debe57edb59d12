"""The spatial transformer: a grid of points, and an image's values at them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.backend import Kernel, dispatch
from jax_cudnn_ops.core.dtypes import FLOATS, accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.linear import LinearMap
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.ops.sampling import reference as interpolation
from jax_cudnn_ops.ops.sampling.native import NativeSampler
from jax_cudnn_ops.runtime import legacy

_MOST_CHANNELS = 1024
_FEW_CHANNELS = 4


def affine_grid(
    theta: ArrayLike,
    size: Sequence[int],
    align_corners: bool = False,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the points `theta @ (x, y, 1)` for each pixel, as PyTorch does: `(N, H, W, 2)`.

    Args:
        theta: `(N, 2, 3)`.
        size: `(H, W)`.
        align_corners: whether -1 and 1 are the centres of the outer pixels, and not their edges.

    Examples:
        >>> print(jco.affine_grid(jnp.eye(2, 3)[None], (1, 2))[0, 0])
        [[-0.5  0. ]
         [ 0.5  0. ]]
    """
    op = "affine_grid"
    theta = arguments.inexact(arguments.real(op, "theta", theta))
    if theta.shape[1:] != (2, 3):
        raise ValueError(
            f"{op}: theta must have shape (N, 2, 3), got {theta.shape}. "
            "For one transform add a batch axis with theta[None]."
        )
    if not arguments.is_sequence(size) or len(size) != 2:
        raise ValueError(
            f"{op}: size must be (H, W), got {size!r}. Leave out the batch and the channels."
        )
    height, width = (arguments.size(op, "size", n) for n in size)

    def compute(options: Options) -> Array:
        def points(theta: Array) -> Array:
            wide = theta.astype(accumulator(theta.dtype))
            extents = [_extent(n, bool(align_corners), wide.dtype) for n in (width, height)]
            scaled = wide * jnp.array([[[*extents, 1]]], wide.dtype)
            return _AlignedGrid(height, width)(scaled, options).astype(theta.dtype)

        return sharding.keep_batch_sharded(points, [theta], (theta, 0), 0)

    def objection() -> str | None:
        return None if theta.dtype.itemsize > 2 else "XLA writes a 16-bit grid in one pass"

    return dispatch(op, compute, [theta], implementation, objection, sizes=(height, width))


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

    Args:
        x: `(N, H, W, C)`.
        grid: `(N, H_out, W_out, 2)`, of `(x, y)` from -1 to 1 across the image.
        mode: `"bilinear"`, `"nearest"` or `"bicubic"`.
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
    if x.ndim != 4 or 0 in (x.shape[2:] if channels_first else x.shape[1:3]):
        raise ValueError(
            f"{op}: x must be a batch of images with at least one pixel, got {x.shape}. "
            "Add axes of size 1 for a batch or channels that it lacks."
        )
    if grid.ndim != 4 or (grid.shape[0], grid.shape[3]) != (x.shape[0], 2):
        raise ValueError(
            f"{op}: grid must have shape ({x.shape[0]}, H_out, W_out, 2) to match x {x.shape}, "
            f"got {grid.shape}. Pass one (x, y) for each output pixel of each image."
        )
    sampler = _Sampler(
        arguments.choice(op, "mode", mode, interpolation.MODES),
        arguments.choice(op, "padding_mode", padding_mode, interpolation.PADDING_MODES),
        bool(align_corners),
        bool(channels_first),
    )
    dtype = arguments.inexact_dtype(jnp.result_type(x, grid))

    def compute(options: Options) -> Array:
        def sample(*operands: Array) -> Array:
            wide = [a.astype(accumulator(dtype)) for a in operands]
            return sampler.run(*wide, options=options).astype(dtype)

        return sharding.keep_batch_sharded(sample, (x, grid), (x, 0), 0)

    def on_kernel(options: Options) -> Array:
        def sample(*operands: Array) -> Array:
            is_narrower = [a.dtype in FLOATS and a.itemsize < dtype.itemsize for a in operands]
            floats = [
                a.astype(a.dtype if is_kept else dtype)
                for a, is_kept in zip(operands, is_narrower, strict=True)
            ]
            return reserve.run(NativeSampler(*dataclasses.astuple(sampler)), floats, options)[0]

        return sharding.keep_batch_sharded(sample, (x, grid), (x, 0), 0)

    def objection() -> str | None:
        if not channels_first and x.shape[3] > _FEW_CHANNELS:
            return f"XLA is faster than cuDNN for over {_FEW_CHANNELS} channels last"
        return sampler.limit()

    return dispatch(
        op, compute, [x, grid], implementation, objection, Kernel(on_kernel, lambda: None)
    )


def _numpy_for(size: Any) -> Any:
    """NumPy divides exactly, where a GPU may not, but takes no symbolic size."""
    return np if isinstance(size, int) else jnp


def _extent(size: int, align_corners: bool, dtype: np.dtype) -> Any:
    """Where the last pixel's centre lies. An only pixel lies at zero."""
    xp = _numpy_for(size)
    return xp.asarray(size - 1, dtype) / xp.maximum(1, xp.asarray(size - int(align_corners), dtype))


def _refuse_atomics(options: Options) -> None:
    if options.deterministic:
        raise UnsupportedError("cuDNN's gradient of a spatial transformer is not deterministic")


@dataclasses.dataclass(frozen=True)
class _AlignedGrid(LinearMap):
    height: int
    width: int

    def reference(self, theta: Array) -> Array:
        def spaced(count: int) -> Any:
            xp = _numpy_for(count)
            last = xp.asarray(count - 1, theta.dtype)
            return (2 * xp.arange(count, dtype=theta.dtype) - last) / xp.maximum(last, 1)

        xs, ys = spaced(self.width)[None, None, :, None], spaced(self.height)[None, :, None, None]
        along_x, along_y, centre = jnp.unstack(theta[:, None, None], axis=-1)
        return along_x * xs + along_y * ys + centre

    def forward(self, options: Options, x: Array, shape: Shape) -> Array:
        grid = ShapeDtypeStruct(shape, x.dtype)
        return legacy.layer("grid", [x[:, None]], [grid], channels_first=True, backward=False)[0]

    def transposed(self, options: Options, y: Array, shape: Shape) -> Array:
        _refuse_atomics(options)
        theta = ShapeDtypeStruct((len(y), 1, 2, 3), y.dtype)
        return legacy.layer("grid", [y], [theta], channels_first=True, backward=True)[0][:, 0]


class _Sampler(interpolation.Sampler):
    def limit(self) -> str | None:
        if (self.mode, self.padding_mode) == ("bilinear", "zeros"):
            return None
        return 'cuDNN samples only with "bilinear" and "zeros"'

    def run(self, x: Array, grid: Array, *, options: Options) -> Array:
        if options.implementation == "xla" or x.size == 0:
            return self.reference(x, grid)[0]
        if limit := self.limit():
            raise UnsupportedError(limit)
        band = self.band
        parts = jnp.split(x, list(range(_MOST_CHANNELS, x.shape[band], _MOST_CHANNELS)), band)
        return jnp.concatenate([reserve.run(self, [p, grid], options)[0] for p in parts], band)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        (x, grid), first = operands, self.channels_first
        if not self.align_corners:
            x, grid = self._widen(x), grid * self._stretch(x)
        item = (x.shape[1], *grid.shape[1:3]) if first else (*grid.shape[1:3], x.shape[3])

        def kernel(*part: Array) -> list[Array]:
            y = ShapeDtypeStruct((len(part[0]), *item), x.dtype)
            layouts = first, True, first
            return legacy.layer("sampler", part, [y], channels_first=layouts, backward=False)

        return sharding.map_items(kernel, [x, grid], math.prod(item))

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Any:
        _refuse_atomics(context.options)
        (x, grid), first = saved.operands, self.channels_first

        def kernel(*part: Array) -> list[Array]:
            types, layouts = [type_of(a) for a in part[:2]], (first, True, first, first, True)
            return legacy.layer("sampler", part, types, channels_first=layouts, backward=True)

        if self.align_corners:
            return sharding.map_items(kernel, [x, grid, *cotangents])
        stretch = self._stretch(x)
        aligned = [self._widen(x), self._off_centres(x, grid) * stretch]
        dx, dgrid = sharding.map_items(kernel, [*aligned, *cotangents])
        corner = [(wide - n) // 2 for wide, n in zip(dx.shape, x.shape, strict=True)]
        return lax.slice(dx, corner, np.add(corner, x.shape).tolist()), dgrid * stretch

    def _sizes(self, x: Array) -> np.ndarray:
        """The width and the height, to broadcast against a grid."""
        height, width = x.shape[2:] if self.channels_first else x.shape[1:3]
        return np.array([[[[width, height]]]], x.dtype)

    def _widen(self, x: Array) -> Array:
        """cuDNN's corners are aligned, and for that one pixel is too few."""
        spatial = (2, 3) if self.channels_first else (1, 2)
        return jnp.pad(x, [(int(i in spatial and n == 1),) * 2 for i, n in enumerate(x.shape)])

    def _stretch(self, x: Array) -> np.ndarray:
        """Takes a point to the same place in the widened image, with aligned corners."""
        sizes = self._sizes(x)
        return sizes / np.where(sizes == 1, 2, sizes - 1)

    def _off_centres(self, x: Array, grid: Array) -> Array:
        """The slope jumps at a pixel's centre, so rounding must not take a point across one."""
        sizes = self._sizes(x)
        place, margin = interpolation.pixels(grid, sizes, False), 2 * np.finfo(x.dtype).eps * sizes
        fraction = place - jnp.floor(place)
        return grid + (jnp.clip(fraction, margin, 1 - margin) - fraction) * (2 / sizes)
