"""Batch norm on our own kernels, which `kernels/batch_norm.cuh` describes.

XLA merges the walkers' sums between the two launches, across devices too.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.ops.norm.cudnn import Norm
from jax_cudnn_ops.runtime import kernel as kernels

_WIDTH = 8  # A thread's channels.
_MOST_LANES = 32
_BYTES_IN_FLIGHT = 64  # For each thread and input.
_SUMMING_BLOCKS = 264  # As many as an H100 runs at once.


class BatchNorm(Norm):
    """As cuDNN's routine, with the same reserve. The channels are a multiple of 8."""

    @property
    def takes_a_sum(self) -> bool:
        return self.has_residual  # A residual block's result has two users.

    def simpler(self) -> None:
        return None

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x, scale, bias, *residual = operands
        launch = functools.partial(_launch, context.shards(len(x)))
        counts, shifts, sums, squares = launch("forward_sums", [x], sums=4, kRelu=False)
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
            [x, residual[0] if residual else None],
            [shift, gain, bias - offset * gain],
            [type_of(x), ShapeDtypeStruct((x.size // 8,), jnp.uint8) if keeps_mask else None],
            kRelu=self.relu,
            kHasResidual=self.has_residual,
            kKeepsMask=keeps_mask,
        )
        return [y, shift + offset, inverse, variance, *[mask] * keeps_mask]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        (x, scale, *_), (_, mean, inverse, _) = saved.operands, saved.results
        launch = functools.partial(_launch, context.shards(len(x)))
        dy, mask = cotangents[0], saved.reserve if self.relu else None
        dresidual, sums, products = launch(
            "backward_sums",
            [x, dy, mask, saved.addend],
            [mean],
            [type_of(x) if self.has_residual else None],
            sums=2,
            kRelu=self.relu,
            kHasResidual=self.has_residual,
            kHasAddend=saved.addend is not None,
        )
        if self.has_residual:
            dy, mask = dresidual, None
        dscale, dbias, gain = _total(products) * inverse, _total(sums), inverse * scale
        factors = [mean, gain, -gain * inverse * dscale / len(x), -gain * dbias / len(x)]
        (dx,) = launch("backward", [x, dy, mask], factors, [type_of(x)], kRelu=mask is not None)
        return dx, dscale, dbias, dresidual


def _launch(
    shards: int,
    name: str,
    arrays: Sequence[Any],
    per_channel: Arrays = (),
    outputs: Sequence[ShapeDtypeStruct | None] = (),
    *,
    sums: int = 0,
    **constants: Any,
) -> list[Any]:
    """Gives the `outputs`, and then so many `sums` as `(walkers, C)`. Each shard is a group."""
    x = arrays[0]
    pixels, channels = len(x) // shards, x.shape[1]
    if max(pixels, channels) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 pixels and channels")
    slabs = -(-channels // (_WIDTH * _MOST_LANES))
    lanes = -(-channels // (_WIDTH * slabs))
    depth = _BYTES_IN_FLIGHT * (2 if len(arrays) == 1 else 1) // (_WIDTH * x.itemsize)
    tiles = -(-pixels // (kernels.THREADS // lanes * depth))
    walkers = min(tiles, max(1, _SUMMING_BLOCKS // slabs)) if sums else tiles
    parts = jax.tree.map(lambda y: y.update(shape=(len(y) // shards, *y.shape[1:])), outputs)

    def on_shard(*arrays: Array | None) -> list[Any]:
        return kernels.launch(
            f"ops/norm/batch_norm_{name}",
            [*arrays, *per_channel],
            [*parts, *[ShapeDtypeStruct((walkers, channels), accumulator(x.dtype))] * sums],
            blocks=walkers * slabs,
            T=x.dtype,
            kPixels=pixels,
            kChannels=channels,
            kSlab=lanes * _WIDTH,
            kWidth=_WIDTH,
            kWalkers=walkers,
            kDepth=depth,
            **constants,
        )

    split = jax.tree.map(lambda a: a.reshape(shards, -1), arrays)
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2), jax.vmap(on_shard)(*split))


def _total(of_walkers: Array) -> Array:
    return of_walkers.sum(0, keepdims=True)
