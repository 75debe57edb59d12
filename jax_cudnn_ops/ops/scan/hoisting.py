"""Takes out of a loop what is better done, and differentiated, outside it.

That is the work on constants alone, and what `fori_loop` leads people to write: a counter, arrays
that are indexed by it, and a carried buffer that is written at it. Those become `xs` and `ys`.
Left inside, each step's gradient would be as large as the whole array.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jax_cudnn_ops.core import functions
from jax_cudnn_ops.core.explanation import equations
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.scan import operations
from jax_cudnn_ops.ops.scan.around import AllSteps
from jax_cudnn_ops.ops.scan.graph import (
    Graph,
    Kind,
    Value,
    ancestors,
    evaluate,
    is_cheap,
    is_inexact,
)
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, count_bytes

_MOST_HOISTED = 16 << 20  # Bytes over all steps, unless they come from an array as large.


class Hoisted:
    """`loop` is what is left of the `original`."""

    def __init__(self, original: Loop) -> None:
        self.original = original
        graph = Graph(original, differentiable=True)
        pairs = enumerate(zip(graph.carry, graph.next, strict=True))
        if counters := [n for n, (x, y) in pairs if _counts(x, y, original.length)]:
            graph = Graph(original, differentiable=True, counters=counters)
        self._graph = graph
        fixed = (y for each in graph.equations for y in each.results if y.kind == Kind.FIXED)
        self._pinned = graph.descendants(filter(_has_its_own_gradient, fixed))
        self._next = dict(zip(graph.carry, graph.next, strict=True))
        self._buffers = {
            x: axis
            for x, y in self._next.items()
            if (axis := _written_axis(graph, x, y)) is not None
        }
        self._carry = [
            x for x in graph.carry if x.kind == Kind.RECURRENT and x not in self._buffers
        ]
        updates = [_update_and_index(self._next[x], axis) for x, axis in self._buffers.items()]
        results = [
            *map(self._next.__getitem__, self._carry),
            *graph.ys,
            *(x for pair in updates for x in pair),
        ]
        outside = self._outside(results)
        self._consts, self._xs = (
            [x for x in outside if x.kind == kind] for kind in (Kind.FIXED, Kind.STEPWISE)
        )
        inputs = self._consts, self._carry, self._xs

        def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            known = dict(
                zip((*self._consts, *self._carry, *self._xs), (*consts, *carry, *xs), strict=True)
            )
            found = evaluate(results, known)
            return found[: len(carry)], found[len(carry) :]

        self.loop = original.with_step(step, *([x.aval for x in each] for each in inputs))

    def _outside(self, results: list[Value]) -> list[Value]:
        """The values that the loop is given."""
        found, seen, pending = [], set(), results[::-1]
        while pending:
            if (value := pending.pop()) in seen or value.kind == Kind.CONSTANT:
                continue
            seen.add(value)
            is_fixed = value.kind == Kind.FIXED or self._is_lookup(value)
            if not value.maker or (is_fixed and value not in self._pinned):
                found.append(value)
            else:
                pending += value.operands[::-1]
        return found

    def _is_lookup(self, value: Value) -> bool:
        if value.kind != Kind.STEPWISE or value.op not in operations.LOOKUPS:
            return False
        table, *places = value.operands
        most = max(_MOST_HOISTED, 2 * count_bytes([table]))
        is_small = self.original.length * count_bytes([value]) <= most
        steps = (each for each in ancestors(places) if each.results[0].kind > Kind.FIXED)
        return table.kind <= Kind.FIXED and is_small and all(is_cheap(each.eqn) for each in steps)

    def __call__(self, scan: Callable[..., Any], consts: Arrays, init: Arrays, xs: Arrays) -> Any:
        """`scan` is called as the reference is."""
        graph, loop = self._graph, self.original
        last = dict(zip(graph.carry, init, strict=True))
        values = AllSteps(
            loop, dict(zip(graph.inputs, (*consts, *init, *xs), strict=True)), is_typed=True
        )
        ranks = jnp.arange(loop.length, dtype=np.int32)[:: -1 if loop.reverse else 1]
        for x in (x for x in graph.carry if x.kind == Kind.STEPWISE):
            (stride,) = values([y for y in self._next[x].operands if y is not x])
            stride = jnp.broadcast_to(-stride if self._next[x].op == "sub" else stride, x.shape)
            counts = lax.expand_dims(ranks.astype(x.dtype), range(1, 1 + len(x.shape)))
            values.known[x] = last[x][None] + stride[None] * counts
            last[x] = last[x] + stride * np.asarray(loop.length).astype(x.dtype)
        carry, ys = scan(*map(values, (self._consts, self._carry, self._xs)), loop=self.loop)
        last |= zip(self._carry, carry, strict=True)
        written = iter(ys[len(graph.ys) :])
        for x, axis in self._buffers.items():
            clips = self._next[x].params.get("mode", "clip") in ("clip", lax.GatherScatterMode.CLIP)
            last[x] = _write(last[x], axis, next(written), next(written), ranks, clips=clips)
        return list(last.values()), ys[: len(graph.ys)]


@functions.cached
def hoist(loop: Loop) -> Hoisted:
    return Hoisted(loop)


def _has_its_own_gradient(value: Value) -> bool:
    """Whether a sum of the steps' cotangents must not take their place, as in a narrow type."""
    assert value.maker
    if value.op == "convert_element_type":
        return (
            is_inexact(value.operands[0])
            and value.dtype.itemsize < value.operands[0].dtype.itemsize
        )
    inner = (each for jaxpr in jaxprs_in_params(dict(value.params)) for each in equations(jaxpr))
    return any(eqn.primitive.name == "custom_vjp_call" for eqn in (value.maker.eqn, *inner))


