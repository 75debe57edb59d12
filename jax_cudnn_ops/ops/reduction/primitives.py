"""The reductions' primitives. Sum and broadcast are linear, and transpose into each other."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_ops.core import Backend, Context, Op, Shape, accumulator
from jax_cudnn_ops.core.sharding import explicit_sharding
from jax_cudnn_ops.ops.common.shapes import shifted
from jax_cudnn_ops.ops.reduction import cudnn, reference

_SUMS = cudnn.sum_in_one_stage, cudnn.sum_by_matmul, cudnn.sum_by_slices
_sum = Op("sum", reference.total, [Backend("cudnn", run) for run in _SUMS])
# cuDNN has no gradient for the other reductions, so the reference gives it.
reduce = Op("reduce", reference.reduce, [Backend("cudnn", cudnn.reduce)])


def total(
    x: Array, axes: tuple[int, ...], context: Context, *, divisor: Any = 1, dtype: Any = None
) -> Array:
    """Sums over `axes`, which it keeps, in at least float32. Then divides, and casts to `dtype`."""
    return _sum(x, axes=axes, divisor=divisor, dtype=dtype, context=context)


@_sum.def_linear
def _sum_transpose(cotangent: Array, x: Any, *, divisor: Any, context: Context, **_: Any) -> Array:
    """Each addend of `sum(x) / n` gets `g / n`."""
    share = reference.divide(cotangent.astype(accumulator(x.dtype)), divisor, x.dtype)
    return broadcast_as(share, x, context)


def _batch(op: Op, x: Array, *, axes: tuple[int, ...], **params: Any) -> Array:
    return op(x, axes=shifted(axes), **params)


_sum.def_batch(functools.partial(_batch, _sum))
reduce.def_batch(functools.partial(_batch, reduce))


def _broadcast_reference(x: Array, *, shape: Shape, sharding: NamedSharding | None) -> Array:
    return jnp.broadcast_to(x, shape, out_sharding=sharding)


# cuDNN has no engine for a broadcast. The primitive is there for its transpose.
_broadcast = Op("broadcast", _broadcast_reference)


def broadcast_as(x: Array, aval: Any, context: Context) -> Array:
    """Broadcasts `x` to the shape and sharding of `aval`, which has the same rank."""
    sharding = explicit_sharding(aval)
    if x.shape == aval.shape and sharding in (None, jax.typeof(x).sharding):
        return x
    return _broadcast(x, shape=aval.shape, sharding=sharding, context=context)


def sum_as(x: Array, aval: Any, context: Context) -> Array:
    """Sums and casts `x` to the shape and dtype of `aval`, which has the same rank."""
    axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] != aval.shape[axis])
    summed = total(x, axes, context) if axes else x
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        summed = summed.real
    return summed.astype(aval.dtype)


@_broadcast.def_linear
def _broadcast_transpose(cotangent: Array, x: Any, *, context: Context, **_: Any) -> Array:
    """An element that is copied gets the sum of its copies' cotangents."""
    return sum_as(cotangent, x, context)


@_broadcast.def_batch
def _broadcast_batch(
    x: Array, *, shape: Shape, sharding: NamedSharding | None, context: Context
) -> Array:
    if mapped := explicit_sharding(jax.typeof(x)):
        rest = mapped.spec[1:] if sharding is None else sharding.spec
        sharding = NamedSharding(mapped.mesh, PartitionSpec(mapped.spec[0], *rest))
    return _broadcast(x, shape=(x.shape[0], *shape), sharding=sharding, context=context)
