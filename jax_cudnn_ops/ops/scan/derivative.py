"""The gradient of a loop, as two more loops: one that also saves residuals, and one that goes back.

One step's `jax.vjp` is a graph from the step's operands and cotangents to its results and
gradients. What the gradients need of the forward half is either saved or computed again, and a
minimum cut finds the fewest bytes to save.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.extend.core import unmapped_aval

from jax_cudnn_ops.core import accumulator, functions
from jax_cudnn_ops.ops.scan import scalars
from jax_cudnn_ops.ops.scan.graph import (
    Equation,
    Graph,
    Kind,
    Value,
    ancestors,
    count_terms,
    evaluate,
    is_cheap,
    is_inexact,
    is_thin,
)
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, count_bytes
from jax_cudnn_ops.ops.scan.operations import REDUCTIONS


class Passes:
    """Both passes of `loop`, for tangents of those of its flat operands that are `moving`.

    Attributes:
        moves: for each flat result, whether it has a tangent.
        forward: the loop, with the residuals after its `ys`.
        residual_bytes: of one step.
    """

    def __init__(self, loop: Loop, moving: Sequence[bool]) -> None:
        self.loop = loop
        consts, carry, xs = loop.operands(moving)
        self.moves = _moving_results(loop, moving)
        self._moving = [*consts, *(a or b for a, b in zip(carry, self.moves, strict=False)), *xs]
        self._graph = graph = Graph(self._both_halves(), differentiable=True)
        self._xs, self._seeds = graph.xs[: len(xs)], graph.xs[len(xs) :]
        count = len(self.moves) - loop.num_carry
        ys, self._gradients = graph.ys[:count], graph.ys[count:]
        self._saved = _cut(graph, self._seeds, self._gradients)
        self.residual_bytes = count_bytes(self._saved)

        def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            known = dict(zip(graph.inputs, (*consts, *carry, *xs), strict=False))
            return evaluate(graph.next, known), evaluate([*ys, *self._saved], known)

        self.forward = loop.with_step(step, *loop.types, is_derived=True)

    def _both_halves(self) -> Loop:
        """Not to be run: its `xs` end in the cotangents, and its `ys` in the gradients."""
        loop, (consts, carry, xs) = self.loop, self.loop.types
        moves = [*loop.operands(self._moving)[1], *loop.results(self.moves)[1]]

        def of_moving(*operands: Array) -> tuple[Arrays, Any]:
            carry, ys = results = loop.step(*loop.operands(operands))
            return list(itertools.compress([*carry, *ys], moves)), results

        def step(consts: Arrays, carry: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
            f, point = functions.restricted(
                of_moving, (*consts, *carry, *inputs[: len(xs)]), self._moving
            )
            _, pullback, (carry, ys) = jax.vjp(f, *point, has_aux=True)
            return carry, [*ys, *pullback(inputs[len(xs) :])]

        seeds = [y.update(weak_type=False) for y in itertools.compress(loop.body.out_avals, moves)]
        return loop.with_step(step, consts, carry, [*xs, *seeds])

    @functions.cached
    def backward(self, has_seed: tuple[bool, ...]) -> Loop:
        """For cotangents of those moving `ys` that have one.

        It carries the cotangents of the carry and then those of the constants, and its `xs` are
        the loop's, the residuals and the cotangents.
        """
        graph, loop = self._graph, self.loop
        counts = list(map(sum, loop.operands(self._moving)))
        seeds, of_ys = self._seeds[: counts[1]], self._seeds[counts[1] :]
        inputs = [*self._xs, *self._saved, *itertools.compress(of_ys, has_seed)]

        def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            known = {y: _zeros(y.aval) for y in of_ys}
            known |= zip((*graph.consts, *inputs, *seeds), (*consts, *xs, *carry), strict=False)
            gradients = iter(evaluate(self._gradients, known))
            of_consts, of_carry, of_xs = (list(itertools.islice(gradients, n)) for n in counts)
            sums = zip(carry[len(seeds) :], of_consts, strict=True)
            return [*of_carry, *(total + x.astype(total.dtype) for total, x in sums)], of_xs

        sums = (x.aval for x in self._gradients[: counts[0]])
        carry = [
            *(x.aval for x in seeds),
            *(x.update(dtype=accumulator(x.dtype), weak_type=False) for x in sums),
        ]
        changes = dict(
            reverse=not loop.reverse, is_linear=loop.is_linear and counts[1] == 1 == loop.num_carry
        )
        return loop.with_step(
            step, loop.types[0], carry, [x.aval for x in inputs], is_derived=True, **changes
        )

    @functools.cached_property
    def tangent(self) -> Loop:
        """For forward mode. Each kind of operand is followed by the moving ones' tangents."""
        loop, masks = self.loop, self.loop.operands(self._moving)
        moves = masks[1], loop.results(self.moves)[1]

        def step(*operands: Arrays) -> tuple[Arrays, Arrays]:
            halves = [
                (x[: len(mask)], x[len(mask) :]) for x, mask in zip(operands, masks, strict=True)
            ]
            primals, tangents = zip(*halves, strict=True)
            f, point = functions.restricted(loop.step, primals, self._moving)
            found = jax.jvp(f, point, tuple(itertools.chain(*tangents)))
            carry, ys = (
                list(itertools.compress(x, mask)) for x, mask in zip(found[1], moves, strict=True)
            )
            return [*found[0][0], *carry], ys

        types = (
            [*x, *itertools.compress(x, mask)] for x, mask in zip(loop.types, masks, strict=True)
        )
        return loop.with_step(step, *types, is_linear=False, is_derived=True)

    def push_forward(self, scan: Any, operands: Any, tangents: Sequence[Any]) -> Arrays:
        """Takes a tangent or None for each operand, and returns those of the moving results."""
        loop = self.loop
        triples = zip(jax.tree.leaves(operands), tangents, self._moving, strict=True)
        filled = loop.operands(
            [jnp.zeros_like(x) if t is None and moves else t for x, t, moves in triples]
        )
        both = (
            [*x, *(t for t in ts if t is not None)] for x, ts in zip(operands, filled, strict=True)
        )
        carry, ys = scan(*both, loop=self.tangent)
        moves = itertools.compress(self.moves, loop.operands(self._moving)[1])
        return [*itertools.compress(carry[loop.num_carry :], moves), *ys]

    def pull_back(
        self, scan: Any, operands: Any, residuals: Arrays, cotangents: Sequence[Any]
    ) -> list[Array | None]:
        """Returns the gradient of each operand, or None. A cotangent may be None too."""
        (consts, _, xs), loop = operands, self.loop
        of_carry, of_ys = loop.results(cotangents)
        moving = loop.operands(self._moving)
        of_ys = list(itertools.compress(of_ys, loop.results(self.moves)[1]))
        backward = self.backward(tuple(y is not None for y in of_ys))
        given = itertools.zip_longest(backward.types[1], itertools.compress(of_carry, moving[1]))
        init = [_zeros(aval) if y is None else y for aval, y in given]
        last, of_xs = scan(
            consts, init, [*xs, *residuals, *(y for y in of_ys if y is not None)], loop=backward
        )
        count = sum(moving[1])
        found = iter([*last[count:], *last[:count], *of_xs])
        pairs = zip(loop.body.in_avals, self._moving, strict=True)
        return [next(found).astype(x.dtype) if moves else None for x, moves in pairs]