def _counts(carry: Value, following: Value, length: int) -> bool:
    if following.op not in ("add", "sub") or not jnp.issubdtype(carry.dtype, np.integer):
        return False
    operands = following.operands
    a, b = operands[::-1] if following.op == "add" and operands[1] is carry else operands
    return a is carry and b.kind <= Kind.FIXED and length * count_bytes([carry]) <= _MOST_HOISTED


def _written_axis(graph: Graph, carry: Value, following: Value) -> int | None:
    """If the carry is never read, and each step replaces one whole slice of it along an axis."""
    if (
        following.op not in ("dynamic_update_slice", "scatter")
        or following.operands[0] is not carry
    ):
        return None
    if graph.uses[carry] > 1 or graph.uses[following] > 1 or not carry.size:
        return None
    if following.op == "scatter":
        numbers, (_, index, update) = following.params["dimension_numbers"], following.operands
        if index.shape != (1,) or numbers.operand_batching_dims:
            return None
        (axis,) = numbers.scatter_dims_to_operand_dims
        return axis if update.size * carry.shape[axis] == carry.size else None
    shape = following.operands[1].shape
    return next((a for a in range(len(shape)) if shape == with_size(carry.shape, a, 1)), None)


def _update_and_index(following: Value, axis: int) -> tuple[Value, Value]:
    _, first, *rest = following.operands
    return (rest[0], first) if following.op == "scatter" else (first, rest[axis])


def _write(
    buffer: Array, axis: int, updates: Array, places: Array, ranks: Array, *, clips: bool
) -> Array:
    """Of the steps that write a slice, the one of the highest rank, which runs last, prevails."""
    old = jnp.moveaxis(buffer, axis, 0)
    if places.dtype.kind == "u":
        places = jnp.minimum(places, min(len(old), np.iinfo(places.dtype).max))
    places = places.ravel().astype(np.int32 if places.dtype.itemsize < 8 else places.dtype)
    slots = jnp.full(len(old), -1, np.int32).at[places]
    latest = slots.max(ranks, mode="clip" if clips else "drop", wrap_negative_indices=False)
    steps = ranks[latest]  # The ranks are their own inverse.
    new = updates.reshape(len(ranks), *old.shape[1:])[steps]
    is_written = lax.expand_dims(latest >= 0, range(1, old.ndim))
    return jnp.moveaxis(jnp.where(is_written, new, old), 0, axis)
