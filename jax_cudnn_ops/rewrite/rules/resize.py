"""Reads a call of `jax.image.resize`, mapped or not, by the weights that it gives each axis."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cudnn_ops.core import UnsupportedError
from jax_cudnn_ops.ops.resize import api, native
from jax_cudnn_ops.ops.resize.axis import Axis, Filter
from jax_cudnn_ops.rewrite import digests, layouts, matches
from jax_cudnn_ops.rewrite.graph import (
    CAST,
    Atom,
    Graph,
    Mismatch,
    inner_jaxpr,
    require,
    required,
    shape_of,
)
from jax_cudnn_ops.rewrite.matches import Match, NearMiss

_OP = "resize"
_FILTERS = [("nearest", True), *itertools.product(["linear", "cubic"], [True, False])]


class Step(NamedTuple):
    """One axis of the operand gets a new size."""

    old: int
    new: int
    digest: str  # Of the weights, or of the places that are gathered.


def match(graph: Graph, call: JaxprEqn) -> Match:
    require(call.params["name"] == "_resize" and call.invars and call.outvars)
    x, y = call.invars[0], call.outvars[0]
    require(layouts.dense(shape_of(x)) and layouts.dense(shape_of(y)))
    try:
        require(len(call.invars) == len(call.outvars) == 1)
        steps, order = _steps(inner_jaxpr(call.params["jaxpr"]))
    except Mismatch:
        if matches.is_differentiated(call):
            raise NearMiss(_OP, matches.TOO_LATE, x) from None
        raise
    require(steps)
    filters = (f for f in _FILTERS if all(s == _step(*s[:2], *f) for s in steps.values()))
    method, antialias = next(filters, (None, True))
    first, last = min(steps), max(steps)
    if method is None or last - first >= 3:
        raise NearMiss(_OP, "ours is nearest, linear or cubic, on up to 3 adjacent axes", x)
    old = shape_of(x)[first : last + 1]
    new = tuple(steps[first + i].new if first + i in steps else n for i, n in enumerate(old))
    axes = [
        Axis(*pair, Filter(method, False, antialias, -0.5)) for pair in zip(old, new, strict=True)
    ]
    is_worthwhile = not native.slower(axes, math.prod(shape_of(x)) // math.prod(old))
    params = dict(first=first, size=new, order=order, method=method, antialias=antialias)
    return Match(_OP, [x], [y], _resize, params, is_worthwhile=is_worthwhile)


def _steps(body: Jaxpr) -> tuple[dict[int, Step], tuple[int, ...]]:
    """By the operand's axis, and the order in which the result has those axes."""
    graph, steps = Graph(body), dict[int, Step]()
    x: Atom = body.invars[0]
    order = list(range(len(shape_of(x))))
    while graph.readers(x) != [None]:
        eqn = required(graph.only_reader(x, "dot_general", "gather", "transpose"))
        if eqn.primitive.name == "transpose":
            order = [order[axis] for axis in eqn.params["permutation"]]
        else:
            table, axis, place = _table(eqn, x)
            require(graph.is_fixed(table) and order[axis] not in steps)
            while cast := graph.maker(table, CAST):
                (table,) = cast.invars
            sizes = shape_of(x)[axis], shape_of(eqn.outvars[0])[place]
            steps[order[axis]] = Step(*sizes, digests.digest(graph, [], [table]))
            order.insert(place, order.pop(axis))
        x = eqn.outvars[0]
    return steps, tuple(order)


def _table(eqn: JaxprEqn, x: Atom) -> tuple[Atom, int, int]:
    """The other operand, the axis of `x` that it replaces, and where the new one comes."""
    side, rank = int(eqn.invars[1] is x), len(shape_of(x))
    numbers, table = eqn.params["dimension_numbers"], eqn.invars[1 - side]
    require(len(shape_of(table)) == 2 and len(shape_of(eqn.outvars[0])) == rank)
    if eqn.primitive.name == "dot_general":
        summed, shared = numbers
        require(list(summed[1 - side]) == [0] and not shared[0])
        return table, summed[side][0], 0 if side else rank - 1
    require(not side and len(numbers.start_index_map) == 1)
    (axis,), sizes = numbers.start_index_map, list(shape_of(x))
    sizes[axis] = 1
    require(list(eqn.params["slice_sizes"]) == sizes and numbers.collapsed_slice_dims == (axis,))
    return table, axis, next(i for i in range(rank) if i not in numbers.offset_dims)


@digests.cached
def _step(old: int, new: int, method: str, antialias: bool) -> Step:
    def known(x: Array) -> Array:
        return jax.image.resize(x, (new,), method, antialias)

    (call,) = digests.traced(known, jax.ShapeDtypeStruct((old,), "float32")).eqns
    return _steps(inner_jaxpr(call.params["jaxpr"]))[0][0]


def _resize(x: Array, *, first: int, size: Any, order: Any, **keywords: Any) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UnsupportedError(f"no kernel takes {x.dtype}")
    before, rest = x.shape[:first], x.shape[first:]
    y = api.resize(x.reshape(*before, *rest[: len(size)], -1), size, **keywords)
    return y.reshape(*before, *size, *rest[len(size) :]).transpose(order)
