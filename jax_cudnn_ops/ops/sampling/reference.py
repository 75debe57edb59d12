"""The spatial transformer in `jax.numpy`. A sample is a weighted sum of the pixels around it."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import accumulator
from jax_cudnn_ops.core.dtypes import promote

MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")

_SHARPNESS = -0.75  # Of the cubic kernel, as in PyTorch.
FAR = 1e20  # Outside any image, and still finite when counted in pixels.
_LONGEST_TABLE = 4096  # Points along an axis that the program may hold as a constant.
_FEW_POINTS = 2**19  # Up to here, a grid's gradient takes longer to launch than to run.

Tap = tuple[Array, Array]
"""A pixel's index along one axis, which is -1 outside the image, and its weight."""


@dataclasses.dataclass(frozen=True)
class Sampler:
    mode: str
    padding_mode: str
    align_corners: bool
    channels_first: bool

    @property
    def band(self) -> int:
        return 1 if self.channels_first else 3


def affine_grid(theta: Array, *, height: int, width: int) -> Array:
    """With aligned corners. NumPy divides exactly, where a GPU may be off in the last digit."""

    def spaced(count: int) -> Any:
        xp = np if isinstance(count, int) and count <= _LONGEST_TABLE else jnp
        last = xp.asarray(count - 1, theta.dtype)
        return (2 * xp.arange(count, dtype=theta.dtype) - last) / xp.maximum(last, 1)

    xs, ys = spaced(width)[None, None, :, None], spaced(height)[None, :, None, None]
    theta, points = theta[:, None, None], theta.shape[0] * height * width
    if isinstance(points, int) and points <= _FEW_POINTS:
        # One product has one sum as its gradient. That saves launches, but leaves lanes idle.
        column = jnp.arange(3)
        basis = jnp.where(column == 0, xs[..., None], jnp.where(column == 1, ys[..., None], 1))
        along_x, along_y, centre = jnp.unstack(theta * basis, axis=-1)
        return along_x + along_y + centre
    along_x, along_y, centre = jnp.unstack(theta, axis=-1)
    return along_x * xs + along_y * ys + centre


def extent(size: int, align_corners: bool, dtype: np.dtype) -> Any:
    """Where the last pixel's centre lies. An only pixel lies at zero."""
    xp = np if isinstance(size, int) else jnp
    return xp.asarray(size - 1, dtype) / xp.maximum(1, xp.asarray(size - int(align_corners), dtype))


def grid_sample(x: Array, grid: Array, *, sampler: Sampler) -> Array:
    """A point that is not finite gives NaN, unless a border catches it."""
    dtype = promote(x, grid)
    x, grid = (a.astype(accumulator(dtype)) for a in (x, grid))
    x = jnp.moveaxis(x, sampler.band, 3)
    along_y = _taps(grid[..., 1], x.shape[1], sampler)
    along_x = _taps(grid[..., 0], x.shape[2], sampler)
    # One gather for all taps, so that the gradient is one scatter.
    taps = [(i, j, a * b) for (i, a), (j, b) in itertools.product(along_y, along_x)]
    rows, columns, weights = (jnp.stack(part, -1) for part in zip(*taps, strict=True))
    y = jnp.sum(jax.vmap(_pick)(x, rows, columns) * weights[..., None], -2)
    return jnp.moveaxis(y, 3, sampler.band).astype(dtype)


def pixels(points: Array, size: Any, align_corners: bool, *, has_border: bool = False) -> Array:
    """Where points lie along an axis, with the pixels' centres at whole numbers.

    One so far out that its place would overflow comes nearer. A border also catches infinity.
    """
    span = size - int(align_corners)
    is_far = (jnp.abs(points) > FAR) & (jnp.isfinite(points) | has_border)
    # This also keeps the product from fusing with the subtraction. XLA may do that for a tap's
    # index and not for its weight, which then disagree by a whole pixel.
    doubled = jnp.where(is_far, jnp.sign(points) * FAR * span, (points + 1) * span)
    return (doubled if align_corners else doubled - 1) / 2


def _pick(image: Array, rows: Array, columns: Array) -> Array:
    return image.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _taps(points: Array, size: int, sampler: Sampler) -> list[Tap]:
    mode, padding_mode, align_corners = sampler.mode, sampler.padding_mode, sampler.align_corners

    def confine(place: Array) -> Array:
        if padding_mode == "reflection":
            place = _reflect(place, size, align_corners)
        if padding_mode == "zeros":
            return place
        return jnp.where(place <= 0, 0, jnp.where(place >= size - 1, size - 1, place))

    def tap(place: Array, weight: Array) -> Tap:
        is_inside = (place >= 0) & (place <= size - 1)
        return jnp.where(is_inside, place, -1).astype(jnp.int32), weight

    place = pixels(points, size, align_corners, has_border=padding_mode == "border")
    if mode == "bicubic":
        start = jnp.floor(place)
        return [tap(confine(start + i), _cubic(place - start, i)) for i in (-1, 0, 1, 2)]
    place = confine(place)
    if mode == "nearest":
        return [
            tap(jnp.round(place), jnp.where(jnp.isfinite(place), 1, jnp.nan).astype(place.dtype))
        ]
    start = jnp.floor(place)
    return [tap(start, 1 - (place - start)), tap(start + 1, place - start)]


def _reflect(place: Array, size: int, align_corners: bool) -> Array:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if isinstance(span, int) and span == 0:
        return 0 * place
    phase = jnp.abs(place - low) % (2 * span)
    return low + jnp.where(phase < span, phase, 2 * span - phase)


def _cubic(fraction: Array, offset: int) -> Array:
    a, d = _SHARPNESS, fraction - offset if offset <= 0 else offset - fraction
    if offset in (0, 1):
        return ((a + 2) * d - (a + 3)) * d * d + 1
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
