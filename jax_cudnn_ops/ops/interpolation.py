"""The reference for `grid_sample`: a weighted sum of the pixels around each point."""

import functools
import itertools
import operator

import jax
import jax.numpy as jnp
from jax import Array

MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")

_SHARPNESS = -0.75  # Of the cubic kernel, as in PyTorch.

Tap = tuple[Array, Array, Array]
"""A pixel's index along one axis, whether that lies in the image, and its weight."""


def sample(x: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Array:
    """`x` is `(N, H, W, C)`. A point that is not finite gives NaN, unless a border catches it."""
    rows, columns = (
        _taps(grid[..., coordinate], x.shape[axis], mode, padding_mode, align_corners)
        for axis, coordinate in ((1, 1), (2, 0))
    )

    def term(row: Tap, column: Tap) -> Array:
        pixels = jax.vmap(_pick)(x, row[0], column[0])
        return (
            jnp.where((row[1] & column[1])[..., None], pixels, 0) * (row[2] * column[2])[..., None]
        )

    return functools.reduce(operator.add, itertools.starmap(term, itertools.product(rows, columns)))


def _pick(image: Array, rows: Array, columns: Array) -> Array:
    return image.at[rows, columns].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _taps(points: Array, size: int, mode: str, padding_mode: str, align_corners: bool) -> list[Tap]:
    def confine(place: Array) -> Array:
        if padding_mode == "reflection":
            place = _reflect(place, size, align_corners)
        if padding_mode == "zeros":
            return place
        return jnp.where(place <= 0, 0, jnp.where(place >= size - 1, size - 1, place))

    def tap(place: Array, weight: Array) -> Tap:
        is_inside = (place >= 0) & (place <= size - 1)
        return jnp.where(is_inside, place, 0).astype(jnp.int32), is_inside, weight

    place = (points + 1) / 2 * (size - 1) if align_corners else ((points + 1) * size - 1) / 2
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
