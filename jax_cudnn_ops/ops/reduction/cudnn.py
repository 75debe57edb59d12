"""Reductions in two stages: cuDNN reads the data, and XLA finishes from its partial results.

cuDNN's own reductions are several times slower than XLA's, so only float64 takes one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import FLOAT32, FLOAT64, Context, Options
from jax_cudnn_ops.ops.common.shapes import can_align, collapse, kept, round_up, with_size
from jax_cudnn_ops.ops.reduction import matmul, reference
from jax_cudnn_ops.runtime import View, custom_call, legacy, map_groups
from jax_cudnn_ops.runtime.graph import Graph, Value, extreme, where

Axes = tuple[int, ...]
Kernel = Callable[[Options, Array], tuple[Array, int]]
"""Takes `(outer, length, inner)` to partial results `(outer, parts, inner)` in float32, and says
how much of `length` they cover."""

_SLICES = 8
_LARGEST = float(jnp.finfo(FLOAT32).max)


def slower_sum(x: Array, axes: Sequence[int]) -> str | None:
    if x.dtype == FLOAT64:
        return "cuDNN's float64 routines are slower than XLA"
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    if not any(reduced):
        return "there is nothing to add"
    is_per_item = all(x.shape[axis] == 1 or axis in axes for axis in range(1, x.ndim))
    if reduced[-1] and (0 in axes or not is_per_item):
        return "cuDNN is slower than XLA along the last axes"
    is_narrow = not reduced[-1] and sizes[-1] < 8 and can_align(*sizes[-2:])
    if x.shape[-1] % 8 and not is_narrow:
        return "cuDNN is slower than XLA unless rows hold a multiple of 8 elements"
    return None


def sum_in_one_stage(
    context: Context, x: Array, *, axes: Axes, divisor: Any, dtype: Any
) -> Array | None:
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    if reduced not in ((False, True), (False, True, False)):
        return None
    shards, matrices = context.shards(x.shape[0]), x.reshape(*sizes[:2], -1)
    if not matmul.needs_one_stage(x.dtype, (sizes[0] // shards, *matrices.shape[1:])):
        return None
    dtype = FLOAT32 if dtype is None else dtype
    kernel = functools.partial(matmul.whole_sums, context.options, scale=1 / divisor, dtype=dtype)
    sums = map_groups(kernel, [matrices], shards=shards, elements=x.size)
    return sums.reshape(kept(x.shape, axes))


def sum_by_matmul(context: Context, x: Array, **params: Any) -> Array | None:
    is_suited = x.itemsize == 2 or (x.dtype == FLOAT32 and matmul.may_be_exact(context.options, x))
    return _sum(context, matmul.partial_sums, x, **params) if is_suited else None


def sum_by_slices(context: Context, x: Array, **params: Any) -> Array:
    return _sum(context, functools.partial(_combine_slices, "sum"), x, **params)


def _sum(
    context: Context, kernel: Kernel, x: Array, *, axes: Axes, divisor: Any, dtype: Any
) -> Array:
    add = reference.total
    return reference.divide(_in_stages(context, x, axes, "sum", kernel, add, add), divisor, dtype)


def reduce(context: Context, x: Array, *, kind: str, axes: Axes) -> Array:
    if x.dtype == FLOAT64 and kind == "logsumexp":  # cuDNN has its two reductions, but no `exp`.
        top = reduce(context, x, kind="max", axes=axes)
        shift = jnp.where(jnp.isfinite(top), top, 0)
        return jnp.log(reduce(context, jnp.exp(x - shift), kind="norm1", axes=axes)) + shift
    plain = functools.partial(reference.reduce, kind=kind)
    # A partial product that is zero has underflowed, and must count.
    finish = functools.partial(reference.reduce, kind="prod" if kind == "prod_nonzero" else kind)
    y = _in_stages(context, x, axes, kind, functools.partial(_combine_slices, kind), plain, finish)
    if x.dtype == FLOAT64 and kind in ("min", "max"):
        # cuDNN starts from the largest finite number, which hides a run of infinities.
        in_doubt = jnp.any(jnp.abs(y) == jnp.finfo(x.dtype).max)
        return lax.cond(in_doubt, lambda: plain(x, axes=axes), lambda: y)
    return y


def _in_stages(
    context: Context,
    x: Array,
    axes: Axes,
    kind: str,
    kernel: Kernel,
    leftover: Callable[..., Array],
    finish: Callable[..., Array],
) -> Array:
    """Reduces `axes` of `x`, and keeps them with size 1.

    cuDNN takes the longest run of reduced axes. `leftover(x, axes=...)` takes what it leaves of
    that run, and `finish(parts, axes=...)` all partial results.
    """
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    runs = tuple(run for run in range(len(sizes)) if reduced[run])
    if not runs:
        return leftover(x, axes=axes)

    def partial_results(x: Array) -> Array:
        if x.shape[1] == 1:
            return leftover(x, axes=(1,))
        if x.dtype == FLOAT64:
            parts, covered = legacy.reduce(kind, x)
        else:
            parts, covered = kernel(context.options, x)
        if covered == x.shape[1]:
            return parts
        return jnp.concatenate([parts, leftover(x[:, covered:], axes=(1,))], axis=1)

    def first_stage(x: Array) -> Array:
        run = max(runs, key=lambda run: x.shape[run])
        parts = partial_results(x.reshape(math.prod(x.shape[:run]), x.shape[run], -1))
        return parts.reshape(with_size(x.shape, run, -1))

    shards = context.shards(x.shape[0])
    parts = map_groups(first_stage, [x.reshape(sizes)], shards=shards, elements=x.size)
    result = finish(parts.reshape(-1, *parts.shape[2:]), axes=runs)
    return result.reshape(kept(x.shape, axes))


def _combine_slices(kind: str, options: Options, x: Array) -> tuple[Array, int]:
    """Given its `kind`, a `Kernel` that cuts `length` into slices for one pointwise graph."""
    outer, length, inner = x.shape
    rows = -(-length // _SLICES)
    if rows > 8:
        rows = round_up(rows, 8 // math.gcd(inner, 8))  # Keeps the slices aligned for wide loads.
    dims, strides = (1, outer, rows * inner), (x.size, length * inner, 1)
    graph = Graph(*(View(0, dims, strides, i * rows * inner) for i in range(length // rows)))
    steps = graph.store(_formula(kind, graph.inputs), View.packed(1, dims), options)
    parts = custom_call.run(steps, [x], ShapeDtypeStruct((outer, rows, inner), FLOAT32))
    return parts, len(graph.inputs) * rows


def _formula(kind: str, slices: Sequence[Value]) -> Value:
    match kind:
        case "sum":
            return functools.reduce(operator.add, slices)
        case "prod":
            return functools.reduce(operator.mul, slices)
        case "prod_nonzero":
            return _formula("prod", [where(x.apply("CMP_NEQ", 0), x, 1) for x in slices])
        case "min" | "max":
            return extreme(kind, slices)
        case "abs_max":
            return extreme("max", [x.apply("ABS") for x in slices])
        case "norm1":
            return functools.reduce(operator.add, (x.apply("ABS") for x in slices))
        case "norm2":
            return functools.reduce(operator.add, (x * x for x in slices)).apply("SQRT")
        case "logsumexp":
            # A finite shift lets infinities through, and the sum keeps a NaN that `MAX` drops.
            top = functools.reduce(lambda a, b: a.apply("MAX", b), slices)
            shift = top.apply("MAX", -_LARGEST).apply("MIN", _LARGEST)
            terms = [x.apply("SUB", shift).apply("EXP") for x in slices]
            return _formula("sum", terms).apply("LOG") + shift
    raise KeyError(kind)
