"""What XLA computes of a scan, for all steps at once, before the kernel and after it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import accumulator
from jax_cudnn_ops.ops.scan.graph import Equation, Kind, Value, evaluate
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop
from jax_cudnn_ops.ops.scan.plan import Output, Plan, When, is_contraction, linear_operands


class AllSteps:
    """The body's values. One that changes from step to step has an axis for the steps."""

    def __init__(self, loop: Loop, known: Mapping[Value, Array], *, is_typed: bool = False) -> None:
        """Unless it `is_typed`, it ignores the shardings that the body was traced with."""
        self.loop, self.known, self.is_typed = loop, dict(known), is_typed
        self.totals: dict[Value, Array] = {}
        self.substitutes: Mapping[Value, Value] = {}

    def __call__(self, values: Sequence[Value]) -> list[Array]:
        return evaluate(values, self.known, self.apply)

    def axis(self, value: Value) -> int | None:
        return None if value.kind <= Kind.FIXED else min(self.loop.axis, len(value.shape))

    def stacked(self, value: Value) -> Array:
        """With an axis for the steps, even if it is the same in all."""
        (x,) = self([value])
        if value.kind > Kind.FIXED:
            return x
        return jnp.moveaxis(lax.broadcast(x, [self.loop.length]), 0, min(self.loop.axis, x.ndim))

    def apply(self, equation: Equation, *operands: Array) -> list[Array]:
        bind = equation.bind_in_context if self.is_typed else equation.bind_plainly
        if equation.results[0].kind <= Kind.FIXED:
            return bind(*operands)
        axes = tuple(map(self.axis, equation.operands)), list(map(self.axis, equation.results))
        return jax.vmap(bind, *axes)(*operands)

    def finish(self, plan: Plan, written: Mapping[Output, Array]) -> tuple[Arrays, Arrays]:
        """The loop's results, from what its kernel has written."""
        first = {x: self.known.pop(x) for x in plan.graph.carry}
        self.substitutes = plan.substitutes
        for (when, value), output in plan.outputs.items():
            if when == When.TOTAL:
                self.totals[value] = written[output]
            elif value.maker and output.partial:
                self.known[value] = self.apply(value.maker, written[output])[0].astype(value.dtype)
            elif when == When.EACH_STEP:
                self.known.setdefault(value, written[output])

        def last(x: Value) -> Array:
            if x not in plan.sums:
                return written[plan.outputs[When.LAST, x]]
            start = first[x].astype(accumulator(x.dtype))
            return sum(map(self.total, plan.sums[x]), start).astype(x.dtype)

        return list(map(last, first)), list(map(self.stacked, plan.graph.ys))

    def total(self, value: Value) -> Array:
        """The sum over the steps, in float32 or wider."""
        pending = [value]
        while pending:  # A long body is deeper than Python's stack.
            term = self.substitutes.get(wanted := pending[-1], wanted)
            is_open = wanted not in self.totals
            linear = linear_operands(term) if is_open and term.kind > Kind.FIXED else ()
            if missing := [x for x in linear if x not in self.totals]:
                pending += missing
                continue
            if is_open:
                self.totals[wanted] = self._total(term, linear).astype(accumulator(term.dtype))
            pending.pop()
        return self.totals[value]

    def _total(self, value: Value, linear: Sequence[Value]) -> Array:
        wide = accumulator(value.dtype)
        if value.kind <= Kind.FIXED:
            return self([value])[0].astype(wide) * self.loop.length
        if value.maker and linear:
            operands = [
                self.totals[x] if x in linear else self([x])[0].astype(wide) for x in value.operands
            ]
            changes = dict(new_dtype=wide) if value.op == "convert_element_type" else {}
            return value.maker.bind_plainly(*operands, **changes)[value.maker.results.index(value)]
        if value.maker and is_contraction(value):
            return self._contract(value.maker, wide)
        return self([value])[0].sum(self.axis(value), wide)

    def _contract(self, dot: Equation, dtype: Any) -> Array:
        """The product over the steps as well."""
        steps = [self.axis(x) or 0 for x in dot.operands]

        def shifted(pair: Any) -> list[tuple[int, ...]]:
            both = zip(pair, steps, strict=True)
            return [tuple(int(axis + (axis >= at)) for axis in axes) for axes, at in both]

        contracted, batch = map(shifted, dot.eqn.params["dimension_numbers"])
        numbers = ((steps[0], *contracted[0]), (steps[1], *contracted[1])), tuple(batch)
        # XLA would fold one operand's transposition into the product, and transpose the other.
        operands = lax.optimization_barrier(self(dot.operands))
        return dot.bind_plainly(*operands, dimension_numbers=numbers, preferred_element_type=dtype)[
            0
        ]
