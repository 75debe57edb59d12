"""Splits a scan into what XLA computes before it, what the kernel does, and what XLA does after.

The kernel keeps the carry, and takes the elementwise work around it, which saves passes over
memory. A carry that only adds things up, such as a weight's gradient, is no recurrence: it is a
sum over the steps, and the sum of a product is one longer product.
"""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import Shape, UnsupportedError, accumulator
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.scan import indices, operations, scalars
from jax_cudnn_ops.ops.scan.graph import Equation, Graph, Kind, Value, ancestors, is_inexact
from jax_cudnn_ops.ops.scan.indices import Index, Lane, Unsuited
from jax_cudnn_ops.ops.scan.loop import count_bytes
from jax_cudnn_ops.ops.scan.scalars import Node, Scalars

_LINEAR = {*operations.STRUCTURAL, *operations.SUMS, "neg", "reduce_sum", "sub"}
_MOST_NODES = 4096


class When(enum.Enum):
    EACH_STEP = enum.auto()
    LAST = enum.auto()  # The carry, after the last step.
    TOTAL = enum.auto()  # The sum over all steps.


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """An array that the kernel writes, with each thread's elements of it.

    With `partial`, as `(lane, count)`, `value` is a reduction. So many threads along that lane
    have combined their terms, and XLA does the rest.
    """

    value: Value
    when: When
    shape: Shape
    dtype: np.dtype
    elements: Sequence[tuple[Index, Node]]
    partial: tuple[Lane, int] | None = None


