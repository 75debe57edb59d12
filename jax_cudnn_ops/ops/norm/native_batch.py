"""Batch norm on our own kernels, which `batch_norm.cuh` describes.

XLA merges the blocks' sums between the two launches, across devices too. The channels are a
multiple of 8.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, UnsupportedError, accumulator, type_of
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.moments import Moments, pooled
from jax_cudnn_ops.ops.norm.reference import Norm, Normalised
from jax_cudnn_ops.runtime import device, kernels

_WIDTH = 8  # A thread's channels.
_MOST_LANES = 32
_BYTES_IN_FLIGHT = 64  # For each thread and input.
_BLOCKS_PER_MULTIPROCESSOR = 2  # As in the kernels' launch bounds.


class Point(NamedTuple):
    """Where `y = relu((x - shift) * gain + lift + residual)` is taken. Factors are `(1, C)`."""

    x: Array
    residual: Array | None
    mask: Array | None  # Of the elements that the statistics count: `(N, 1)` or `(N, C)`.
    shift: Array
    gain: Array
    lift: Array
    passed: Array | None = None  # The relu's bits.


def take_moments(context: Context, x: Array, mask: Array | None, **_: Any) -> tuple[Array, Moments]:
    """Each channel's count and moments."""
    parts = _launch(context, "forward_sums", [x, _as_bits(mask)], sums=4, **_masking(x, mask))
    return pooled(*parts, total=lambda arrays: jax.tree.map(_total, arrays))


def rescale(context: Context, point: Point, *, training: bool, norm: Norm) -> tuple[Array, Any]:
    """`y`, and in training the relu's bits."""
    x, keeps_bits = point.x, norm.relu and training
    y, passed = _launch(
        context,
        "forward",
        [x, point.residual],
        [point.shift, point.gain, point.lift],
        [type_of(x), ShapeDtypeStruct((x.size // 8,), jnp.uint8) if keeps_bits else None],
        kRelu=norm.relu,
        kCeiling=norm.ceiling or 0,
        kHasResidual=point.residual is not None,
        kKeepsBits=keeps_bits,
    )
    return y, passed


def to_factors(
    context: Context, point: Point, dy: Array, addend: Array | None = None, **_: Any
) -> tuple[Array, Array, Array | None]:
    """The gradients of the gain, the lift and the residual, where that of `y` is `dy + addend`."""
    dresidual, sums, products = _launch(
        context,
        "backward_sums",
        [point.x, dy, point.passed, _as_bits(point.mask), addend],
        [point.shift],
        [None if point.residual is None else type_of(point.x)],
        sums=2,
        kRelu=point.passed is not None,
        kHasResidual=point.residual is not None,
        kHasAddend=addend is not None,
        **_masking(point.x, point.mask),
    )
    return _total(products), _total(sums), dresidual


def to_x(context: Context, point: Point, dy: Array, level: Array, tilt: Array, **_: Any) -> Array:
    """The gradient of `x`, to which each element that counts adds `(x - shift) * tilt + level`."""
    return _launch(
        context,
        "backward",
        [point.x, dy, point.passed, _as_bits(point.mask)],
        [point.shift, point.gain, tilt, level],
        [type_of(point.x)],
        kRelu=point.passed is not None,
        **_masking(point.x, point.mask),
    )[0]


def _forward(
    context: Context, *operands: Any, training: bool, norm: Norm
) -> tuple[Normalised, Any]:
    x, scale, bias, residual = operands
    _, (shift, offset, variance) = take_moments(context, x, None)
    inverse = lax.rsqrt(variance + norm.epsilon)
    gain = inverse * scale
    point = Point(x, residual, None, shift, gain, bias - offset * gain)
    y, passed = rescale(context, point, training=training, norm=norm)
    return Normalised(y, shift + offset, inverse, variance), passed


def _backward(context: Context, saved: Saved, cotangents: Normalised, *, norm: Norm) -> Any:
    """With `z` for `x` normalised: `dx = (dy - mean(dy) - z mean(dy z)) scale / std`."""
    (x, scale, bias, residual), (_, mean, inverse, _) = saved.operands, saved.results
    point, dy = Point(x, residual, None, mean, inverse * scale, bias, saved.residuals), cotangents.y
    dgain, dbias, dresidual = to_factors(context, point, dy, saved.addend)
    if dresidual is not None:
        dy, point = dresidual, point._replace(passed=None)
    dscale, share = dgain * inverse, -point.gain / len(x)
    return (
        to_x(context, point, dy, share * dbias, share * inverse * dscale),
        dscale,
        dbias,
        dresidual,
    )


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
    context: Context,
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
    shards = context.shards(len(x))
    pixels, channels = len(x) // shards, x.shape[1]
    if max(pixels, channels) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 pixels and channels")
    columns = -(-channels // (_WIDTH * _MOST_LANES))  # Of tiles.
    lanes = -(-channels // (_WIDTH * columns))
    depth = _BYTES_IN_FLIGHT * (2 if name == "forward_sums" else 1) // (_WIDTH * x.itemsize)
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


def _as_bits(mask: Array | None) -> Array | None:
    """A byte for each thread's channels, or one for the whole pixel."""
    if mask is None:
        return None
    return reference.pack_bits(mask) if mask.shape[1] > 1 else mask.astype(jnp.uint8) * 255


def _masking(x: Array, mask: Array | None) -> dict[str, Any]:
    per_byte = _WIDTH if mask is None or mask.shape[1] > 1 else x.shape[1]
    return dict(kHasMask=mask is not None, kMaskStride=per_byte)


def _total(of_splits: Array) -> Array:
    return of_splits.sum(0, keepdims=True)
