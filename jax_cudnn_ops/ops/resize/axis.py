"""The weights with which resizing combines the pixels along one axis.

They form a banded matrix, which is kept as each row's first column and its few weights. Places are
whole numbers in a unit that divides the pixels of both sizes, so they are exact at any length.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jax_cudnn_ops.ops.common import progressions

LONGEST = 2**29 - 1
"""Pixels along an axis. A filter may span four times as many, and taps count in 32 bits."""

_LARGEST_CONSTANT = 2**16  # Weights. The program itself computes a larger table.
_DIAMETERS = {"nearest": 1, "nearest_floor": 1, "linear": 2, "cubic": 4}


@dataclasses.dataclass(frozen=True)
class Filter:
    """How a new pixel weighs the old ones around it."""

    method: str
    align_corners: bool
    antialias: bool
    cubic_coef: float

    @property
    def is_nearest(self) -> bool:
        return self.method.startswith("nearest")

    @property
    def repeats_edges(self) -> bool:
        """Otherwise the weights inside are renormalised. Only a cubic can tell the difference."""
        is_pytorchs = self.align_corners or self.cubic_coef != -0.5
        return self.method == "cubic" and is_pytorchs and not self.antialias

    def __call__(self, distance: Any, unit: Any) -> Any:
        """The weight at `distance / unit`, in factors, so that its zeros are exact."""
        xp = distance.__array_namespace__()
        if self.is_nearest:
            return xp.ones_like(distance)
        distance = abs(distance)
        d, past_one, past_two = ((distance - n * unit) / unit for n in range(3))
        if self.method == "linear":
            return xp.maximum(-past_one, 0)
        a = self.cubic_coef
        outer = a * xp.minimum(past_two, 0) ** 2
        return past_one * xp.where(past_one < 0, ((a + 2) * d - 1) * d - 1, outer)


class Table(NamedTuple):
    """Result `tile * t + r` is the sum over `k` of `weights[t, k, r] * operand[starts[t] + k]`."""

    starts: Any
    weights: Any


class _Ruler(NamedTuple):
    """Old pixel `i` lies at `i * pixel`, and new pixel `j` at `j * step + offset`.

    The new one weighs the old ones that lie in `(-reach, reach]` from it.
    """

    pixel: Any
    step: Any
    offset: Any
    reach: Any
    unit: Any  # The filter's.


@dataclasses.dataclass(frozen=True)
class Axis:
    """The linear map from `old` pixels to `new` ones, or its transpose."""

    old: int
    new: int
    filter: Filter
    is_transposed: bool = False

    @property
    def inputs(self) -> int:
        return self.new if self.is_transposed else self.old

    @property
    def outputs(self) -> int:
        return self.old if self.is_transposed else self.new

    @property
    def is_kept(self) -> bool:
        return self.old == self.new

    @property
    def is_static(self) -> bool:
        return isinstance(self.old, int) and isinstance(self.new, int)

    def transpose(self) -> "Axis":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def span(self, tile: int = 1) -> int:
        """How many adjacent inputs are enough for so many adjacent outputs."""
        if self.is_kept:
            return tile
        stride, offset, length, unit = self._spans(tile)
        if unit == 0:  # All new pixels lie at one place.
            return self.inputs
        lattice = math.gcd(stride, unit) if self.is_static else 1
        latest = unit - lattice + offset % lattice  # The furthest into an input that one begins.
        return min_dim(max_dim((latest + length) // unit, 1), self.inputs)

    def table(self, dtype: np.dtype, tile: int = 1) -> Table:
        """Every span lies inside the operand, and is filled up with weights of zero."""
        tiles, span = -(-self.outputs // tile), self.span(tile)
        is_small = self.is_static and self.outputs * span <= _LARGEST_CONSTANT
        xp: Any = np if is_small else jnp
        stride, offset, _, unit = self._spans(tile)
        if span == self.inputs:
            starts = xp.zeros(tiles, np.int32)
        else:
            starts = xp.clip(
                progressions.divide(xp, tiles, stride, offset, unit)[0], 0, self.inputs - span
            )
        inputs = starts[:, None, None] + xp.arange(span, dtype=np.int32)[None, :, None]
        outputs = xp.arange(tiles * tile, dtype=np.int32).reshape(tiles, 1, tile)
        outputs = xp.minimum(outputs, self.outputs - 1)
        new, old = (inputs, outputs) if self.is_transposed else (outputs, inputs)
        weights = self._weights(xp, new, old, np.float64 if is_small else dtype)
        return Table(starts, weights.astype(dtype))

    def _spans(self, tile: int) -> tuple[Any, Any, Any, Any]:
        """Tile `t` weighs the inputs in a stretch of `length` from `t * stride + offset`.

        Returns `stride`, `offset`, `length` and the `unit` that is one input long.
        """
        pixel, step, offset, reach, _ = self._ruler
        if self.is_transposed:
            return tile * pixel, step - 1 - offset - reach, (tile - 1) * pixel + 2 * reach, step
        return tile * step, pixel + offset - reach, (tile - 1) * step + 2 * reach, pixel

    def _weights(self, xp: Any, new: Any, old: Any, dtype: Any) -> Any:
        """The matrix's entries at these rows and columns."""
        pixel, step, offset, reach, unit = self._ruler
        first, rest = progressions.divide(xp, self.new, step, offset - reach + pixel, pixel)
        count = max_dim((2 * reach + pixel - 1) // pixel, 1)
        taps, first = xp.arange(count, dtype=np.int32)[None], first[:, None]
        pixel, reach, unit = (xp.asarray(n, dtype) for n in (pixel, reach, unit))
        distances = (taps + 1).astype(dtype) * pixel - reach - rest[:, None].astype(dtype)
        weights = self.filter(distances, unit)
        before, after = taps < -first, taps > self.old - 1 - first
        inside = xp.where(before | after, 0, weights)
        if self.filter.repeats_edges:
            for outside, edge in (before, 0), (after, self.old - 1):
                total = xp.where(outside, weights, 0).sum(1, keepdims=True)
                inside += xp.where(taps == edge - first, total, 0)
        elif not self.filter.is_nearest:
            inside /= inside.sum(1, keepdims=True)
        tap = old - first[new, 0]
        return xp.where((tap >= 0) & (tap < count), inside[new, xp.clip(tap, 0, count - 1)], 0)

    @property
    def _ruler(self) -> _Ruler:
        old, new, method = self.old, self.new, self.filter.method
        if self.filter.align_corners:  # An only pixel lies at the first corner.
            old, new = (old - 1) * min_dim(new - 1, 1), max_dim(new - 1, 1)
        if self.is_static:
            old, new = (n // math.gcd(old, new) for n in (old, new))
        offset = 0 if self.filter.align_corners else old - new
        if method == "nearest_floor":
            offset = -new
        unit = max_dim(old, new) if self.filter.antialias and not self.filter.is_nearest else new
        return _Ruler(2 * new, 2 * old, offset, _DIAMETERS[method] * unit, 2 * unit)
