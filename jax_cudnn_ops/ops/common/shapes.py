"""Shape arithmetic that the families share."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import Shape

Key = TypeVar("Key")


def collapse(shape: Shape, keys: Sequence[Key]) -> tuple[Shape, tuple[Key, ...]]:
    """Drops axes of size 1 and merges neighbours with equal keys. Returns sizes and their keys."""
    axes = [(size, key) for size, key in zip(shape, keys, strict=True) if size != 1]
    runs = [
        (math.prod(size for size, _ in run), key)
        for key, run in itertools.groupby(axes, key=lambda axis: axis[1])
    ]
    return tuple(size for size, _ in runs), tuple(key for _, key in runs)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def next_power_of_two(size: int) -> int:
    """The least that is not under `size`, which is positive."""
    return 1 << (size - 1).bit_length()


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in pairs)


def with_rank(x: Array, rank: int) -> Array:
    """Adds leading axes of size 1, as broadcasting would."""
    return jnp.expand_dims(x, range(rank - x.ndim)) if x.ndim < rank else x


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def kept(shape: Shape, axes: Sequence[int]) -> Shape:
    """The shape of a reduction over `axes` that keeps them."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def can_align(rows: int, width: int) -> bool:
    """Whether rows are a multiple of 8 elements wide, or become so when laid side by side."""
    return width % 8 == 0 or (width <= 64 and rows % 8 == 0)


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes behind a new leading one."""
    return tuple(axis + 1 for axis in axes)
