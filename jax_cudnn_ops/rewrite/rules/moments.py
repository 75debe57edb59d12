"""Expands a part of a program into a polynomial in an array `x` and its moments.

So every way to write a variance, such as `jnp.var` or `max(0, E[x^2] - E[x]^2)`, comes out as the
same polynomial, and an unbiased one as another.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import accumulator
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import (
    CAST,
    VIEWS,
    Atom,
    Graph,
    Mismatch,
    dtype_of,
    require,
    required,
    shape_of,
)
from jax_cudnn_ops.rewrite.layouts import Factors, Layout

SUMS = frozenset({"psum", "psum_invariant", "reduce_sum"})
ARITHMETIC = frozenset({*VIEWS, CAST, "add", "div", "mul", "neg", "sub"})
STEPS = ARITHMETIC | SUMS | {"integer_pow", "max", "pow", "rsqrt", "select_n", "sqrt", "square"}
_DEEPEST, _MOST_TERMS = 40, 64


class Moment(NamedTuple):
    """The mean of `x ** order` over some factors of its space, and over some mapped axes."""

    order: int
    over: Factors = ()
    names: frozenset[tuple[Hashable, int]] = frozenset()  # Each with its size.


class Inverse(NamedTuple):
    """`1 / sqrt(variance + epsilon)`, where the variance has the moment `square`."""

    square: Moment
    is_centred: bool
    epsilon: float


X = Moment(1)
Monomial = frozenset[tuple[Any, int]]  # Symbols and their exponents.


class Polynomial(dict[Monomial, float]):
    @classmethod
    def of(cls, *symbols: Any, times: float = 1.0) -> "Polynomial":
        return cls({frozenset(collections.Counter(symbols).items()): times})

    @classmethod
    def sum(cls, terms: Iterable[tuple[Monomial, float]]) -> "Polynomial":
        total = cls()
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        require(len(total) <= _MOST_TERMS)
        return cls({monomial: c for monomial, c in total.items() if c})

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self.sum([*self.items(), *other.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * self.of(times=-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return self.sum((_product(m, n), c * d) for m, c in self.items() for n, d in other.items())

    def reciprocal(self) -> "Polynomial":
        require(len(self) == 1)
        ((monomial, coefficient),) = self.items()
        require(coefficient)
        return Polynomial({frozenset((s, -n) for s, n in monomial): 1 / coefficient})

    @property
    def symbols(self) -> set[Any]:
        return {symbol for monomial in self for symbol, _ in monomial}


def _product(first: Monomial, second: Monomial) -> Monomial:
    exponents = collections.Counter(dict(first))
    exponents.update(dict(second))
    return frozenset(pair for pair in exponents.items() if pair[1])


def mean(square: Moment) -> Polynomial:
    return Polynomial.of(square._replace(order=1))


def variance(square: Moment, is_centred: bool = True) -> Polynomial:
    plain = Polynomial.of(square)
    return plain - mean(square) * mean(square) if is_centred else plain


class _Sum(NamedTuple):
    """`operand`, summed as `eqn` sums its own, and then divided."""

    eqn: JaxprEqn
    operand: Atom
    divisor: float = 1


def _as_sum(graph: Graph, y: Atom) -> _Sum | None:
    """Flax stacks a mean and a mean square, takes one `pmean` of both, and slices that."""
    if eqn := graph.maker(y, *SUMS):
        return _Sum(eqn, eqn.invars[0]) if len(eqn.outvars) == 1 else None
    eqns: list[JaxprEqn] = []
    for names in (["squeeze"], ["slice"], ["div"], SUMS, ["stack"]):
        if not (eqn := graph.maker(y, *names)):
            return None
        eqns.append(eqn)
        y = eqn.invars[0]
    squeeze, row, division, total, stack = eqns
    positions = [axis for axis in total.params["axes"] if hasattr(axis, "__index__")]
    is_outermost = positions == list(range(stack.params["axis"]))
    is_row = squeeze.params["dimensions"] == (0,) and not row.params["strides"]
    is_row &= shape_of(row.outvars[0])[1:] == shape_of(row.invars[0])[1:]
    if not (is_outermost and is_row and (divisor := graph.constant(division.invars[1]))):
        return None
    return _Sum(total, stack.invars[row.params["start_indices"][0]], divisor)


class Expansion:
    """The values that follow from `x`, whose elements are the space."""

    def __init__(self, graph: Graph, x: Var) -> None:
        self.graph, self.x, self.space = graph, x, layouts.dense(shape_of(x))
        self.found: dict[tuple[Var, Layout], Polynomial] = {}
        self._tolerance = 8 * float(jnp.finfo(accumulator(dtype_of(x))).eps)
        self._follows = {x: True}
        self._layouts: dict[Var, Layout | None] = {x: self.space}

    def is_close(self, first: Polynomial, second: Polynomial) -> bool:
        pairs = ((first.get(monomial, 0), second.get(monomial, 0)) for monomial in first | second)
        return all(math.isclose(*pair, rel_tol=self._tolerance) for pair in pairs)

    def follows(self, y: Atom, depth: int = _DEEPEST) -> bool:
        """Whether `y` comes from `x` by steps that can be expanded. If not, it is a symbol."""
        if isinstance(y, Var) and y not in self._follows:
            eqn = self.graph.maker(y, *STEPS)
            operands = self._operands(eqn) if eqn and len(eqn.outvars) == 1 and depth else ()
            self._follows[y] = any(self.follows(x, depth - 1) for x in operands)
        return isinstance(y, Var) and self._follows[y]

    def layout(self, y: Atom) -> Layout | None:
        """Known for what is as large as `x`, or as one of its sums. `expand` checks it."""
        if self.follows(y) and y not in self._layouts:
            eqn, self._layouts[y] = required(self.graph.maker(y)), None
            for x in self._operands(eqn):
                if (layout := self.layout(x)) is not None:
                    if total := _as_sum(self.graph, y):
                        self._layouts[y] = layouts.drop(layout, total.eqn.params["axes"])
                    elif layouts.keeps_size(eqn, x):
                        self._layouts[y] = layouts.of_result(eqn, layout)
        return self._layouts[y] if self.follows(y) else None

    def expand(self, y: Atom, layout: Layout) -> Polynomial:
        if (value := self.graph.constant(y)) is not None:
            require(not isinstance(value, complex) and math.isfinite(value))
            return Polynomial.of(times=float(value))
        if not self.follows(y):
            return Polynomial.of(layouts.origin(self.graph, y, layout))
        if y is self.x:
            require(layout == self.space)
            return Polynomial.of(X)
        if (y, layout) not in self.found:
            eqn, total = required(self.graph.maker(y)), _as_sum(self.graph, y)
            found = self._sum(total, layout) if total else self._elementwise(eqn, layout)
            self.found[y, layout] = found
        return self.found[y, layout]

    def _operands(self, eqn: JaxprEqn) -> Sequence[Atom]:
        total = _as_sum(self.graph, eqn.outvars[0])
        return [total.operand] if total else eqn.invars

    def _elementwise(self, eqn: JaxprEqn, layout: Layout) -> Polynomial:
        def operand(i: int) -> Polynomial:
            return self.expand(eqn.invars[i], layouts.of_operand(eqn, eqn.invars[i], layout))

        if layouts.is_view(eqn):
            return operand(0)
        constants = list(map(self.graph.constant, eqn.invars))
        match eqn.primitive.name, eqn.params.get("y", constants[-1]):
            case "add", _:
                return operand(0) + operand(1)
            case "sub", _:
                return operand(0) - operand(1)
            case "neg", _:
                return Polynomial() - operand(0)
            case "mul", _:
                return operand(0) * operand(1)
            case "div", _:
                return operand(0) * operand(1).reciprocal()
            case ("square", _) | ("integer_pow" | "pow", 2):
                return operand(0) * operand(0)
            case "integer_pow", -1:
                return operand(0).reciprocal()
            case ("rsqrt", _) | ("pow", -0.5):
                return Polynomial.of(self.inverse(operand(0)))
            case ("sqrt", _) | ("pow", 0.5):
                return Polynomial.of(self.inverse(operand(0))).reciprocal()
            case "select_n", _ if constants[0] is not None:
                return operand(1 + int(constants[0]))
            case "max", _ if 0 in constants:  # It only guards a variance against rounding.
                guarded = operand(1 - constants.index(0))
                require(self.inverse(guarded).epsilon == 0)
                return guarded
        raise Mismatch

    def inverse(self, under_root: Polynomial) -> Inverse:
        epsilon = under_root.get(frozenset(), 0.0)
        rest = under_root - Polynomial.of(times=epsilon)
        for square in (s for s in rest.symbols if isinstance(s, Moment) and s.order == 2):
            for is_centred in (True, False):
                if epsilon >= 0 and self.is_close(rest, variance(square, is_centred)):
                    return Inverse(square, is_centred, epsilon)
        raise Mismatch

    def _sum(self, total: _Sum, layout: Layout) -> Polynomial:
        eqn, whole = total.eqn, required(self.layout(total.operand))
        axes = [axis for axis in eqn.params["axes"] if hasattr(axis, "__index__")]
        require(layouts.drop(whole, axes) == layout and not eqn.params.get("axis_index_groups"))
        over = layouts.union(*layouts.pick(whole, axes))
        names = frozenset((name, lax.axis_size(name)) for name in {*eqn.params["axes"]} - {*axes})
        count = layouts.size(over) * math.prod(size for _, size in names) / total.divisor
        terms = self.expand(total.operand, whole).items()
        return Polynomial.sum((_mean(monomial, over, names), c * count) for monomial, c in terms)


def _mean(monomial: Monomial, over: Factors, names: frozenset[tuple[Hashable, int]]) -> Monomial:
    require(all(isinstance(symbol, Moment) for symbol, _ in monomial))
    varying = [
        (moment, exponent)
        for moment, exponent in monomial
        if not (all(factor.is_within(moment.over) for factor in over) and names <= moment.names)
    ]
    if not varying:
        return monomial
    (moment, exponent), *others = varying
    require(not others and (exponent == 1 or (moment == X and exponent == 2)))
    require(all(factor.is_apart_from(moment.over) for factor in over) and not names & moment.names)
    new = Moment(moment.order * exponent, layouts.union(moment.over, over), moment.names | names)
    return _product(monomial - set(varying), frozenset([(new, 1)]))
