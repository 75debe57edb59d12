"""The spatial transformer on cuDNN, whose corners are always aligned."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, Shape, UnsupportedError, accumulator
from jax_cudnn_ops.core.dtypes import promote
from jax_cudnn_ops.ops.sampling import reference
from jax_cudnn_ops.ops.sampling.reference import Sampler
from jax_cudnn_ops.runtime import legacy, map_items

_MOST_CHANNELS, _FEW_CHANNELS = 1024, 4


def unsupported_grid(sizes: Shape) -> str | None:
    return "cuDNN's spatial transformer takes no volumes" if len(sizes) > 2 else None


def affine_grid(context: Context, x: Array, *, sizes: Shape, transposed_to: Shape | None) -> Array:
    if transposed_to:
        _refuse_atomics(context)
    item, backward = (1, 2, 3) if transposed_to else (*sizes, 2), bool(transposed_to)

    def kernel(x: Array) -> Array:
        operand, result = x if backward else x[:, None], ShapeDtypeStruct((len(x), *item), x.dtype)
        (y,) = legacy.layer("grid", [operand], [result], channels_first=True, backward=backward)
        return y[:, 0] if backward else y

    return map_items(kernel, [x], math.prod(item), shards=context.shards(len(x)))


def unsupported(x: Array, sampler: Sampler) -> str | None:
    if (sampler.mode, sampler.padding_mode) != ("bilinear", "zeros"):
        return 'cuDNN samples only with "bilinear" and "zeros"'
    if sampler.in_pixels:
        return "cuDNN takes no coordinates in pixels"
    return unsupported_grid(sampler.sizes(x))


def slower(x: Array, sampler: Sampler) -> str | None:
    if not sampler.channels_first and x.shape[3] > _FEW_CHANNELS:
        return f"XLA is faster than cuDNN for over {_FEW_CHANNELS} channels last"
    return None


def grid_sample(context: Context, x: Array, grid: Array, **params: Any) -> Array:
    dtype, band = promote(x, grid), params["sampler"].band
    x, grid = (a.astype(accumulator(dtype)) for a in (x, grid))

    def sample(grid: Array) -> Array:
        parts = jnp.split(x, list(range(_MOST_CHANNELS, x.shape[band], _MOST_CHANNELS)), band)
        return jnp.concatenate([_sample(context, part, grid, **params) for part in parts], band)

    if context.is_required:
        return sample(grid).astype(dtype)
    # cuDNN may add a point that is not finite to the image's gradient, so it is shown none.
    is_finite = jnp.isfinite(grid).all(3, keepdims=True)
    y = sample(jnp.clip(jnp.where(is_finite, grid, 0), -reference.FAR, reference.FAR))
    return jnp.where(jnp.moveaxis(is_finite, 3, band), y, jnp.nan).astype(dtype)


def _forward(
    context: Context, x: Array, grid: Array, *, training: bool, sampler: Sampler
) -> tuple[Array, None]:
    first = sampler.channels_first
    if not sampler.align_corners:
        x, grid = _widen(x, first), grid * _stretch(_sizes(x, sampler))
    item = (x.shape[1], *grid.shape[1:3]) if first else (*grid.shape[1:3], x.shape[3])

    def kernel(*part: Array) -> Array:
        y, layouts = ShapeDtypeStruct((len(part[0]), *item), x.dtype), (first, True, first)
        return legacy.layer("sampler", part, [y], channels_first=layouts, backward=False)[0]

    return map_items(kernel, [x, grid], math.prod(item)), None


def _backward(context: Context, saved: Saved, dy: Array, *, sampler: Sampler) -> Any:
    """For `y = sum(w(p) x)` over a point's taps: `dx += w dy`, and `dp = sum(w'(p) x dy)`."""
    _refuse_atomics(context)
    (x, grid), first = saved.operands, sampler.channels_first

    def kernel(*part: Array) -> list[Array]:
        layouts = first, True, first, first, True
        return legacy.layer("sampler", part, list(part[:2]), channels_first=layouts, backward=True)

    if sampler.align_corners:
        return map_items(kernel, [x, grid, dy])
    sizes = _sizes(x, sampler)
    points = _off_centres(grid, sizes) * _stretch(sizes)
    dx, dgrid = map_items(kernel, [_widen(x, first), points, dy])
    corner = [(wide - n) // 2 for wide, n in zip(dx.shape, x.shape, strict=True)]
    return lax.slice(dx, corner, np.add(corner, x.shape).tolist()), dgrid * _stretch(sizes)


_sample = CustomVjp("cudnn", "grid_sample", reference.grid_sample, _forward, _backward)


def _refuse_atomics(context: Context) -> None:
    if context.options.deterministic:
        raise UnsupportedError("cuDNN's gradient of a spatial transformer is not deterministic")


def _sizes(x: Array, sampler: Sampler) -> np.ndarray:
    """The width and the height, to broadcast against a grid."""
    height, width = sampler.sizes(x)
    return np.array([[[[width, height]]]], x.dtype)


def _widen(x: Array, channels_first: bool) -> Array:
    """For aligned corners, one pixel is too few."""
    spatial = (2, 3) if channels_first else (1, 2)
    return jnp.pad(x, [(int(i in spatial and n == 1),) * 2 for i, n in enumerate(x.shape)])


def _stretch(sizes: np.ndarray) -> np.ndarray:
    """Takes a point to the same place in the widened image, with aligned corners."""
    return sizes / np.where(sizes == 1, 2, sizes - 1)


def _off_centres(grid: Array, sizes: np.ndarray) -> Array:
    """The slope jumps at a pixel's centre, so rounding must not take a point across one."""
    place, margin = reference.pixels(grid, sizes, False), 2 * np.finfo(grid.dtype).eps * sizes
    fraction = place - jnp.floor(place)
    return grid + (jnp.clip(fraction, margin, 1 - margin) - fraction) * (2 / sizes)
