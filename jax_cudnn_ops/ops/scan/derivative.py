"""The derivatives of a loop, as more loops.

`jax.linearize` splits a step into its results with some residuals, and a linear map of the tangents
that reads those. The forward loop saves enough to find the residuals again, and the backward loop
runs the map's transpose. A tangent or cotangent that is zero throughout stays out of every loop,
as it does in `lax.scan`: times an infinite slope, it would give NaN.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, unmapped_aval
from jax.interpreters import ad, partial_eval

from jax_cudnn_ops.core import accumulator, functions
from jax_cudnn_ops.ops.scan import residuals
from jax_cudnn_ops.ops.scan.graph import Graph, evaluate, is_inexact
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, count_bytes, with_weak_type

Mask = tuple[bool, ...]


class Passes:
    """For tangents of those of the loop's flat operands that are `moving`.

    It raises `NotImplementedError` if a derivative rule has effects in the forward pass.

    Attributes:
        moves: for each flat result, whether it has a tangent.
        forward: the loop, with what it saves after its `ys`.
        residual_bytes: of what one step saves.
    """

    def __init__(self, loop: Loop, moving: Mask) -> None:
        self.loop = loop
        consts, carry, xs = loop.operands(moving)
        while True:
            self._moving = (*consts, *carry, *xs)
            linearized, self._linear = self._linearize()
            reached, ys = loop.results([any(self._sources([y])) for y in range(self._count)])
            if carry == (carry := [a or b for a, b in zip(carry, reached, strict=True)]):
                break
        if linearized.body.effects:
            raise NotImplementedError("a derivative rule has side effects")
        self.moves = (*carry, *ys)
        self._graph = graph = Graph(linearized, differentiable=True)
        self._residuals = graph.ys[len(ys) :]
        self._saved = residuals.to_save(graph, self._residuals)
        self.residual_bytes = count_bytes(self._saved)

        def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            known = dict(zip(graph.inputs, (*consts, *carry, *xs), strict=True))
            outputs = [*graph.ys[: len(ys)], *self._saved]
            return evaluate(graph.next, known), evaluate(outputs, known)

        self.forward = loop.with_step(step, *loop.types, is_derived=True)

    @property
    def _count(self) -> int:
        return len(self.loop.body.out_avals)

    def _linearize(self) -> tuple[Loop, ClosedJaxpr]:
        """The loop with its residuals after its `ys`, and the map, which takes those first."""
        loop, maps = self.loop, []

        def step(*operands: Arrays) -> tuple[Arrays, Arrays]:
            f, point = functions.restricted(loop.step, operands, self._moving)
            (carry, ys), linear = jax.linearize(f, *point)
            leaves, tree = jax.tree.flatten(linear)
            maps.append(jax.make_jaxpr(lambda r, t: jax.tree.unflatten(tree, r)(*t))(leaves, point))
            return carry, [*ys, *leaves]

        return loop.with_step(step, *loop.types), maps[0]

    def _sources(self, results: Iterable[int]) -> list[bool]:
        """For each operand, whether its tangent reaches those results."""
        inexact = {y for y in results if is_inexact(self.loop.body.out_avals[y])}
        _, used = partial_eval.dce_jaxpr(
            self._linear.jaxpr, [y in inexact for y in range(self._count)]
        )
        found = iter(used[len(used) - sum(self._moving) :])
        return [moves and next(found) for moves in self._moving]

    def reach(self, seeded: Sequence[bool]) -> tuple[Mask, Mask]:
        """The results and the operands that have cotangents in a step, if these results have."""
        carry, ys = self.loop.results(seeded)
        while True:
            sources = self._sources(itertools.compress(itertools.count(), (*carry, *ys)))
            consts, reached, xs = self.loop.operands(sources)
            if carry == (carry := [a or b for a, b in zip(carry, reached, strict=True)]):
                return (*carry, *ys), (*consts, *carry, *xs)

    @functions.cached
    def backward(self, seeded: Mask, wanted: Mask) -> Loop:
        """For what `reach` gives.

        It carries the cotangents of the carry and then those of the constants. Its `xs` are the
        loop's, what was saved, and the cotangents of the `ys`.
        """
        graph, loop = self._graph, self.loop
        inputs, counts = [*graph.xs, *self._saved], list(map(sum, loop.operands(wanted)))
        zeros = functools.partial(map, ad.zeros_like_aval)

        def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            found = evaluate(
                self._residuals, dict(zip((*graph.consts, *inputs), (*consts, *xs), strict=False))
            )

            def linear(*tangents: Array) -> Arrays:
                moving = itertools.compress(tangents, self._moving)
                return list(itertools.compress(jaxpr_as_fun(self._linear)(*found, *moving), seeded))

            f, point = functions.restricted(linear, tuple(zeros(loop.body.in_avals)), wanted)
            gradients = iter(
                jax.linear_transpose(f, *point)([*carry[: counts[1]], *xs[len(inputs) :]])
            )
            of_consts, of_carry, of_xs = (list(itertools.islice(gradients, n)) for n in counts)
            sums = zip(carry[counts[1] :], of_consts, strict=True)
            return [*of_carry, *(total + x.astype(total.dtype) for total, x in sums)], of_xs

        seeds = [y.update(weak_type=False) for y in itertools.compress(loop.body.out_avals, seeded)]
        sums = itertools.compress(loop.types[0], wanted)
        wide = [x.update(dtype=accumulator(x.dtype), weak_type=False) for x in sums]
        carry, xs = [*seeds[: counts[1]], *wide], [*(x.aval for x in inputs), *seeds[counts[1] :]]
        is_linear = loop.is_linear and counts[1] == 1 == loop.num_carry
        changes = dict(reverse=not loop.reverse, is_linear=is_linear, is_derived=True)
        return loop.with_step(step, loop.types[0], carry, xs, **changes)

    def pull_back(
        self, scan: Callable[..., Any], operands: Any, saved: Arrays, cotangents: Sequence[Any]
    ) -> list[Array | None]:
        """Takes a cotangent or None for each result, and gives one or None for each operand."""
        (consts, _, xs), loop = operands, self.loop
        seeded, wanted = self.reach([y is not None for y in cotangents])
        backward, count = self.backward(seeded, wanted), sum(loop.results(seeded)[0])
        given = list(itertools.compress(cotangents, seeded))
        pairs = itertools.zip_longest(backward.types[1], given[:count])
        init = [ad.zeros_like_aval(aval) if y is None else y for aval, y in pairs]
        last, of_xs = scan(consts, init, [*xs, *saved, *given[count:]], loop=backward)
        found = iter([*last[count:], *last[:count], *of_xs])
        return [
            with_weak_type(next(found).astype(x.dtype), x.weak_type) if has else None
            for x, has in zip(loop.body.in_avals, wanted, strict=True)
        ]

    @functools.cached_property
    def tangent(self) -> Loop:
        """For forward mode. Each kind of operand is followed by the moving ones' tangents."""
        loop, masks = self.loop, self.loop.operands(self._moving)

        def step(*operands: Arrays) -> tuple[Arrays, Arrays]:
            halves = (
                (x[: len(mask)], x[len(mask) :]) for x, mask in zip(operands, masks, strict=True)
            )
            primals, tangents = zip(*halves, strict=True)
            f, point = functions.restricted(loop.step, primals, self._moving)
            (carry, _), found = jax.jvp(f, point, tuple(itertools.chain(*tangents)))
            of_carry, of_ys = map(itertools.compress, found, loop.results(self.moves))
            return [*carry, *of_carry], list(of_ys)

        pairs = zip(loop.types, masks, strict=True)
        types = ([*x, *itertools.compress(x, mask)] for x, mask in pairs)
        return loop.with_step(step, *types, is_linear=False, is_derived=True)

    def push_forward(
        self, scan: Callable[..., Any], operands: Any, tangents: Sequence[Any]
    ) -> Arrays:
        """Takes a tangent or None for each operand, and returns those of the moving results."""
        triples = zip(jax.tree.leaves(operands), tangents, self._moving, strict=True)
        filled = [jnp.zeros_like(x) if t is None and moves else t for x, t, moves in triples]
        both = zip(operands, self.loop.operands(filled), strict=True)
        carry, ys = scan(*map(jax.tree.leaves, both), loop=self.tangent)
        return [*carry[self.loop.num_carry :], *ys]


@functions.cached
def passes(loop: Loop, moving: Mask) -> Passes:
    return Passes(loop, moving)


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
    changes = dict(length=loop.length // steps, unroll=1, is_unrolled=True)
    return loop.with_step(step, consts, carry, runs, **changes)
