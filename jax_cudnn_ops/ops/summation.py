"""Sum and broadcast: two linear primitives that transpose into each other."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn_ops.core import custom_call
from jax_cudnn_ops.core.arguments import Shape
from jax_cudnn_ops.core.dtypes import FLOAT32, FLOAT64, accumulator
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.program import View
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.sharding import explicit_sharding, map_groups
from jax_cudnn_ops.graph import Graph
from jax_cudnn_ops.ops import legacy
from jax_cudnn_ops.ops.shapes import collapse, shifted, with_size


def reduce_in_stages(
    context: Context,
    x: Array,
    axes: Sequence[int],
    kernel: Callable[[Array], Array],
    finish: Callable[[Array, tuple[int, ...]], Array],
) -> Array:
    """Reduces `axes` of `x`, and keeps them with size 1.

    `kernel` takes the longest run of reduced axes, from `(outer, length, inner)` to partial results
    `(outer, parts, inner)`. `finish` reduces those, over the other runs and the groups too.
    """
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    runs = tuple(run for run in range(len(sizes)) if reduced[run])

    def first_stage(x: Array) -> Array:
        run = max(runs, key=lambda run: x.shape[run])
        parts = kernel(x.reshape(math.prod(x.shape[:run]), x.shape[run], -1))
        return parts.reshape(with_size(x.shape, run, -1))

    shards = context.shards(x.shape[0])
    parts = map_groups(first_stage, [x.reshape(sizes)], shards=shards, elements=x.size)
    result = finish(parts.reshape(-1, *parts.shape[2:]), runs)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _sum_reference(x: Array, *, axes: tuple[int, ...]) -> Array:
    return jnp.sum(x.astype(accumulator(x.dtype)), axes, keepdims=True)


def _sum_route(context: Context, x: Array, *, axes: tuple[int, ...]) -> Array:
    if all(x.shape[axis] == 1 for axis in axes):
        return _sum_reference(x, axes=axes)
    return reduce_in_stages(
        context, x, axes, functools.partial(_partial_sums, context.options), jnp.sum
    )


def _partial_sums(options: Options, x: Array) -> Array:
    """cuDNN's reductions are several times slower than XLA's, so only float64 takes one."""
    if x.shape[1] == 1:
        return x.astype(accumulator(x.dtype))
    if x.dtype == FLOAT64:
        return legacy.reduce("sum", x)
    # Any float32 product may run in TF32: the notes of cuDNN's plans do not tell which.
    kernel = _add_slices if x.dtype in SLICED else _multiply_by_ones
    parts, covered = kernel(options, x)
    return jnp.concatenate([parts, x[:, covered:].astype(FLOAT32)], axis=1)


SLICED = (FLOAT32,)
_SLICES = 32
_COLUMNS = 16384


def _add_slices(options: Options, x: Array) -> tuple[Array, int]:
    """Cuts the middle axis into slices and adds them. Also returns how much of it they cover."""
    outer, length, inner = x.shape
    rows = -(-length // _SLICES)
    if rows > 8:
        rows += -rows % (8 // math.gcd(inner, 8))  # Keeps the slices aligned for wide loads.
    dims, strides = (1, outer, rows * inner), (x.size, length * inner, 1)
    graph = Graph(*(View(0, dims, strides, i * rows * inner) for i in range(length // rows)))
    step = graph.store(functools.reduce(operator.add, graph.inputs), View.packed(1, dims), options)
    parts = custom_call.run([step], [x], ShapeDtypeStruct((outer, rows, inner), FLOAT32))
    return parts, len(graph.inputs) * rows


def _multiply_by_ones(options: Options, x: Array) -> tuple[Array, int]:
    """Sums the middle axis as `ones @ x`. Also returns how much of it the product covers."""
    outer, length, inner = x.shape
    # Folding rows into columns gives a narrow sum enough independent work to fill the GPU.
    fold = max(1, min(length // 64, _COLUMNS // (outer * inner)))
    rows, columns = length // fold, fold * inner
    graph = Graph(
        View.packed(0, (outer, 1, rows)),
        View(1, (outer, rows, columns), (length * inner, columns, 1)),
    )
    ones, matrix = graph.inputs
    step = graph.store(ones @ matrix, View.packed(2, (outer, 1, columns)), options)
    operands = [jnp.ones((outer, 1, rows), x.dtype), x]
    parts = custom_call.run([step], operands, ShapeDtypeStruct((outer, fold, inner), FLOAT32))
    return parts, rows * fold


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
