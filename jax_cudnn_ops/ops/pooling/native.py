"""Launches of our own pooling kernels, on `(N, *sizes, channels)`."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.ops.common.windows import Window
from jax_cudnn_ops.runtime import kernel as kernels

_LARGEST_TILE = 8  # A thread keeps a sum for each of its tile's pixels.
_LONGEST_LOOP, _THREADS_TO_FILL_A_GPU = 256, 2**15


def objection(window: Window, planes: int) -> str | None:
    """Why `"auto"` should pass over the kernels. `planes` counts the channels of all items."""
    outputs = planes * math.prod(window.output_sizes)
    if math.prod(window.shape) > _LONGEST_LOOP and outputs < 8 * _THREADS_TO_FILL_A_GPU:
        return "a thread takes a whole window, and these are few and large"
    return None


@dataclasses.dataclass(frozen=True)
class Pool:
    window: Window
    is_max: bool
    divisor: str = "one"

    def reserve_type(self, y: Any) -> ShapeDtypeStruct:
        """For a max pool: which tap of each window held its first maximum."""
        return ShapeDtypeStruct((y.size * self._tap_type.itemsize,), np.uint8)

    def forward(self, x: Array, *, training: bool = False) -> list[Array]:
        """The result, and in training the reserve."""
        y = ShapeDtypeStruct((len(x), *self.window.output_sizes, x.shape[-1]), x.dtype)
        outputs = [y, self.reserve_type(y) if training else None]
        found = self._launch(
            "pool_forward", [x], outputs, self.window.output_sizes, kTraining=training
        )
        return found[: 1 + training]

    def backward(self, dy: Array, reserve: Array | None = None) -> Array:
        dx = ShapeDtypeStruct((len(dy), *self.window.sizes, dy.shape[-1]), dy.dtype)
        axes = zip(self.window.sizes, self.window.padding, self._tile, strict=True)
        tiles = [-(-(low + size) // tile) - low // tile for size, (low, _), tile in axes]
        return self._launch("pool_backward", [dy, reserve], [dx], tiles)[0]

    @property
    def _tap_type(self) -> np.dtype:
        return np.min_scalar_type(math.prod(self.window.shape) - 1)

    @property
    def _tile(self) -> list[int]:
        """The pixels of one stride lie under the same windows, so a thread takes them together."""
        tile: list[int] = []
        for stride in reversed(self.window.strides):
            tile.insert(0, stride if stride * math.prod(tile) <= _LARGEST_TILE else 1)
        return tile

    def _launch(self, name: str, inputs: Any, outputs: Any, grid: Any, **constants: Any) -> Any:
        """Each thread takes some channels of one point of `grid`."""
        window, dtype, (batch, *_, channels) = self.window, inputs[0].dtype, inputs[0].shape
        lows = [low for low, _ in window.padding]
        if max(math.prod(window.shape), *window.strides, *lows, channels) >= 2**30:
            raise UnsupportedError("the kernel takes under 2^30 channels, taps, stride and padding")
        numbers = window.sizes, window.output_sizes, window.shape, window.strides, lows, self._tile
        axes = [(1, 1, 1, 1, 0, 1)] * (3 - len(lows)) + list(zip(*numbers, strict=True))
        width = kernels.vector_width(channels, dtype)
        threads = batch * math.prod(grid) * channels // width
        reach = max(max(sum(axis[:5]), axis[1] * axis[3] + axis[2]) for axis in axes)
        z, y, x = (f"Axis<{', '.join(map(str, axis))}>" for axis in axes)
        return kernels.launch(
            f"ops/pooling/{name}",
            inputs,
            outputs,
            blocks=kernels.count_blocks(threads),
            T=dtype,
            Index=kernels.index_type(inputs[0].size, outputs[0].size, reach),
            Tap=self._tap_type,
            Z=z,
            Y=y,
            X=x,
            kBatch=batch,
            kChannels=channels,
            kWidth=width,
            kIsMax=self.is_max,
            kDivisor=kernels.enumerator("Count", self.divisor),
            **constants,
        )
