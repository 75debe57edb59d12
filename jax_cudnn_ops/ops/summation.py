"""Sum and broadcast: two linear primitives that transpose into each other."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.dtypes import FLOAT32, accumulator
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.sharding import explicit_sharding
from jax_cudnn_ops.ops import stages
from jax_cudnn_ops.ops.shapes import shifted


def _sum_reference(x: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.sum(x.astype(accumulator(x.dtype)), axes, keepdims=True)


def _sum_route(context: Context, x: Array, *, axes: tuple[int, ...]) -> Array:
    kernel: stages.Kernel = stages.multiply_by_ones
    # A float32 product may run in TF32, and the notes of cuDNN's plans do not tell which do.
    if x.dtype == FLOAT32:
        kernel = functools.partial(
            stages.combine_slices, functools.partial(functools.reduce, operator.add)
        )
    return stages.reduce_in_stages(
        context,
        x,
        axes,
        kernel=kernel,
        legacy_mode="sum",
        reference=_sum_reference,
        finish=_sum_reference,
    )


total = Op("sum", _sum_reference, _sum_route)
"""Sums over `axes`, which it keeps, into at least float32."""


@total.def_jvp
def _sum_jvp(result: Array, operands: Any, tangents: Sequence[Array], **params: Any) -> Array:
    return total(*tangents, **params)


@total.def_transpose
def _sum_transpose(
    cotangent: Array, operands: Any, index: int, *, options: Options, **_: Any
) -> Array:
    return broadcast_as(cotangent.astype(operands[0].dtype), operands[0], options)


@total.def_batch
def _sum_batch(x: Array, *, axes: tuple[int, ...], options: Options) -> Array:
    return total(x, axes=shifted(axes), options=options)


def _broadcast_reference(x: Array, *, shape: Shape, sharding: NamedSharding | None) -> Array:
    return jnp.broadcast_to(x, shape, out_sharding=sharding)


# cuDNN has no engine for a broadcast. The primitive is there for its transpose.
_broadcast = Op("broadcast", _broadcast_reference, route=None)


def broadcast_as(x: Array, aval: Any, options: Options) -> Array:
    """Broadcasts `x` to the shape and sharding of `aval`, which has the same rank."""
    sharding = explicit_sharding(aval)
    if x.shape == aval.shape and sharding in (None, jax.typeof(x).sharding):
        return x
    return _broadcast(x, shape=aval.shape, sharding=sharding, options=options)


def sum_as(x: Array, aval: Any, options: Options) -> Array:
    """Sums and casts `x` to the shape and dtype of `aval`, which has the same rank."""
    axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] != aval.shape[axis])
    summed = total(x, axes=axes, options=options) if axes else x
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        summed = summed.real
    return summed.astype(aval.dtype)


@_broadcast.def_jvp
def _broadcast_jvp(result: Array, operands: Any, tangents: Sequence[Array], **params: Any) -> Array:
    return _broadcast(*tangents, **params)


@_broadcast.def_transpose
def _broadcast_transpose(
    cotangent: Array, operands: Any, index: int, *, options: Options, **_: Any
) -> Array:
    return sum_as(cotangent, operands[0], options)


@_broadcast.def_batch
def _broadcast_batch(
    x: Array, *, shape: Shape, sharding: NamedSharding | None, options: Options
) -> Array:
    if mapped := explicit_sharding(jax.typeof(x)):
        rest = mapped.spec[1:] if sharding is None else sharding.spec
        sharding = NamedSharding(mapped.mesh, PartitionSpec(mapped.spec[0], *rest))
    return _broadcast(x, shape=(x.shape[0], *shape), sharding=sharding, options=options)
