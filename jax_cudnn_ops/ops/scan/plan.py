"""Splits a scan into what XLA computes before it, what the kernel does, and what XLA does after.

The kernel keeps the carry, and takes the elementwise work around it, which saves passes over
memory. A carry that only adds things up, such as a weight's gradient, is no recurrence: it is a
sum over the steps, and the sum of a product is one longer product.
"""

import contextlib
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jax_cudnn_ops.core import Shape, UnsupportedError, accumulator, functions
from jax_cudnn_ops.ops.common.shapes import with_size
from jax_cudnn_ops.ops.scan import indices, operations, scalars
from jax_cudnn_ops.ops.scan.graph import Equation, Graph, Kind, Value, ancestors, is_inexact
from jax_cudnn_ops.ops.scan.indices import MOST_ELEMENTS, Index, Lane
from jax_cudnn_ops.ops.scan.loop import Loop, count_bytes
from jax_cudnn_ops.ops.scan.scalars import Node, Scalars
from jax_cudnn_ops.runtime import device

_LINEAR = {*operations.STRUCTURAL, *operations.SUMS, "neg", "psum_invariant", "reduce_sum", "sub"}
_INSTRUCTIONS_PER_BYTE = 20  # That a GPU runs while a byte is written and read again.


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
        outputs: by when and what the kernel writes.
        nodes: all that a thread computes.
        inputs: the values that XLA provides.
        mapped: the equations that XLA runs on all steps at once.
    """

    def __init__(
        self, graph: Graph, sums: dict[Value, list[Value]], lanes: Sequence[Lane], unit: Lane | None
    ) -> None:
        self.graph, self.sums, self.lanes, self.unit = graph, sums, lanes, unit
        self._scalars = Scalars(graph, lanes, unit)
        self.registers = self._scalars.registers
        self.outputs: dict[tuple[When, Value], Output] = {}
        self._after: set[Value] = set()
        for carry in sorted((x for x in graph.carry if x not in sums), key=lambda x: -x.size):
            self._keep(carry)
        self._is_inside = self._find_inside()
        for term in itertools.chain(*sums.values()):
            self._total(term)
        self._stack(graph.ys)

        written = (node for output in self.outputs.values() for _, node in output.elements)
        self.nodes = scalars.reachable([*self.registers, *self.registers.values(), *written])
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
        made = (
            y for each in self.mapped if each.name not in operations.CHEAP for y in each.results
        )
        written = (y for y in self.outputs.values() if y.when == When.EACH_STEP)
        arrays = {x for x in (*made, *self.inputs) if x.maker and x.kind > Kind.FIXED}
        ys = set(self.graph.ys)
        return count_bytes([*arrays - ys, *(y for y in written if y.value not in ys)])

    def cost(self) -> float:
        """Of a step, in instructions. Registers count, since they leave room for fewer threads."""
        work = len(self.nodes) * max(self.threads, device.Device().lanes)
        return work * (1 + len(self.registers) / 16) + _INSTRUCTIONS_PER_BYTE * self.scratch_bytes

    def _keep(self, carry: Value) -> None:
        """Gives each element of a carry to a thread, if possible one that reads it anyway."""
        if not self._write(carry, When.LAST):
            if not (covers := indices.covers(carry.shape, self.lanes)):
                raise UnsupportedError("the shapes of the carry's arrays have too little in common")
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
        if elements := found or self._elements(value):
            dtype = accumulator(value.dtype) if when == When.TOTAL else value.dtype
            self.outputs[when, value] = Output(value, when, value.shape, dtype, elements)
        return bool(elements)

    def _write_partial(self, value: Value) -> bool:
        """Reduces within the warps, along a lane that is too long for one."""
        if value.op not in operations.REDUCTIONS or not (
            elements := self._elements(x := value.operands[0])
        ):
            return False
        op, dtype = operations.REDUCTIONS[value.op], accumulator(x.dtype)
        for axis, lane in itertools.product(value.params["axes"], self.lanes):
            distance, count = self._scalars.neighbours(lane)
            if (
                count > 1
                and x.dtype.kind != "c"
                and x.shape[axis] == lane.size
                and lane in elements[0][0][axis].lanes
            ):
                shape = with_size(x.shape, axis, lane.size // count)
                wide = [(index, self._scalars.convert(node, dtype)) for index, node in elements]
                combined = [
                    (i, self._scalars.across(op, node, distance, count)) for i, node in wide
                ]
                output = Output(value, When.EACH_STEP, shape, dtype, combined, (lane, count))
                self.outputs[When.EACH_STEP, value] = output
                return True
        return False

    def _find_inside(self) -> set[Value]:
        """The values that the kernel should compute, though some of them do not need the carry."""
        inside = set(self.graph.carry)
        for equation in self.graph.equations:
            if any(x in inside for x in equation.operands) or self._scalars.is_narrowing(
                equation.results[0]
            ):
                inside.update(equation.results)
        return inside

    def _stack(self, values: Sequence[Value]) -> None:
        """Sees to it that every step's `values` are there afterwards."""
        pending = list(values)
        while pending:
            if (value := pending.pop()) in self._after:
                continue
            self._after.add(value)
            if value in self._is_inside and not (
                self._write(value, When.EACH_STEP) or self._write_partial(value)
            ):
                if not value.maker:
                    raise UnsupportedError("an output needs a carry that no thread holds")
                pending += value.operands

    def _total(self, term: Value) -> None:
        """Sees to it that the sum of `term` over the steps can be had afterwards."""
        pending, seen = [term], set()
        while pending:
            if (value := pending.pop()) in seen or value.kind <= Kind.FIXED:
                continue
            seen.add(value)
            if value in self._is_inside and self._write(value, When.TOTAL):
                continue
            if operands := linear_operands(value):
                pending += operands
            else:
                self._stack(value.operands if is_contraction(value) else [value])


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


