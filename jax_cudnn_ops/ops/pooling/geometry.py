"""Where a pool's windows lie. They slide as a convolution's do, or divide each axis into bins."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.core.arguments import LARGEST_SIZE
from jax_cudnn_ops.ops.common import limits, progressions
from jax_cudnn_ops.ops.common.windows import Pairs, Window


@dataclasses.dataclass(frozen=True)
class Bins:
    """Of `m` bins on `n` pixels, number `i` runs from `floor(i n / m)` to `ceil((i + 1) n / m)`."""

    sizes: Shape
    output_sizes: Shape

    @property
    def shape(self) -> Shape:
        """Of the largest bin."""
        return tuple(map(longest_bin, self.sizes, self.output_sizes))

    @property
    def padding(self) -> Pairs:
        return ((0, 0),) * len(self.sizes)

    def is_even(self, axis: int) -> bool:
        return self.output_sizes[axis] != 0 and self.sizes[axis] % self.output_sizes[axis] == 0

    def shrinking_first(self) -> list[int]:
        """The axes, in an order that keeps the array from growing past both its ends."""
        axes = range(len(self.sizes))
        return sorted(
            axes, key=lambda axis: limits.exceeds(self.output_sizes[axis], self.sizes[axis])
        )

    def as_window(self) -> Window | None:
        """The same windows, if they have one size."""
        if not all(map(self.is_even, range(len(self.sizes)))):
            return None
        return Window(self.shape, self.shape, (1,) * len(self.sizes), self.padding, self.sizes)

    def bounds(self, axis: int) -> tuple[Array, Array]:
        """Each bin's first pixel, and one past its last."""
        edges, is_inside_a_pixel = _divide_evenly(self.sizes[axis], self.output_sizes[axis])
        return edges[:-1], (edges + is_inside_a_pixel.astype(edges.dtype))[1:]


Geometry = Window | Bins


def longest_bin(size: Any, bins: Any) -> Any:
    if bins == 0:
        return 1
    if isinstance(size, int) and isinstance(bins, int):
        return -(-(size + bins - math.gcd(size, bins)) // bins)
    return size // bins if size % bins == 0 else size // bins + 2


def rounded_up(window: Window) -> Window:
    """With one more window on each axis where it would start before the data ends, and overhang."""
    padding = []
    axes = zip(window.sizes, window.padding, window.spans, window.strides, strict=True)
    for size, (low, high), span, stride in axes:
        more = jax.core.max_dim(high, jax.core.min_dim(high + stride - 1, span - 1))
        gains = (low + size + more - span) // stride != (low + size + high - span) // stride
        padding.append((low, more if gains else high))
    return dataclasses.replace(window, padding=tuple(padding))


def _divide_evenly(length: Any, parts: Any) -> tuple[Array, Array]:
    """`i * length // parts` for `i` up to `parts`, and whether it leaves a remainder."""
    divisor = jax.core.max_dim(parts, 1)
    if isinstance(product := length * divisor, int) and product <= LARGEST_SIZE:
        quotients, rests = jnp.divmod(jnp.arange(parts + 1, dtype=np.int32) * length, divisor)
    else:
        quotients, rests = progressions.divide(jnp, parts + 1, length, 0, divisor)
    return quotients, rests != 0
