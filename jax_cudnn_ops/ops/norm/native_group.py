"""Group norm on our own kernels, which `kernels/group_norm.cuh` describes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import type_of
from jax_cudnn_ops.ops.norm.reference import normalise
from jax_cudnn_ops.ops.pointwise.activation import Activation
from jax_cudnn_ops.runtime import kernel as kernels

_LINE = 128  # Bytes.
_DEPTH = 8  # A thread's pixels.
# Tiles between the end of a part and its second pass: time to merge its sums, while L2 holds it.
_SLACK = {"forward": 300, "backward": 0}


def limit(dtype: Any, channels: int, groups: int) -> str | None:
    size = channels // groups
    if size > kernels.THREADS * kernels.vector_width(size, dtype):
        return f"groups of {size} channels are too wide for the kernel"
    return None


@dataclasses.dataclass(frozen=True)
class GroupNorm(reserve.Routine):
    """Takes `x (N, pixels, C)`, and the scale and the bias as `(C,)`, in at least float32."""

    groups: int
    epsilon: float
    function: Activation

    operand_axes = (0, None, None)
    needs_its_reserve = True

    def reference(self, *operands: Array) -> list[Array]:
        x, scale, bias = (
            a.reshape(*(a.shape[:-1] or (1, 1)), self.groups, a.shape[-1] // self.groups)
            for a in operands
        )
        keywords: Any = dict(epsilon=self.epsilon, function=self.function, options=Options("xla"))
        return [lax.collapse(normalise(x, (1, 3), scale, [bias], **keywords)[0], 2)]

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        return jnp.zeros_like(results[0], jnp.uint8, shape=self._per_group(operands, 3).shape)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        outputs = [type_of(operands[0]), self._per_group(operands, 3)]
        return self._launch("forward", operands, outputs)[: 1 + training]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        x, scale, _ = saved.operands
        per_item = ShapeDtypeStruct((len(x), len(scale)), scale.dtype)
        dx, dscale, dbias, *_ = self._launch(
            "backward",
            [*saved.operands, saved.reserve, *cotangents],
            [type_of(x), per_item, per_item, self._per_group(saved.operands, 2)],
        )
        return dx, dscale.sum(0), dbias.sum(0)

    def _per_group(self, operands: Arrays, numbers: int) -> ShapeDtypeStruct:
        x, scale, _ = operands
        return ShapeDtypeStruct((len(x) * self.groups * numbers * scale.itemsize,), jnp.uint8)

    def _launch(self, name: str, inputs: Arrays, outputs: Sequence[Any]) -> list[Array]:
        x, scale, *_ = inputs
        (batch, pixels, channels), size = x.shape, x.shape[2] // self.groups
        if reason := limit(x.dtype, channels, self.groups):
            raise UnsupportedError(reason)
        threads = kernels.THREADS

        def lanes(slab: int) -> int:
            return slab // kernels.vector_width(slab, x.dtype)

        def is_enough(slab: int) -> bool:
            """Whole cache lines, in full vectors, and work for every thread."""
            is_packed = slab // lanes(slab) == kernels.vector_width(channels, x.dtype)
            return is_packed and slab * x.itemsize >= _LINE and lanes(slab) * pixels >= 4 * threads

        divisors = [n for n in range(1, min(self.groups, 8 * threads) + 1) if self.groups % n == 0]
        slabs = [n * size for n in divisors if lanes(n * size) <= threads]
        slab = next(filter(is_enough, slabs), slabs[-1])
        rows = threads // lanes(slab)
        depth = min(_DEPTH, -(-pixels // rows))
        parts, tiles_per_part = batch * channels // slab, -(-pixels // (rows * depth))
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
                ShapeDtypeStruct((tiles, 2, slab), scale.dtype),
            ],
            blocks=tiles + lag,
            T=x.dtype,
            kActivation=kernels.enumerator("Activation", self.function.kind),
            kCoef=self.function.coef,
            kEpsilon=self.epsilon,
            kBatch=batch,
            kPixels=pixels,
            kChannels=channels,
            kGroupSize=size,
            kSlab=slab,
            kWidth=slab // lanes(slab),
            kDepth=depth,
            kLag=lag,
        )
