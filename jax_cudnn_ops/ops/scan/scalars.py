"""What one thread computes in a step: the body's arrays, taken apart into scalars on demand.

A thread that reads an element of the carry keeps it in a register, and so must also compute its
next value. A body suits a choice of lanes if that chain of demands ends.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_ops.core import FLOAT32, FLOATS, UnsupportedError, accumulator, arguments
from jax_cudnn_ops.ops.scan import indices, operations
from jax_cudnn_ops.ops.scan.graph import Graph, Kind, Value
from jax_cudnn_ops.ops.scan.indices import MOST_ELEMENTS, Affine, Index, Lane, Mixes, Unsuited
from jax_cudnn_ops.runtime import kernels

SHORT_PRODUCT = 8
"""The most terms of a product that a thread adds up alone."""

COARSE = lax.Tolerance(rtol=2**-10)
"""As the `accuracy` of `lax.tanh`, it allows the GPU's own instruction."""

_MOST_REGISTERS = 96
_WARP = 32
_DTYPES = set(map(np.dtype, kernels.TYPES))

Element = tuple[Value, Index]
Rule = tuple[Sequence[Element], Callable[..., "Node"]]
"""The elements that another is made of, and how."""


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A scalar. Beside the elementwise operations, there are these, with their `detail`:

    constant  the number's bytes
    load      the `Element`, of a value that XLA provides
    register  the `Element`, of the carry
    shuffle   the distance to the thread of the warp whose operand it takes
    product   the `Weights`: it sums its operands of all units, each times a weight
    """

    op: str
    dtype: np.dtype
    operands: tuple["Node", ...]
    detail: Any
    kind: Kind
    number: int  # Above its operands'.


class Exhausted(Exception):
    """Planning has taken as long as it may."""


class Weights(NamedTuple):
    dtype: np.dtype
    is_exact: bool  # Not in TF32.
    elements: tuple[Element, ...]  # For each operand. The lane `summed(unit)` counts its units.


def summed(unit: Lane) -> Lane:
    return Lane(-1, unit.size)


class Scalars:
    """The nodes of a graph on threads with these `lanes`.

    In a cell, `unit` is the lane along which threads exchange the operands of products. Each
    element that is traced takes an item of `effort`, and it gives up when there is none left.
    """

    def __init__(
        self, graph: Graph, lanes: Sequence[Lane], unit: Lane | None, effort: Iterator[int]
    ) -> None:
        self.graph, self.lanes, self.unit, self._effort = graph, lanes, unit, effort
        self.registers: dict[Node, Node] = {}  # With their next values.
        self.is_closed = False  # To new registers and products, and to loads of what is `inside`.
        results = [y for equation in graph.equations for y in equation.results]
        # What the kernel should compute, if it can.
        self.inside = graph.descendants([*graph.carry, *filter(self._is_narrowing, results)])
        extremes = (y for y in results if y.op in ("reduce_max", "reduce_min"))
        self._after_extremes = graph.descendants(y for y in extremes if y.kind == Kind.STEPWISE)
        self._nodes: dict[Any, Node] = {}
        self._elements: dict[Element, Node] = {}
        self._open: list[Node] = []
        self._terms: dict[Node, tuple[Node | None, Node]] = {}  # Of a sum that ends in a product.

    def node(self, op: str, dtype: Any, *operands: Node, detail: Any = None) -> Node:
        if (key := (op, dtype, operands, detail)) not in self._nodes:
            if self.is_closed and op in ("register", "product"):
                raise Unsuited("an output needs more than the carry does")
            kind = detail[0].kind if op in ("load", "register") else Kind.CONSTANT
            kind = Kind.RECURRENT if op == "product" else kind  # A step must wait for it.
            kind = max([kind, *(x.kind for x in operands)])
            self._nodes[key] = Node(*key, kind, len(self._nodes))
            if op == "register":
                self._open.append(self._nodes[key])
        return self._nodes[key]

    def follow_registers(self) -> None:
        """Finds the next value of each register, which may ask for more."""
        while self._open:
            value, index = (register := self._open.pop()).detail
            following = self.graph.next[self.graph.carry.index(value)]
            self.registers[register] = self.element(following, index)
            if len(self.registers) > _MOST_REGISTERS:
                raise Unsuited("the body mixes more of its carry than a thread can hold")

    def element(self, value: Value, index: Index) -> Node:
        known, pending = self._elements, [(value, index)]
        rules: dict[Element, Rule] = {}
        while pending:  # A long body is deeper than Python's stack.
            if (element := pending[-1]) in known:
                pending.pop()
            elif element in rules:
                parts, combine = rules.pop(element)
                known[element] = combine(*(known[part] for part in parts))
            elif next(self._effort, None) is None:
                raise Exhausted
            else:
                rules[element] = self._rule(*element)
                pending += reversed(rules[element][0])
        return known[value, index]

    def across(self, op: str, x: Node, distance: int, count: int) -> Node:
        """Combines `x` of so many threads of the warp, a power of two, that lie so far apart."""
        for bit in range(count.bit_length() - 1):
            x = self.node(op, x.dtype, x, self.node("shuffle", x.dtype, x, detail=distance << bit))
        return x

    def neighbours(self, lane: Lane) -> tuple[int, int]:
        """How far apart threads lie along a lane, and how many of them always share a warp."""
        distance = math.prod(later.size for later in self.lanes if later.number > lane.number)
        is_in_warp = self.unit is None and _WARP % distance == 0
        return distance, math.gcd(lane.size, _WARP // distance) if is_in_warp else 1

    def _rule(self, value: Value, index: Index) -> Rule:
        def leaf(op: str, detail: Any) -> Rule:
            if value.dtype not in _DTYPES:
                raise UnsupportedError(f"the body computes with {value.dtype}")
            return (), lambda: self.node(op, value.dtype, detail=detail)

        if value.constant is not None and not value.shape:
            return leaf("constant", np.asarray(value.constant, value.dtype).tobytes())
        if not value.maker:
            return leaf("register" if value.kind == Kind.RECURRENT else "load", (value, index))
        if value.kind == Kind.RECURRENT:
            return self._compute(value, index)
        # XLA takes the maximum of its own numbers, which may differ from ours in the last digit.
        if value.op in operations.COMPARISONS and value in self._after_extremes:
            return leaf("load", (value, index))
        is_cheap = value.kind == Kind.STEPWISE and value.op in operations.ELEMENTWISE
        if is_cheap or value in self.inside or value.op in operations.STRUCTURAL:
            try:
                return self._compute(value, index)
            except UnsupportedError:
                if self.is_closed and value in self.inside:
                    raise
        return leaf("load", (value, index))

    def _is_narrowing(self, value: Value) -> bool:
        """Whether it sums an array as wide as the state, which XLA might write out first."""
        if self.unit or value.kind < Kind.STEPWISE or value.op != "reduce_sum":
            return False
        (x,) = value.operands
        return x.size >= self.graph.state_size and x.op in operations.ELEMENTWISE

    def _compute(self, value: Value, index: Index) -> Rule:
        op, params = value.op or "", value.params
        for x in (value, *value.operands):
            if x.dtype not in _DTYPES:
                raise UnsupportedError(f"the body has {op} of {x.dtype}")
        is_complex = any(x.dtype.kind == "c" for x in value.operands)
        try:
            if op in operations.STRUCTURAL:
                return [indices.source(value, index)], lambda x: x
            if op in operations.REDUCTIONS and (op == "reduce_sum" or not is_complex):
                return self._reduce(value, index)
            if op == "dot_general":
                return self._multiply(value, index)
        except Mixes:
            raise Unsuited(f"the body has a {op} that mixes the carry's elements") from None
        if op not in operations.ELEMENTWISE or (is_complex and op not in operations.ON_COMPLEX):
            raise UnsupportedError(
                f"the carry goes through {op}{' as complex numbers' * is_complex}"
            )
        is_coarse = op == "tanh" and _allows_coarse(value)
        if params.get("out_dtype") or (params.get("accuracy") and not is_coarse):
            raise UnsupportedError(f"the body has a {op} with its own dtype or accuracy")
        parts = [(x, indices.broadcast(index, x.shape)) for x in value.operands]
        if op in operations.SUMS:
            return parts, functools.partial(self._add, value)
        detail = (
            int(params[operations.DETAILS[op]]) if op in operations.DETAILS else is_coarse or None
        )
        return parts, functools.partial(self.node, op, value.dtype, detail=detail)

    def _fold(self, op: str, dtype: np.dtype, terms: Iterable[Node]) -> Node:
        return functools.reduce(lambda a, b: self.node(op, dtype, a, b), terms)

    def convert(self, x: Node, dtype: np.dtype) -> Node:
        return x if x.dtype == dtype else self.node("convert_element_type", dtype, x)

    def _can_spread(self, size: int, index: Index) -> bool:
        """Whether the threads of the last lane can share the terms of a reduction."""
        if not self.lanes or (lane := self.lanes[-1]) in indices.lanes_of(index):
            return False
        return self.neighbours(lane)[1] == lane.size and size % lane.size == 0

    def _reduce(self, value: Value, index: Index) -> Rule:
        (x,), axes, op = value.operands, value.params["axes"], operations.REDUCTIONS[value.op or ""]
        counts, lane = {axis: x.shape[axis] for axis in axes}, Lane(0, 1)
        if axes and self._can_spread(x.shape[max(axes)], index):
            lane = self.lanes[-1]
            counts[max(axes)] //= lane.size
        # An output's terms beyond a thread's own would repeat its neighbours' work.
        most = max(4, len(self.registers)) if self.is_closed else MOST_ELEMENTS
        if not 0 < math.prod(counts.values()) <= most:
            raise Mixes
        places = [
            [
                indices.along(lane) + i * lane.size if axis == max(axes) else Affine(i)
                for i in range(count)
            ]
            for axis, count in counts.items()
        ]
        every = (dict(zip(counts, at, strict=True)) for at in itertools.product(*places))

        def combine(*terms: Node) -> Node:
            wide = accumulator(value.dtype)
            own = self._fold(op, wide, (self.convert(term, wide) for term in terms))
            return self.convert(self.across(op, own, 1, lane.size), value.dtype)

        return [(x, indices.merge(len(x.shape), at, index)) for at in every], combine

    def _multiply(self, value: Value, index: Index) -> Rule:
        contracted, batch = value.params["dimension_numbers"]
        sizes = [value.operands[0].shape[axis] for axis in contracted[0]]
        middle = len(value.operands[0].shape) - len(sizes)
        free = index[len(batch[0]) : middle], index[middle:]

        def factor(side: int, at: Sequence[Affine]) -> Element:
            placed = dict(zip((*contracted[side], *batch[side]), (*at, *index), strict=False))
            x = value.operands[side]
            return x, indices.merge(len(x.shape), placed, free[side])

        kinds, unit = [x.kind for x in value.operands], self.unit
        side = kinds.index(max(kinds))
        is_fixed = min(kinds) <= Kind.FIXED and all(x.dtype in FLOATS for x in value.operands)
        if unit and is_fixed and len(sizes) == 1 and sizes[0] % unit.size == 0:
            starts = range(0, sizes[0], unit.size)
            if unit in indices.lanes_of(factor(side, [Affine()])[1]) or len(starts) > MOST_ELEMENTS:
                raise Mixes
            weights = _weights(
                value, [factor(1 - side, [indices.along(summed(unit)) + n]) for n in starts]
            )
            operands = [factor(side, [indices.along(unit) + n]) for n in starts]
            return operands, lambda *xs: self.node("product", value.dtype, *xs, detail=weights)
        if not 0 < math.prod(sizes) <= SHORT_PRODUCT:
            if is_fixed:
                raise Unsuited("the body has a dot_general whose sizes do not suit the carry's")
            raise Unsuited("the body has a dot_general that is not by a fixed real matrix")

        def combine(*factors: Node) -> Node:
            wide = accumulator(value.dtype)
            xs = [self.convert(x, wide) for x in factors]
            terms = (self.node("mul", wide, *pair) for pair in zip(xs[::2], xs[1::2], strict=True))
            return self.convert(self._fold("add", wide, terms), value.dtype)

        places = itertools.product(*(map(Affine, range(size)) for size in sizes))
        return [factor(side, at) for at in places for side in (0, 1)], combine

    def _add(self, value: Value, *operands: Node) -> Node:
        """Joins the products in a sum into one, whose units need only one exchange."""
        rest, products = [], []
        for x, node in zip(value.operands, operands, strict=True):
            terms = (None, node) if node.op == "product" else self._terms.get(node)
            other, product = terms if terms and self.graph.uses[x] == 1 else (node, None)
            rest += [other] if other else []
            products += [product] if product else []
        if len(products) == 2 and products[0].detail[:2] == products[1].detail[:2]:
            a, b = products
            weights = a.detail._replace(elements=a.detail.elements + b.detail.elements)
            products = [self.node("product", value.dtype, *a.operands, *b.operands, detail=weights)]
            operands = (*rest, *products)
        total = self._fold("add", value.dtype, operands)
        if rest and len(products) == 1:
            self._terms[total] = self._fold("add", value.dtype, rest), products[0]
        return total


def _allows_coarse(value: Value) -> bool:
    return (
        getattr(value.params.get("accuracy"), "rtol", 0) >= COARSE.rtol and value.dtype.itemsize < 8
    )


def _weights(product: Value, elements: Sequence[Element]) -> Weights:
    dtypes = {x.dtype for x in product.operands}
    dtype = dtypes.pop() if len(dtypes) == 1 else max(FLOAT32, *dtypes, key=lambda d: d.itemsize)
    dtype = jnp.promote_types(dtype, product.dtype) if product.dtype.itemsize == 8 else dtype
    precision = arguments.precision("scan", product.params["precision"] or "default")
    return Weights(dtype, dtype == FLOAT32 and precision == lax.Precision.HIGHEST, tuple(elements))


def reachable(nodes: Iterable[Node]) -> list[Node]:
    """Those and all that they are made of, in order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.number)
