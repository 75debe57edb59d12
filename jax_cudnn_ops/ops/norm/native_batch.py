"""Batch norm on our own kernels, which `batch_norm.cuh` describes.

XLA merges the blocks' sums between the two launches, across devices too. The channels are a
multiple of 8.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, UnsupportedError, accumulator, type_of
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.reference import Norm, Normalised
from jax_cudnn_ops.runtime import device, kernels

_WIDTH = 8  # A thread's channels.
_MOST_LANES = 32
_BYTES_IN_FLIGHT = 64  # For each thread and input.
_BLOCKS_PER_MULTIPROCESSOR = 2  # As in the kernels' launch bounds.


def _forward(
    context: Context, *operands: Any, training: bool, norm: Norm
) -> tuple[Normalised, Any]:
    x, scale, bias, residual = operands
    launch = functools.partial(_launch, context.shards(len(x)))
    counts, shifts, sums, squares = launch("forward_sums", [x], sums=4, kRelu=False)
    shift = _total(counts * shifts) / len(x)
    moves = shifts - shift
    offset = _total(sums + counts * moves) / len(x)
    variance = _total(squares + moves * (2 * sums + counts * moves)) / len(x) - offset**2
    variance = jnp.where(variance < 0, 0, variance)
    inverse = lax.rsqrt(variance + norm.epsilon)
    gain = inverse * scale

    keeps_mask = norm.relu and training
    y, mask = launch(
        "forward",
        [x, residual],
        [shift, gain, bias - offset * gain],
        [type_of(x), ShapeDtypeStruct((x.size // 8,), jnp.uint8) if keeps_mask else None],
        kRelu=norm.relu,
        kHasResidual=residual is not None,
        kKeepsMask=keeps_mask,
    )
    return Normalised(y, shift + offset, inverse, variance), mask


def _backward(context: Context, saved: Saved, cotangents: Normalised, *, norm: Norm) -> Any:
    """With `z` for `x` normalised: `dx = (dy - mean(dy) - z mean(dy z)) scale / std`."""
    (x, scale, _, residual), (_, mean, inverse, _) = saved.operands, saved.results
    launch = functools.partial(_launch, context.shards(len(x)))
    dy, mask = cotangents.y, saved.residuals
    dresidual, sums, products = launch(
        "backward_sums",
        [x, dy, mask, saved.addend],
        [mean],
        [None if residual is None else type_of(x)],
        sums=2,
        kRelu=norm.relu,
        kHasResidual=residual is not None,
        kHasAddend=saved.addend is not None,
    )
    if residual is not None:
        dy, mask = dresidual, None
    dscale, dbias, gain = _total(products) * inverse, _total(sums), inverse * scale
    factors = [mean, gain, -gain * inverse * dscale / len(x), -gain * dbias / len(x)]
    (dx,) = launch("backward", [x, dy, mask], factors, [type_of(x)], kRelu=mask is not None)
    return dx, dscale, dbias, dresidual


batch_norm = CustomVjp(
    "native",
    "batch_norm",
    reference.matrix_norm,
    _forward,
    _backward,
    reference.relu_mask,
    takes_addend=lambda x, scale, bias, residual: residual is not None,  # Then `y` has two users.
    like=reference.like_batch_norm,
    sees_operand=True,
)


def _launch(
    shards: int,
    name: str,
    arrays: Sequence[Any],
    per_channel: Sequence[Array] = (),
    outputs: Sequence[ShapeDtypeStruct | None] = (),
    *,
    sums: int = 0,
    **constants: Any,
) -> list[Any]:
    """Gives the `outputs`, and then so many `sums` as `(splits, C)`. Each shard is a group."""
    x = arrays[0]
    pixels, channels = len(x) // shards, x.shape[1]
    if max(pixels, channels) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 pixels and channels")
    columns = -(-channels // (_WIDTH * _MOST_LANES))  # Of tiles.
    lanes = -(-channels // (_WIDTH * columns))
    depth = _BYTES_IN_FLIGHT * (2 if len(arrays) == 1 else 1) // (_WIDTH * x.itemsize)
    tiles = -(-pixels // (kernels.THREADS // lanes * depth))
    resident_blocks = _BLOCKS_PER_MULTIPROCESSOR * device.target().multiprocessors
    splits = min(tiles, max(1, resident_blocks // columns)) if sums else tiles
    parts = jax.tree.map(lambda y: y.update(shape=(len(y) // shards, *y.shape[1:])), outputs)

    def on_shard(*arrays: Array | None) -> list[Any]:
        return kernels.launch(
            f"ops/norm/batch_norm_{name}",
            [*arrays, *per_channel],
            [*parts, *[ShapeDtypeStruct((splits, channels), accumulator(x.dtype))] * sums],
            blocks=splits * columns,
            T=x.dtype,
            kPixels=pixels,
            kChannels=channels,
            kTileChannels=lanes * _WIDTH,
            kWidth=_WIDTH,
            kSplits=splits,
            kDepth=depth,
            **constants,
        )

    if shards == 1:
        return on_shard(*arrays)
    sharded = jax.tree.map(lambda a: a.reshape(shards, -1), arrays)
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2), jax.vmap(on_shard)(*sharded))


def _total(of_splits: Array) -> Array:
    return of_splits.sum(0, keepdims=True)
