"""A linear recurrence with few elements and many steps, in chunks of steps that run side by side.

A chunk takes the state `h` to `slope * h + offset`. One pass finds each chunk's slope and offset,
a short scan over those finds the state at its start, and a second pass runs it from there.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import functions, type_of
from jax_cudnn_ops.ops.scan.graph import plain_step
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, Step, in_runs, run_size
from jax_cudnn_ops.runtime import device

_SHORTEST = 32


def size(loop: Loop) -> int | None:
    """The steps of a chunk, if the threads that chunks add outweigh reading the inputs twice."""
    streams = (*loop.types[2], *loop.results(loop.body.out_avals)[1])
    if not loop.is_linear or any(x.ndim < loop.axis for x in streams):
        return None
    lanes, elements = device.target().lanes, math.prod(loop.types[1][0].shape)
    if elements > lanes // 4 or loop.length < 32 * _SHORTEST:
        return None
    wanted = max(_SHORTEST, math.isqrt(loop.length) // 2, loop.length * elements // (4 * lanes))
    return run_size(loop.length, wanted)


def run(scan: Callable[..., Any], loop: Loop, steps: int) -> Step:
    """`scan` is called as the reference is."""
    summary, across, second = _loops(loop, steps)

    def in_chunks(consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        state, *sums = init
        zero, *zeros = (jnp.zeros(x.shape, x.dtype) for x in second.types[1])
        maps, _ = scan(consts, [zero, jnp.ones_like(zero)], xs, loop=summary)
        (last,), (starts,) = scan([], [state], maps, loop=across)
        (_, *parts), ys = scan(consts, [starts, *zeros], xs, loop=second)
        return [last, *(x + part.sum(0) for x, part in zip(sums, parts, strict=True))], ys

    return in_runs(loop, steps, in_chunks, scan)


@functions.cached
def _loops(loop: Loop, steps: int) -> tuple[Loop, Loop, Loop]:
    consts, (state, *sums), xs = jax.tree.map(type_of, loop.types)
    step, count, axis = plain_step(loop), loop.length // steps, loop.axis

    def summarise(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        def advance(h: Array) -> Array:
            return step(consts, [h, *map(jnp.zeros_like, sums)], xs)[0][0]

        return list(jax.jvp(advance, carry[:1], carry[1:])), []

    def apply(_: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        (h,), (offset, slope) = carry, xs
        # A slope that has overflowed must not spoil a state of zero.
        return [jnp.where(h == 0, 0, slope * h) + offset], [h]

    def stacked(x: Any, axis: int = axis) -> Any:
        return jax.ShapeDtypeStruct((*x.shape[:axis], count, *x.shape[axis:]), x.dtype)

    def side_by_side(step: Step, carry: list[Any], axes: list[int]) -> Loop:
        mapped = jax.vmap(step, (None, axes, axis), (axes, axis))
        types = consts, list(map(stacked, carry, axes)), list(map(stacked, xs))
        return loop.with_step(mapped, *types, length=steps, axis=axis + 1, is_linear=False)

    return (
        side_by_side(summarise, [state, state], [axis, axis]),
        loop.with_step(apply, [], [state], [state, state], length=count, is_linear=False),
        side_by_side(step, [state, *sums], [axis, *[0] * len(sums)]),
    )
