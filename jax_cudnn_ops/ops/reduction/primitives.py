"""Sum and broadcast: two linear primitives that transpose into each other."""

import contextlib
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.dtypes import FLOAT32, accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.sharding import explicit_sharding, map_groups
from jax_cudnn_ops.ops.common.shapes import collapse, kept, shifted
from jax_cudnn_ops.ops.reduction import cudnn as stages
from jax_cudnn_ops.ops.reduction import matmul as products
from jax_cudnn_ops.runtime import custom_call


def total(
    x: Array,
    axes: tuple[int, ...],
    options: Options,
    *,
    divisor: Any = 1,
    dtype: np.dtype | None = None,
) -> Array:
    """Sums over `axes`, which it keeps, in at least float32. Then divides, and casts to `dtype`."""
    return _sum(x, axes=axes, divisor=divisor, dtype=dtype, options=options)


def _add(x: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.sum(x.astype(accumulator(x.dtype)), axes, keepdims=True)


def _divide(sums: Array, divisor: Any, dtype: np.dtype | None) -> Array:
    y = sums if divisor == 1 else sums / divisor
    return y if dtype is None else y.astype(dtype)


def _sum_reference(x: Array, *, axes: tuple[int, ...], divisor: Any, dtype: Any) -> Array:
    return _divide(_add(x, axes=axes), divisor, dtype)


def _sum_route(
    context: Context, x: Array, *, axes: tuple[int, ...], divisor: Any, dtype: Any
) -> Array:
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    if reduced in ((False, True), (False, True, False)):
        shards = context.shards(x.shape[0])
        x_3d = x.reshape(*sizes[:2], -1)
        if products.needs_one_stage(x.dtype, (sizes[0] // shards, *x_3d.shape[1:])):
            kernel = functools.partial(
                products.whole_sums,
                context.options,
                scale=1 / divisor,
                dtype=FLOAT32 if dtype is None else dtype,
            )
            sums = map_groups(kernel, [x_3d], shards=shards, elements=x.size)
            return sums.reshape(kept(x.shape, axes))

    def in_stages(kernel: stages.Kernel, x: Array) -> Array:
        sums = stages.reduce_in_stages(
            context, x, axes, kernel=kernel, legacy_mode="sum", reference=_add, finish=_add
        )
        return _divide(sums, divisor, dtype)

    if x.dtype != FLOAT32:
        return in_stages(products.partial_sums, x)
    if products.may_be_exact(context.options, x):
        with contextlib.suppress(UnsupportedError):
            return custom_call.follow(functools.partial(in_stages, products.partial_sums), x)
    add_slices = functools.partial(functools.reduce, operator.add)
    return in_stages(functools.partial(stages.combine_slices, add_slices), x)


_sum = Op("sum", _sum_reference, _sum_route)


@_sum.def_linear
def _sum_transpose(cotangent: Array, x: Any, *, divisor: Any, options: Options, **_: Any) -> Array:
    share = _divide(cotangent.astype(accumulator(x.dtype)), divisor, x.dtype)
    return broadcast_as(share, x, options)


@_sum.def_batch
def _sum_batch(x: Array, *, axes: tuple[int, ...], **params: Any) -> Array:
    return _sum(x, axes=shifted(axes), **params)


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
    summed = total(x, axes, options) if axes else x
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        summed = summed.real
    return summed.astype(aval.dtype)


@_broadcast.def_linear
def _broadcast_transpose(cotangent: Array, x: Any, *, options: Options, **_: Any) -> Array:
    return sum_as(cotangent, x, options)


@_broadcast.def_batch
def _broadcast_batch(
    x: Array, *, shape: Shape, sharding: NamedSharding | None, options: Options
) -> Array:
    if mapped := explicit_sharding(jax.typeof(x)):
        rest = mapped.spec[1:] if sharding is None else sharding.spec
        sharding = NamedSharding(mapped.mesh, PartitionSpec(mapped.spec[0], *rest))
    return _broadcast(x, shape=(x.shape[0], *shape), sharding=sharding, options=options)
