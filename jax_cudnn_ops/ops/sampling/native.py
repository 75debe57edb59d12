"""`grid_sample` on our own kernels, which read each operand in its own dtype."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.ops.sampling.reference import Sampler
from jax_cudnn_ops.runtime import kernel as kernels


class NativeSampler(Sampler):
    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x, grid = operands
        shape = [len(x), *grid.shape[1:3]]
        shape.insert(self.band, x.shape[self.band])
        y = ShapeDtypeStruct(shape, jnp.result_type(x, grid))
        return self._launch("sample_forward", operands, [y], y)

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> list[Any]:
        (x, grid), (dy,) = saved.operands, cotangents
        wants_image, wants_grid = 0 in saved.wanted, 1 in saved.wanted
        if wants_image and context.options.deterministic:
            raise UnsupportedError("the kernel's gradient of the image is not deterministic")
        dx, dgrid = self._launch(
            "sample_backward",
            [x, grid, dy],
            [
                jnp.zeros(x.shape, accumulator(dy.dtype)) if wants_image else None,
                type_of(grid) if wants_grid else None,
            ],
            dy,
            kWantsImage=wants_image,
            kWantsGrid=wants_grid,
        )
        return [dx.astype(x.dtype) if wants_image else None, dgrid]

    def _launch(self, name: str, inputs: Any, outputs: Any, y: Any, **constants: Any) -> list[Any]:
        x, grid, *_ = inputs
        channels, points = x.shape[self.band], math.prod(grid.shape[1:3])
        rows, columns = x.shape[2:] if self.channels_first else x.shape[1:3]
        if max(rows, columns, channels) >= 2**30:
            raise UnsupportedError("the kernel takes under 2^30 rows, columns and channels")
        width, lanes = self._share(channels, y.dtype, constants.get("kWantsImage", False))
        return kernels.launch(
            f"ops/sampling/{name}",
            inputs,
            outputs,
            blocks=kernels.count_blocks(len(x) * points * lanes),
            Image=x.dtype,
            Grid=grid.dtype,
            Result=y.dtype,
            Index=kernels.index_type(x.size, grid.size, y.size),
            kMode=kernels.enumerator("Mode", self.mode),
            kPadding=kernels.enumerator("Padding", self.padding_mode),
            kAlignsCorners=self.align_corners,
            kChannelsFirst=self.channels_first,
            kBatch=len(x),
            kRows=rows,
            kColumns=columns,
            kChannels=channels,
            kPoints=points,
            kWidth=width,
            kLanes=lanes,
            **constants,
        )

    def _share(self, channels: int, dtype: Any, adds_atomically: bool) -> tuple[int, int]:
        """A thread's channels at a time, and a point's threads."""
        if self.channels_first:
            return 1, 1
        width = kernels.vector_width(channels, accumulator(dtype) if adds_atomically else dtype)
        if adds_atomically and width < 4:
            width = 1  # Narrower atomic additions merge only across a warp's lanes.
        vectors = channels // width
        if vectors <= 3 and not adds_atomically:
            return width, 1  # Each lane works out the point's taps anew.
        return width, min(32, 1 << (vectors - 1).bit_length())
