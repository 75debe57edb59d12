"""Batch norm on our own kernels, which `kernels/batch_norm.cuh` describes.

XLA merges the walkers' sums between the two launches, across devices too.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops import kernels
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.reserve import Arrays, Saved
from jax_cudnn_ops.ops.norm_route import Norm
from jax_cudnn_ops.ops.shapes import type_of

_WIDTH = 8  # A thread's channels.
_MOST_LANES = 8  # A narrow slab keeps the sums few, and this one fills a cache line.
_BYTES_IN_FLIGHT = 64  # For each thread and input.
_SUMMING_BLOCKS, _APPLYING_BLOCKS = 264, 2112  # An H100 runs 264 at once.


class BatchNorm(Norm):
    """As cuDNN's routine, with the same reserve. The channels are a multiple of 8."""

    def simpler(self) -> None:
        return None

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x, scale, bias, *residual = operands
        launch = functools.partial(self._launch, context.shards(len(x)))
        counts, shifts, sums, squares = launch("forward_sums", [x], sums=4)
        shift = _total(counts * shifts) / len(x)
        moves = shifts - shift
        offset = _total(sums + counts * moves) / len(x)
        variance = _total(squares + moves * (2 * sums + counts * moves)) / len(x) - offset**2
        variance = jnp.where(variance < 0, 0, variance)
        inverse = lax.rsqrt(variance + self.epsilon)
        gain = inverse * scale

        keeps_mask = self.relu and training
        y, mask = launch(
            "forward",
            [x, *(residual or [None])],
            [shift, gain, bias - offset * gain],
            outputs=[type_of(x), _mask_type(x) if keeps_mask else None],
            kKeepsMask=keeps_mask,
        )
        return [y, shift + offset, inverse, variance, *[mask] * keeps_mask]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        (x, scale, *_), (_, mean, inverse, _) = saved.operands, saved.results
        launch = functools.partial(self._launch, context.shards(len(x)))
        inputs = [x, cotangents[0], saved.reserve if self.relu else None]
        dbias, products = map(_total, launch("backward_sums", inputs, [mean], sums=2))
        dscale, gain = products * inverse, inverse * scale
        dx, dresidual = launch(
            "backward",
            inputs,
            [mean, gain, -gain * inverse * dscale / len(x), -gain * dbias / len(x)],
            outputs=[type_of(x), type_of(x) if self.has_residual else None],
        )
        return dx, dscale, dbias, dresidual

    def _launch(
        self,
        shards: int,
        name: str,
        arrays: Sequence[Array | None],
        per_channel: Arrays = (),
        *,
        sums: int = 0,
        outputs: Sequence[ShapeDtypeStruct | None] = (),
        **constants: Any,
    ) -> list[Any]:
        """Gives the `outputs`, or so many `sums` as `(walkers, C)`. Each shard is a group."""
        x: Any = arrays[0]
        pixels, channels = len(x) // shards, x.shape[1]
        if max(pixels, channels) >= 2**30:
            raise UnsupportedError("the kernel takes under 2^30 pixels and channels")
        slabs = -(-channels // (_WIDTH * _MOST_LANES))
        lanes = -(-channels // (_WIDTH * slabs))
        depth = _BYTES_IN_FLIGHT * (1 + (name == "forward_sums")) // (_WIDTH * x.itemsize)
        tiles = -(-pixels // (kernels.THREADS // lanes * depth))
        walkers = min(tiles, max(1, (_SUMMING_BLOCKS if sums else _APPLYING_BLOCKS) // slabs))

        def on_shard(*arrays: Array | None) -> list[Any]:
            parts = jax.tree.map(
                lambda y: y.update(shape=(len(y) // shards, *y.shape[1:])), outputs
            )
            return kernels.launch(
                f"batch_norm_{name}",
                [*arrays, *per_channel],
                parts or [ShapeDtypeStruct((walkers, channels), accumulator(x.dtype))] * sums,
                blocks=walkers * slabs,
                T=x.dtype,
                kPixels=pixels,
                kChannels=channels,
                kSlab=lanes * _WIDTH,
                kWidth=_WIDTH,
                kWalkers=walkers,
                kDepth=depth,
                kRelu=self.relu and name != "forward_sums",
                kHasResidual=self.has_residual and not sums,
                **constants,
            )

        split = jax.tree.map(lambda a: a.reshape(shards, -1), arrays)
        return jax.tree.map(lambda y: lax.collapse(y, 0, 2), jax.vmap(on_shard)(*split))


def _total(of_walkers: Array) -> Array:
    return of_walkers.sum(0, keepdims=True)


def _mask_type(x: Array) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((x.size // 8,), jnp.uint8)
