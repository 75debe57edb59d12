"""Finds the threads' lanes that suit a loop best."""

import itertools
import math
from collections.abc import Iterator, Sequence

from jax_cudnn_ops.core import Shape, UnsupportedError, functions
from jax_cudnn_ops.ops.scan import operations
from jax_cudnn_ops.ops.scan.graph import Graph, Kind, Value, ancestors, count_terms, is_inexact
from jax_cudnn_ops.ops.scan.indices import MOST_ELEMENTS, Lane, Unsuited
from jax_cudnn_ops.ops.scan.loop import Loop
from jax_cudnn_ops.ops.scan.plan import Plan
from jax_cudnn_ops.ops.scan.scalars import SHORT_PRODUCT, Exhausted
from jax_cudnn_ops.runtime import device

_MOST_ATTEMPTS = 24
_MOST_EFFORT = 20_000  # Elements traced in all attempts, which takes about half a second.
_FEW_ELEMENTS = 8  # In a thread. More are tried only if all plans so far write much.
_INSTRUCTIONS_PER_BYTE = 20  # That a GPU runs while a byte is written and read again.


@functions.cached
def best_plan(loop: Loop) -> Plan | str:
    """Or why there is none."""
    # Which products are thin depends on the state's size, and so on which carries are sums.
    graph = Graph(loop, differentiable=False, sums=range(loop.num_carry))
    graph = Graph(loop, differentiable=False, sums=list(map(graph.carry.index, _sums(graph))))
    sums = _sums(graph)
    carried = {x: y for x, y in zip(graph.carry, graph.next, strict=True) if x not in sums}
    if not carried:
        return "the loop carries nothing from one step to the next"
    state, is_cell = max(carried, key=lambda x: x.size), _is_cell(list(carried.values()))
    # Only a reduction or a short product can make fewer threads the better choice.
    names = {equation.name for equation in graph.equations}
    has_choice = names & {*operations.REDUCTIONS, "dot_general"}
    plans: list[Plan] = []
    refusals, effort = [], iter(range(_MOST_EFFORT))
    for sizes in itertools.islice(dict.fromkeys(_lane_sizes(state, graph)), _MOST_ATTEMPTS):
        is_good = any(plan.scratch_bytes < state.size for plan in plans)
        if is_good and state.size > _FEW_ELEMENTS * math.prod(sizes):
            continue
        lanes = tuple(itertools.starmap(Lane, enumerate(sizes)))
        for unit in lanes[::-1] if is_cell and lanes else [None]:
            try:
                plans.append(Plan(graph, sums, lanes, unit, effort))
            except Exhausted:
                return min(plans, key=_cost) if plans else "the body is too long for one thread"
            except UnsupportedError as refusal:
                refusals.append(refusal.with_traceback(None))
                continue
            is_whole = math.prod(sizes) == state.size
            is_usual = is_whole and unit and unit == lanes[-1] and unit.size > SHORT_PRODUCT
            if is_usual or not has_choice:
                return plans[-1]
    if plans:
        return min(plans, key=_cost)
    # An operation that no lanes could take is the real cause.
    return min(refusals, key=lambda refusal: isinstance(refusal, Unsuited)).limit


def _cost(plan: Plan) -> tuple[int, int]:
    """A step's matrices, and its instructions. Registers leave room for fewer threads."""
    matrices = sum(len(node.operands) for node in plan.nodes if node.op == "product")
    work = len(plan.nodes) * max(plan.threads, device.Device().lanes)
    work += work * len(plan.registers) // 16
    return matrices, work + _INSTRUCTIONS_PER_BYTE * plan.scratch_bytes


def _sums(graph: Graph) -> dict[Value, list[Value]]:
    """The terms of each carry that only adds things up, unless all do."""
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
        if carry in terms and len(terms) > 1 and graph.uses[carry] == 1 and is_inexact(carry):
            sums[carry] = [term for term in terms if term is not carry]
    return sums if len(sums) < len(graph.carry) else {}


def _is_cell(carried: Sequence[Value]) -> bool:
    """Whether these next values of the carry need a product that is too long for one thread."""
    dots = (each for each in ancestors(carried) if each.name == "dot_general")
    recurrent = (dot for dot in dots if dot.results[0].kind == Kind.RECURRENT)
    return any(count_terms(dot.eqn) > SHORT_PRODUCT for dot in recurrent)


def _lane_sizes(state: Value, graph: Graph) -> Iterator[Shape]:
    """Threads for all of the state, then for a part of its last axis, then for its longer axes."""
    alike = (y for each in graph.equations if each.name == "reshape" for y in each.results)
    shapes = [x.shape for x in (state, *alike) if x.size == state.size and x.kind == Kind.RECURRENT]
    for shape in dict.fromkeys(tuple(size for size in shape if size > 1) for shape in shapes):
        yield shape
        for parts in range(2, MOST_ELEMENTS + 1) if shape else ():
            size, rest = divmod(shape[-1], parts)
            if size > 1 and not rest and (parts <= _FEW_ELEMENTS or size <= 32):
                yield (*shape[:-1], size)
        for count in range(1, len(shape) + 1):
            for axes in itertools.combinations(range(len(shape)), count):
                if math.prod(shape[axis] for axis in axes) <= MOST_ELEMENTS:
                    yield tuple(size for axis, size in enumerate(shape) if axis not in axes)
