"""The spatial transformer in `jax.numpy`. A sample is a weighted sum of the pixels around it."""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import Shape, accumulator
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
    in_pixels: bool = False  # Whether the grid counts pixels, and not from -1 to 1.

    @property
    def band(self) -> int:
        return 1 if self.channels_first else -1

    def sizes(self, x: Array) -> Shape:
        return x.shape[2:] if self.channels_first else x.shape[1:-1]


def affine_grid(theta: Array, *, sizes: Shape) -> Array:
    """With aligned corners. NumPy divides exactly, where a GPU may be off in the last digit."""
    rank = len(sizes)

    def spaced(axis: int) -> Any:
        count = sizes[axis]
        xp = np if isinstance(count, int) and count <= _LONGEST_TABLE else jnp
        last = xp.asarray(count - 1, theta.dtype)
        line = (2 * xp.arange(count, dtype=theta.dtype) - last) / xp.maximum(last, 1)
        return line.reshape([count if i == 1 + axis else 1 for i in range(rank + 2)])

    lines = [spaced(axis) for axis in reversed(range(rank))]
    theta, points = jnp.expand_dims(theta, range(1, 1 + rank)), theta.shape[0] * math.prod(sizes)
    if isinstance(points, int) and points <= _FEW_POINTS:
        # One product has one sum as its gradient. That saves launches, but leaves lanes idle.
        column, basis = jnp.arange(rank + 1), jnp.ones((), theta.dtype)
        for i, line in enumerate(lines):
            basis = jnp.where(column == i, line[..., None], basis)
        return functools.reduce(operator.add, jnp.unstack(theta * basis, axis=-1))
    *slopes, centre = jnp.unstack(theta, axis=-1)
    return functools.reduce(operator.add, map(operator.mul, slopes, lines)) + centre


def extent(size: int, align_corners: bool, dtype: np.dtype) -> Any:
    """Where the last pixel's centre lies. An only pixel lies at zero."""
    xp = np if isinstance(size, int) else jnp
    return xp.asarray(size - 1, dtype) / xp.maximum(1, xp.asarray(size - int(align_corners), dtype))


def grid_sample(x: Array, grid: Array, *, sampler: Sampler) -> Array:
    """A point that is not finite gives NaN, unless a border catches it."""
    dtype = promote(x, grid)
    x, grid = (a.astype(accumulator(dtype)) for a in (x, grid))
    axes = [_taps(grid[..., -1 - i], size, sampler) for i, size in enumerate(sampler.sizes(x))]
    # One gather for all taps, so that the gradient is one scatter.
    taps = [
        (*(index for index, _ in tap), functools.reduce(operator.mul, (w for _, w in tap)))
        for tap in itertools.product(*axes)
    ]
    *indices, weights = (jnp.stack(part, -1) for part in zip(*taps, strict=True))
    values = jax.vmap(_pick)(jnp.moveaxis(x, sampler.band, -1), *indices)
    return jnp.moveaxis(jnp.sum(values * weights[..., None], -2), -1, sampler.band).astype(dtype)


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


def _pick(image: Array, *indices: Array) -> Array:
    return image.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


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

    has_border = padding_mode == "border"
    place = (
        points if sampler.in_pixels else pixels(points, size, align_corners, has_border=has_border)
    )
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