def _sums(graph: Graph) -> dict[Value, list[Value]]:
    sums = {}
    for carry, following in zip(graph.carry, graph.next, strict=True):
        terms, pending = [], [following]
        while pending:
            value = pending.pop()
            is_sum = value.op in operations.SUMS and graph.uses[value] == 1
            if is_sum and all(x.shape == carry.shape for x in value.operands):
                pending += value.operands
            else:
                terms.append(value)
        if (
            carry in terms[: len(terms) * (len(terms) > 1)]
            and graph.uses[carry] == 1
            and is_inexact(carry)
        ):
            sums[carry] = [term for term in terms if term is not carry]
    return sums if len(sums) < len(graph.carry) else {}


def _lane_sizes(state: Value, graph: Graph) -> Iterator[Shape]:
    """Threads for all of the state, then for a part of its last axis, then for its longer axes."""
    alike = (y for each in graph.equations if each.name == "reshape" for y in each.results)
    shapes = [x.shape for x in (state, *alike) if x.size == state.size and x.kind == Kind.RECURRENT]
    for shape in dict.fromkeys(tuple(size for size in shape if size > 1) for shape in shapes):
        yield shape
        for parts in range(2, MOST_ELEMENTS + 1) if shape else ():
            if (
                shape[-1] % parts == 0
                and shape[-1] > parts
                and (parts <= 8 or shape[-1] // parts <= 32)
            ):
                yield (*shape[:-1], shape[-1] // parts)
        for count in range(1, len(shape) + 1):
            for axes in itertools.combinations(range(len(shape)), count):
                if math.prod(shape[axis] for axis in axes) <= MOST_ELEMENTS:
                    yield tuple(size for axis, size in enumerate(shape) if axis not in axes)


def make(loop: Loop) -> Plan:
    """Raises `UnsupportedError` for a body that no kernel can run."""
    if isinstance(found := _best(loop), str):
        raise UnsupportedError(found)
    return found


@functions.cached
def _best(loop: Loop) -> Plan | str:
    graph = Graph(loop, differentiable=False)
    sums = _sums(graph)
    carried = {x: y for x, y in zip(graph.carry, graph.next, strict=True) if x not in sums}
    if not carried:
        return "the loop carries nothing from one step to the next"
    is_cell = scalars.is_cell(list(carried.values()))
    # Only a reduction or a short product can make fewer threads the better choice.
    names = {equation.name for equation in graph.equations}
    has_choice = not is_cell and names & {*operations.REDUCTIONS, "dot_general"}
    plans, refusals = [], []
    for sizes in itertools.islice(
        dict.fromkeys(_lane_sizes(max(carried, key=lambda x: x.size), graph)), 24
    ):
        lanes = list(itertools.starmap(Lane, enumerate(sizes)))
        for unit in (lanes[::-1] or [Lane(0, 1)]) if is_cell else [None]:
            try:
                plans.append(Plan(graph, sums, lanes, unit))
            except UnsupportedError as refusal:
                refusals.append(refusal.limit)
            if plans and not has_choice:
                return plans[0]
    if plans:
        return min(plans, key=Plan.cost)
    # An operation that no choice of lanes could take is the real cause.
    return next((why for why in refusals if "mixes" not in why and "width" not in why), refusals[0])
