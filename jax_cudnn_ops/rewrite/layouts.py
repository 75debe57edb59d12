"""Follows the elements of an array through reshapes, transpositions and broadcasts.

A rule numbers the elements of one array in row-major order, and calls that its *space*. An axis of
any other array then runs through some *factors* of the space, so `vmap`, grouped channels and heads
that are folded into the batch all look alike.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import FLOATS, Shape
from jax_cudnn_ops.rewrite.graph import CAST, VIEWS, Atom, Graph, T, dtype_of, require, shape_of


class Factor(NamedTuple):
    """The digit of an element's number whose unit is `low`, and which wraps around at `high`."""

    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high // self.low

    def is_within(self, factors: Iterable["Factor"]) -> bool:
        return any(self.low % low == 0 and high % self.high == 0 for low, high in factors)

    def is_apart_from(self, factors: Iterable["Factor"]) -> bool:
        return all(self.low % high == 0 or low % self.high == 0 for low, high in factors)


Factors = tuple[Factor, ...]
"""The outermost comes first."""
Layout = tuple[Factors, ...]
"""Those of each axis. An axis of size 1 has none."""


class Origin(NamedTuple):
    """An array, and the factors that its elements run through."""

    array: Atom
    factors: Factors


def dense(shape: Shape, unit: int = 1) -> Layout:
    """The layout of the space itself."""
    require(all(isinstance(size, int) and size > 0 for size in shape))
    bounds = [unit * math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    return tuple(joined([Factor(low, high)]) for high, low in itertools.pairwise(bounds))


def joined(*axes: Iterable[Factor]) -> Factors:
    """As one axis, with as few factors as possible."""
    found: list[Factor] = []
    for factor in itertools.chain(*axes):
        if found and found[-1].low == factor.high:
            found[-1] = Factor(factor.low, found[-1].high)
        elif factor.size > 1:
            found.append(factor)
    return tuple(found)


def union(*axes: Iterable[Factor]) -> Factors:
    """In the order of the space."""
    return joined(sorted(set(split(itertools.chain(*axes), *axes)), reverse=True))


def split(factors: Iterable[Factor], *others: Iterable[Factor]) -> Factors:
    """Cuts each factor wherever one of the `others` begins or ends."""
    cuts = sorted({bound for factor in itertools.chain(*others) for bound in factor}, reverse=True)
    bounds = [[high, *(n for n in cuts if low < n < high), low] for low, high in factors]
    found = tuple(Factor(low, high) for each in bounds for high, low in itertools.pairwise(each))
    require(all(high % low == 0 for low, high in found))
    return found


def size(*axes: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in itertools.chain(*axes))


def is_view(eqn: JaxprEqn) -> bool:
    """A cast between floats counts as one. The dtypes of a whole match are checked afterwards."""
    if eqn.primitive.name == CAST:
        return all(dtype_of(x) in FLOATS for x in (*eqn.invars, *eqn.outvars))
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    return eqn.primitive.name in VIEWS


def of_result(eqn: JaxprEqn, layout: Layout) -> Layout:
    """From that of an operand of the same size, for a view or an elementwise equation."""
    if eqn.primitive.name == "transpose":
        return pick(layout, eqn.params["permutation"])
    return _reshaped(layout, shape_of(eqn.outvars[0]))


def of_operand(eqn: JaxprEqn, x: Atom, layout: Layout) -> Layout:
    """From that of the result. The operand lacks the factors along which it is broadcast."""
    match eqn.primitive.name:
        case "transpose":
            return pick(layout, np.argsort(eqn.params["permutation"]).tolist())
        case "reshape" | "squeeze":
            return _reshaped(layout, shape_of(x))
    axes = eqn.params.get("broadcast_dimensions", range(len(shape_of(x))))
    return tuple(layout[axis] if n != 1 else () for axis, n in zip(axes, shape_of(x), strict=True))


def _reshaped(layout: Layout, new: Shape) -> Layout:
    factors, axes = list(joined(*layout)), []
    require(size(factors) == math.prod(new))
    for left in new:
        axis = []
        while left > 1:
            low, high = factors.pop(0)
            taken = min(left, high // low)
            require(left % taken == 0 and high // low % taken == 0)
            axis.append(Factor(high // taken, high))
            factors[:0] = joined([Factor(low, high // taken)])
            left //= taken
        axes.append(tuple(axis))
    return tuple(axes)


def origin(graph: Graph, x: Atom, layout: Layout) -> Origin:
    """The array of which `x` is a view."""
    while (eqn := graph.maker(x)) and is_view(eqn):
        x, layout = eqn.invars[0], of_operand(eqn, eqn.invars[0], layout)
    return Origin(x, joined(*layout))


def rearrange(x: Array, factors: Factors, layout: Layout) -> Array:
    """Lays out an array whose elements run through `factors`. An axis that it lacks gets size 1."""
    held = split(factors, *layout)
    axes = [split(axis, factors) for axis in layout]
    axes = [axis if set(axis) & set(held) else () for axis in axes]
    wanted = list(itertools.chain(*axes))
    require(set(held) <= set(wanted))
    order = [held.index(factor) for factor in wanted if factor in held]
    if order != sorted(order):
        x = x.reshape([factor.size for factor in held]).transpose(order)
    if len(wanted) > len(held):
        x = x.reshape([factor.size if factor in held else 1 for factor in wanted])
        x = jnp.broadcast_to(x, [factor.size for factor in wanted])
    return x.reshape(list(map(size, axes)))


def spread(x: Array, factors: Factors, layout: Layout) -> Array:
    """As `rearrange`, with every axis at its full size."""
    return jnp.broadcast_to(rearrange(x, factors, layout), tuple(map(size, layout)))


def keeps_size(eqn: JaxprEqn, x: Atom) -> bool:
    return math.prod(shape_of(x)) == math.prod(shape_of(eqn.outvars[0]))


def pick(layout: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(layout[axis] for axis in axes)


def drop(layout: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(factors for axis, factors in enumerate(layout) if axis not in axes)