class Plan:
    """Raises `UnsupportedError` unless threads with these `lanes` can run the recurrence.

    Attributes:
        sums: for each carry that only adds things up, its terms.
        outputs: by when and what the kernel writes. Equal values share one.
        written: those outputs, each once.
        substitutes: for some terms, an equal value whose total needs fewer outputs.
        unit: the lane of a cell's units, if the kernel has products.
        nodes: all that a thread computes.
        inputs: the values that XLA provides.
        mapped: the equations that XLA runs on all steps at once.
    """

    def __init__(
        self,
        graph: Graph,
        sums: dict[Value, list[Value]],
        lanes: tuple[Lane, ...],
        unit: Lane | None,
        effort: Iterator[int],
    ) -> None:
        self.graph, self.sums, self.lanes = graph, sums, lanes
        self._scalars = Scalars(graph, lanes, unit, effort)
        self.registers = self._scalars.registers
        self.outputs: dict[tuple[When, Value], Output] = {}
        self.substitutes: dict[Value, Value] = {}
        self._after: set[Value] = set()
        for carry in sorted((x for x in graph.carry if x not in sums), key=lambda x: -x.size):
            self._keep(carry)
        self._stack(graph.ys)
        for term in itertools.chain(*sums.values()):
            self._total(term)

        self.written = list(dict.fromkeys(self.outputs.values()))
        written = (node for output in self.written for _, node in output.elements)
        self.nodes = scalars.reachable([*self.registers, *self.registers.values(), *written])
        self.unit = unit if any(node.op == "product" for node in self.nodes) else None
        if len(self.nodes) > _MOST_NODES:
            raise Unsuited("the body is too long for one thread")
        elements = (node.detail for node in self.nodes if node.op in ("load", "register"))
        self.inputs = list(dict.fromkeys(value for value, _ in elements))
        stacked = {value for when, value in self.outputs if when == When.EACH_STEP}
        mapped = [*ancestors(self.inputs), *ancestors(self._after, stacked)]
        self.mapped = [each for each in dict.fromkeys(mapped) if each.results[0].kind > Kind.FIXED]
        for equation in self.mapped:
            _require_mappable(equation)

    @property
    def threads(self) -> int:
        return math.prod(lane.size for lane in self.lanes)

    @property
    def scratch_bytes(self) -> int:
        """About how much a step keeps in memory that `lax.scan` would not."""
        # XLA fuses cheap work into a reduction or more of its kind, if nothing else reads it.
        fusing = {*operations.CHEAP, *operations.REDUCTIONS}
        made = [
            y for each in self.mapped if each.name not in operations.CHEAP for y in each.results
        ]
        for equation in self.mapped:
            computed = (x for x in equation.operands if x.op in operations.ELEMENTWISE)
            made += (x for x in computed if equation.name not in fusing or self.graph.uses[x] > 1)
        written = (y for y in self.written if y.when == When.EACH_STEP)
        arrays = {x for x in (*made, *self.inputs) if x.maker and x.kind > Kind.FIXED}
        ys = set(self.graph.ys)
        return count_bytes([*arrays - ys, *(y for y in written if y.value not in ys)])

    def _keep(self, carry: Value) -> None:
        """Gives each element of a carry to a thread, if possible one that reads it anyway."""
        if not self._write(carry, When.LAST):
            if not (covers := indices.covers(carry.shape, self.lanes)):
                raise Unsuited("the shapes of the carry's arrays have too little in common")
            self._scalars.is_closed = False
            self._write(carry, When.LAST, covers[0])
            self._scalars.follow_registers()

    def _elements(self, value: Value) -> list[tuple[Index, Node]] | None:
        """Each thread's share of `value`, if it can be had from what the threads already hold."""
        self._scalars.is_closed = True
        for cover in indices.covers(value.shape, self.lanes):
            with contextlib.suppress(UnsupportedError):
                return [(index, self._scalars.element(value, index)) for index in cover]
        return None

    def _write(self, value: Value, when: When, cover: Sequence[Index] = ()) -> bool:
        found = [(index, self._scalars.element(value, index)) for index in cover]
        if not (elements := found or self._elements(value)):
            return False
        dtype = accumulator(value.dtype) if when == When.TOTAL else value.dtype
        whole = (y for y in self.outputs.values() if y.when == when and not y.partial)
        same = next((y for y in whole if (y.shape, y.elements) == (value.shape, elements)), None)
        self.outputs[when, value] = same or Output(value, when, value.shape, dtype, elements)
        return True

    def _write_partial(self, value: Value) -> bool:
        """Reduces within the warps, along a lane that is too long for one."""
        if value.op not in operations.REDUCTIONS or value.dtype.kind == "c":
            return False
        (x,), op = value.operands, operations.REDUCTIONS[value.op]
        elements, dtype, nodes = self._elements(x), accumulator(x.dtype), self._scalars
        for axis, lane in itertools.product(value.params["axes"], self.lanes):
            distance, count = nodes.neighbours(lane)
            is_along = elements and elements[0][0][axis] == indices.along(lane)
            if elements and is_along and count > 1 and x.shape[axis] == lane.size:
                shape = with_size(x.shape, axis, lane.size // count)
                wide = ((index, nodes.convert(node, dtype)) for index, node in elements)
                combined = [(i, nodes.across(op, node, distance, count)) for i, node in wide]
                output = Output(value, When.EACH_STEP, shape, dtype, combined, (lane, count))
                self.outputs[When.EACH_STEP, value] = output
                return True
        return False

    def _stack(self, values: Sequence[Value]) -> None:
        """Sees to it that every step's `values` are there afterwards."""
        pending = list(values)
        while pending:
            if (value := pending.pop()) in self._after:
                continue
            self._after.add(value)
            if value.kind < Kind.RECURRENT and value not in self._scalars.inside:
                continue
            if not (self._write(value, When.EACH_STEP) or self._write_partial(value)):
                if not value.maker:
                    raise Unsuited("an output needs a carry that no thread holds")
                pending += value.operands

    def _total(self, term: Value) -> None:
        """Sees to it that the sum of `term` over the steps can be had afterwards."""
        pending, seen = [term], set()
        while pending:
            if (value := pending.pop()) in seen or value.kind <= Kind.FIXED:
                continue
            seen.add(value)
            if value in self._scalars.inside and self._write(value, When.TOTAL):
                continue
            if operands := linear_operands(value):
                pending += operands
            elif is_contraction(value) and (substitute := self._substitute(value)):
                self.substitutes[value] = substitute
                pending.append(substitute)
            else:
                self._stack(value.operands if is_contraction(value) else [value])

    def _substitute(self, dot: Value) -> Value | None:
        """A product with gates that differ in only the last from some that are written anyway.

        So it is with a GRU's two gradients, and writing both would take more memory than XLA does.
        """
        contracted, batch = dot.params["dimension_numbers"]
        stacked = [
            x for when, x in self.outputs if when == When.EACH_STEP and x.op == "concatenate"
        ]
        for (side, gates), other in itertools.product(enumerate(dot.operands), stacked):
            if (gates.op, gates.shape, gates.params) != (other.op, other.shape, other.params):
                continue
            (*most, last), axis = gates.operands, gates.params["dimension"]
            is_free = axis not in (*contracted[side], *batch[side]) and gates not in stacked
            differs_last = most == other.operands[:-1] and last is not other.operands[-1]
            if is_free and differs_last and len(most) > 1:
                f = functools.partial(_with_last_gate, dot.maker, side, axis)
                return self.graph.call(f, dot.operands[1 - side], other, last)[0]
        return None


def _with_last_gate(
    dot: Any, side: int, axis: int, factor: Array, gates: Array, last: Array
) -> Array:
    contracted, batch = dot.eqn.params["dimension_numbers"]
    free = [a for a in range(gates.ndim) if a not in (*contracted[side], *batch[side])]
    at = free.index(axis) + (factor.ndim - len(contracted[0]) if side else len(batch[0]))
    whole, part = (dot.bind_plainly(*(x, factor)[:: -1 if side else 1])[0] for x in (gates, last))
    return lax.concatenate([lax.slice_in_dim(whole, 0, -part.shape[at], axis=at), part], at)


def linear_operands(value: Value) -> Sequence[Value]:
    """The operands in which a value is linear, if all its others are the same in every step."""
    moving = [x for x in value.operands if x.kind > Kind.FIXED]
    if value.op in _LINEAR or (value.op == "convert_element_type" and is_inexact(moving[0])):
        return value.operands
    is_scaled = value.op == "mul" or (value.op == "div" and moving[0] is value.operands[0])
    return moving if is_scaled and len(moving) == 1 else ()


def is_contraction(value: Value) -> bool:
    return value.op == "dot_general" and all(x.kind > Kind.FIXED for x in value.operands)


def _require_mappable(equation: Equation) -> None:
    if equation.name not in operations.MAPPABLE:
        raise UnsupportedError(
            f"the body has {equation.name}, which cannot run on all steps at once"
        )
    for x in (*equation.operands, *equation.results):
        # Other generators give other numbers under `vmap`.
        if (dtype := str(x.dtype)).startswith("key<") and dtype != "key<fry>":
            raise UnsupportedError(f"the body draws random numbers with a {dtype}")
