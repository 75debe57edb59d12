"""The spatial transformer."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import jax_cudnn_ops as jco
from benchmarks.layer import SINGLE, Layer, Shape, cases, functional
from benchmarks.measure import Case, normal


def bilinear(image: jax.Array, grid: jax.Array) -> jax.Array:
    ys, xs = ((grid[..., 1 - i] + 1) / 2 * (image.shape[i] - 1) for i in (0, 1))
    total = 0
    for dy, dx in itertools.product((0, 1), repeat=2):
        row, column = jnp.floor(ys) + dy, jnp.floor(xs) + dx
        weight = (ys - row + 1 if dy else row + 1 - ys) * (
            xs - column + 1 if dx else column + 1 - xs
        )
        at = image.at[row.astype(int), column.astype(int)]
        total += weight[..., None] * at.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return total


def grid_sample(name: str, shape: Shape) -> Layer:
    first = name.endswith("first")
    at, size = (1, shape[2:]) if first else (3, shape[1:3])

    def prepare(x):
        cos, sin = jnp.cos(0.2), jnp.sin(0.2)
        theta = jnp.tile(jnp.array([[cos, -sin, 0], [sin, cos, 0]]), (len(x), 1, 1))
        return x, jco.affine_grid(theta, size, True, implementation="xla")

    ours = partial(jco.grid_sample, align_corners=True, channels_first=first)
    return Layer(
        f"grid_sample/{name}",
        [shape],
        [],
        ours,
        lambda x, grid: jnp.moveaxis(jax.vmap(bilinear)(jnp.moveaxis(x, at, 3), grid), 3, at),
        lambda x, grid: functional.grid_sample(x, grid, align_corners=True),
        None if first else "last",
        prepare=prepare,
        reads=2,
    )


def warp_volume(name: str, shape: Shape) -> Layer:
    """By a random flow of about half a voxel, as in registration."""
    size = shape[1:4]
    halves = (np.array(size[::-1], np.float32) - 1) / 2

    def prepare(x):
        identity = jnp.tile(jnp.eye(3, 4), (len(x), 1, 1))
        grid = jco.affine_grid(identity, size, True, implementation="xla")
        return x, grid + normal(1, grid.shape) / 2 / halves

    def plain(volume, grid):
        places = jnp.unstack((grid + 1) * halves, axis=-1)[::-1]
        return jax.vmap(lambda band: map_coordinates(band, places, 1), -1, -1)(volume)

    return Layer(
        f"grid_sample/{name}",
        [shape],
        [],
        partial(jco.grid_sample, align_corners=True),
        jax.vmap(plain),
        lambda x, grid: functional.grid_sample(x, grid, align_corners=True),
        prepare=prepare,
        reads=2,
        backends=(),
    )


def affine_grid(batch: int, side: int) -> Layer:
    def points(theta):
        ys, xs = jnp.meshgrid(*[jnp.linspace(-1, 1, side)] * 2, indexing="ij")
        base = jnp.stack([xs, ys, jnp.ones_like(xs)])
        return jnp.einsum("nij,jhw->nhwi", theta, base)

    ours = partial(jco.affine_grid, size=(side, side), align_corners=True)
    return Layer(f"affine_grid/{side}", [(batch, 2, 3)], [], ours, points)


def layers() -> Iterator[tuple[Layer, Sequence[str]]]:
    yield grid_sample("3-channels", (64, 256, 256, 3)), SINGLE
    yield grid_sample("8-channels", (32, 256, 256, 8)), SINGLE
    yield grid_sample("64-channels", (32, 128, 128, 64)), SINGLE
    yield grid_sample("64-first", (32, 64, 128, 128)), SINGLE
    yield warp_volume("volume-1-channel", (1, 160, 192, 224, 1)), SINGLE
    yield warp_volume("volume-16-channels", (2, 80, 96, 112, 16)), SINGLE
    yield affine_grid(256, 256), SINGLE


def all_cases(scale: float) -> Iterator[Case]:
    return cases(layers(), scale)
