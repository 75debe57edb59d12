"""Reductions in two stages: cuDNN reads the data, and XLA finishes from its partial results.

cuDNN's own reductions are several times slower than XLA's, so only float64 takes one.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core.dtypes import FLOAT32, FLOAT64
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.sharding import map_groups
from jax_cudnn_ops.ops.common.shapes import collapse, kept, with_size
from jax_cudnn_ops.runtime import custom_call, legacy
from jax_cudnn_ops.runtime.graph import Graph, Value
from jax_cudnn_ops.runtime.program import View

Kernel = Callable[[Options, Array], tuple[Array, int]]
"""Takes `(outer, length, inner)` to partial results `(outer, parts, inner)` in float32, and says
how much of `length` they cover."""

_SLICES = 8


def reduce_in_stages(
    context: Context,
    x: Array,
    axes: tuple[int, ...],
    *,
    kernel: Kernel,
    legacy_mode: str,
    reference: Callable[..., Array],
    finish: Callable[..., Array],
) -> Array:
    """Reduces `axes` of `x`, and keeps them with size 1.

    cuDNN takes the longest run of reduced axes. `reference(x, axes=...)` takes what it leaves of
    that run, and `finish(parts, axes=...)` all partial results.
    """
    sizes, reduced = collapse(x.shape, [axis in axes for axis in range(x.ndim)])
    runs = tuple(run for run in range(len(sizes)) if reduced[run])
    if not runs:
        return reference(x, axes=axes)

    def partial_results(x: Array) -> Array:
        if x.shape[1] == 1:
            return reference(x, axes=(1,))
        if x.dtype == FLOAT64:
            parts, covered = legacy.reduce(legacy_mode, x)
        else:
            parts, covered = kernel(context.options, x)
        if covered == x.shape[1]:
            return parts
        return jnp.concatenate([parts, reference(x[:, covered:], axes=(1,))], axis=1)

    def first_stage(x: Array) -> Array:
        run = max(runs, key=lambda run: x.shape[run])
        parts = partial_results(x.reshape(math.prod(x.shape[:run]), x.shape[run], -1))
        return parts.reshape(with_size(x.shape, run, -1))

    shards = context.shards(x.shape[0])
    parts = map_groups(first_stage, [x.reshape(sizes)], shards=shards, elements=x.size)
    result = finish(parts.reshape(-1, *parts.shape[2:]), axes=runs)
    return result.reshape(kept(x.shape, axes))


def combine_slices(
    formula: Callable[[Sequence[Value]], Value], options: Options, x: Array
) -> tuple[Array, int]:
    """Given its `formula`, a `Kernel` that cuts `length` into slices for one pointwise graph."""
    outer, length, inner = x.shape
    rows = -(-length // _SLICES)
    if rows > 8:
        rows += -rows % (8 // math.gcd(inner, 8))  # Keeps the slices aligned for wide loads.
    dims, strides = (1, outer, rows * inner), (x.size, length * inner, 1)
    graph = Graph(*(View(0, dims, strides, i * rows * inner) for i in range(length // rows)))
    steps = graph.store(formula(graph.inputs), View.packed(1, dims), options)
    parts = custom_call.run(steps, [x], ShapeDtypeStruct((outer, rows, inner), FLOAT32))
    return parts, len(graph.inputs) * rows