@functions.cached
def passes(loop: Loop, moving: tuple[bool, ...]) -> Passes:
    return Passes(loop, moving)


def _zeros(aval: Any) -> Array:
    return jax.interpreters.ad.zeros_like_aval(aval)


def _moving_results(loop: Loop, moving: Sequence[bool]) -> list[bool]:
    graph = Graph(loop, differentiable=True)
    found = set(itertools.compress(graph.inputs, moving))
    while True:
        for equation in graph.equations:
            if equation.name != "stop_gradient" and found.intersection(equation.operands):
                found.update(filter(is_inexact, equation.results))
        if found.issuperset(
            carried := [x for x, y in zip(graph.carry, graph.next, strict=True) if y in found]
        ):
            return [y in found for y in graph.outputs]
        found.update(carried)


def _can_repeat(equation: Equation, state_size: int) -> bool:
    if equation.name == "dot_general":
        return count_terms(equation.eqn) <= scalars.SHORT_PRODUCT or is_thin(
            equation.eqn, state_size
        )
    return equation.name in REDUCTIONS or is_cheap(equation.eqn)


def _cut(graph: Graph, seeds: Sequence[Value], gradients: Sequence[Value]) -> list[Value]:
    """The values to save. Of several cuts as small, it takes that with the least to repeat."""
    later, earlier = set(seeds), []
    for equation in ancestors(gradients):
        if later.intersection(equation.operands):
            later.update(equation.results)
        else:
            earlier.append(equation)
    read = (x for y in later for x in y.operands)
    needed = [x for x in (*read, *gradients) if x not in later and x.kind > Kind.FIXED]
    made = (y for equation in earlier for y in equation.results)
    values = [x for x in (*graph.carry, *graph.xs, *made) if x not in later and x.kind > Kind.FIXED]
    if not needed:
        return []

    # A value is an edge from vertex `2 n` to `2 n + 1`. An `x` is in memory already.
    start = {x: 2 * n for n, x in enumerate(values)}
    source, sink, endless, most = (
        2 * len(values),
        2 * len(values) + 1,
        2**30,
        max(count_bytes([x]) for x in values),
    )
    edges = {(start[x] + 1, sink): endless for x in needed}
    for x in values:
        # Rounding down, so that the parts of an array never cost more than the whole.
        size = max(1, 2**14 * count_bytes([x]) // (most or 1))
        edges[start[x], start[x] + 1] = size if x in graph.xs else 2 * size
        if x.maker and _can_repeat(x.maker, graph.state_size):
            edges |= {
                (start[operand] + 1, start[x]): endless
                for operand in x.operands
                if operand in start
            }
        else:
            edges[source, start[x]] = endless
    sparse = scipy.sparse  # Loaded only now, since that takes a while.
    capacity = sparse.csr_array(
        (np.int32(list(edges.values())), np.int32(list(edges)).T), shape=(sink + 1,) * 2
    )
    spare = capacity - sparse.csgraph.maximum_flow(capacity, source, sink).flow
    behind = set(sparse.csgraph.breadth_first_order((spare > 0).T, sink, return_predecessors=False))
    return [
        x for x in values if start[x] not in behind and start[x] + 1 in behind and x not in graph.xs
    ]


@functions.cached
def unrolled(loop: Loop, steps: int) -> Loop:
    """A loop over runs of so many steps, whose gradient saves only each run's first state."""

    def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        slices, ys = [jnp.unstack(x, axis=loop.steps_axis(x)) for x in xs], {}
        for i in range(steps)[:: -1 if loop.reverse else 1]:
            carry, ys[i] = loop.step(consts, carry, [each[i] for each in slices])
        outputs = zip(*(ys[i] for i in range(steps)), strict=True)
        return carry, [jnp.stack(each, min(loop.axis, each[0].ndim)) for each in outputs]

    consts, carry, xs = loop.types
    runs = [unmapped_aval(steps, min(loop.axis, x.ndim), x) for x in xs]
    return loop.with_step(
        step, consts, carry, runs, length=loop.length // steps, unroll=1, is_unrolled=True
    )
