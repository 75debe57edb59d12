"""Group norm on our own kernels, which `group_norm.cuh` describes.

The residuals are each group's three statistics.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import Context, CustomVjp, Saved, UnsupportedError, type_of
from jax_cudnn_ops.ops.common.activations import Activation
from jax_cudnn_ops.ops.norm import reference
from jax_cudnn_ops.ops.norm.moments import Spread, centre
from jax_cudnn_ops.runtime import kernels

_LINE = 128  # Bytes.
_DEPTH = 8  # A thread's pixels.
# Tiles between the end of a part and its second pass: time to merge its sums, while L2 holds it.
_SLACK = {"forward": 300, "backward": 0}


def too_wide(dtype: Any, size: int) -> str | None:
    if size > kernels.THREADS * kernels.vector_width(size, dtype):
        return f"groups of {size} channels are too wide for the kernel"
    return None


def _forward(context: Context, *operands: Array, training: bool, **params: Any) -> list[Array]:
    outputs = [type_of(operands[0]), _per_group(operands, 3, **params)]
    return _launch("forward", operands, outputs, **params)[:2]


def _backward(context: Context, saved: Saved, dy: Array, **params: Any) -> Sequence[Array]:
    """For `z`, `x` normalised, and `g = scale f' dy`: `dx = (g - mean(g) - z mean(g z)) / std`."""
    x, scale, _ = saved.operands
    per_item = ShapeDtypeStruct((len(x), len(scale)), scale.dtype)
    outputs = [type_of(x), per_item, per_item, _per_group(saved.operands, 2, **params)]
    inputs = [*saved.operands, saved.residuals, dy]
    dx, dscale, dbias, *_ = _launch("backward", inputs, outputs, **params)
    return dx, dscale.sum(0), dbias.sum(0)


def _residuals(operands: Any, y: Array, *, num_groups: int, epsilon: float, **__: Any) -> Array:
    x = operands[0]
    _, (shift, offset, variance) = centre(x, (1,), spread=Spread(groups=(2, num_groups)))
    statistics = jnp.stack([shift, offset, lax.rsqrt(variance + epsilon)], -1)
    return statistics[:, 0, :: x.shape[2] // num_groups]


group_norm = CustomVjp(
    "native", "group_norm", reference.group_norm, _forward, _backward, _residuals, sees_operand=True
)


def _per_group(operands: Any, numbers: int, *, num_groups: int, **_: Any) -> ShapeDtypeStruct:
    x, scale, _ = operands
    return ShapeDtypeStruct((len(x), num_groups, numbers), scale.dtype)


def _launch(
    name: str, inputs: Any, outputs: Any, *, num_groups: int, epsilon: float, function: Activation
) -> list[Array]:
    x, scale, *_ = inputs
    (batch, pixels, channels), size = x.shape, x.shape[2] // num_groups
    threads = kernels.THREADS

    def lanes(span: int) -> int:
        """The threads across a tile that spans so many channels."""
        return span // kernels.vector_width(span, x.dtype)

    def is_enough(span: int) -> bool:
        """Whole cache lines, in full vectors, and work for every thread."""
        is_packed = span // lanes(span) == kernels.vector_width(channels, x.dtype)
        return is_packed and span * x.itemsize >= _LINE and lanes(span) * pixels >= 4 * threads

    divisors = [n for n in range(1, min(num_groups, 8 * threads) + 1) if num_groups % n == 0]
    spans = [n * size for n in divisors if lanes(n * size) <= threads]
    span = next(filter(is_enough, spans), spans[-1])
    rows = threads // lanes(span)
    depth = min(_DEPTH, -(-pixels // rows))
    parts, tiles_per_part = batch * channels // span, -(-pixels // (rows * depth))
    tiles = parts * tiles_per_part
    if max(pixels, tiles, channels) >= 2**29:
        raise UnsupportedError("the kernel takes under 2^29 pixels, channels and tiles")
    lag = 0 if tiles_per_part == 1 else min(tiles, tiles_per_part + _SLACK[name])
    return kernels.launch(
        f"ops/norm/group_norm_{name}",
        inputs,
        [
            *outputs,
            jnp.zeros(1 + parts, jnp.int32),
            ShapeDtypeStruct((tiles, 2, span), scale.dtype),
        ],
        blocks=tiles + lag,
        T=x.dtype,
        kActivation=kernels.enumerator("Activation", function.kind),
        kCoef=function.coef,
        kEpsilon=epsilon,
        kBatch=batch,
        kPixels=pixels,
        kChannels=channels,
        kGroupSize=size,
        kTileChannels=span,
        kWidth=span // lanes(span),
        kDepth=depth,
        kLag=lag,
    )
