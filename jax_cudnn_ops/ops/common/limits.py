"""Limits on what a few numbers may ask for. They need only shapes, so a mistake costs nothing."""

import math
from typing import Any

from jax import Array

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.core.arguments import LARGEST_SIZE

MOST_ELEMENTS = 2**38  # A tebibyte of float32.


def exceeds(size: Any, *bounds: Any) -> bool:
    """Whether `size` is over every bound. Symbolic sizes get the benefit of the doubt."""
    return all(isinstance(n, int) for n in (size, *bounds)) and size > max(bounds)


def check_growth(op: str, x: Array, shape: Shape, causes: str, *, what: str = "the result") -> None:
    """For an array of `shape` that the op makes from `x`, as large as its `causes` say."""
    if exceeds(math.prod(shape), MOST_ELEMENTS, x.size):
        raise ValueError(
            f"{op}: {what} may grow to at most 2^38 elements, got shape {shape} from {x.shape}. "
            f"Check {causes}."
        )


def check_window(op: str, name: str, window: Shape, sizes: Shape) -> None:
    """A window costs a step for each place, even where it holds only padding."""
    if exceeds(math.prod(window), LARGEST_SIZE, math.prod(sizes)):
        raise ValueError(
            f"{op}: a window larger than its input must have under 2^31 places, got {window} "
            f"for sizes {sizes}. Pass a smaller {name}."
        )
