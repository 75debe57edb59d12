"""Runs both directions of a recurrent layer in one kernel, as each leaves most of the GPU idle."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.core.explanation import equations
from jax_cudnn_ops.ops.scan import api, loop
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop
from jax_cudnn_ops.rewrite import digests
from jax_cudnn_ops.rewrite.graph import CAST, VIEWS, Graph, Mismatch, require
from jax_cudnn_ops.rewrite.matches import Match, is_differentiated

_ARRANGING = {*VIEWS, CAST, "dynamic_slice", "gather", "rev", "select_n", "slice"}
_JOINS = {"add", "concatenate", "stack"}


def match(graph: Graph, first: JaxprEqn) -> Match:
    """A scan and the next, if they run one cell and their results are only joined."""
    require(settings.ambient.value.implementation in ("auto", "native"))
    require(not is_differentiated(first))
    second = _next_independent_scan(graph, first)
    require(second in graph)
    require([x.aval for x in first.invars] == [x.aval for x in second.invars])
    one, other = loop.of_equation(first), loop.of_equation(second)
    require((one.length, one.unroll) == (other.length, other.unroll))
    require(_is_same(one.body, other.body))
    require(_need_the_same_gradients(graph, first, second))
    require(api.has_room_for_two(one))
    operands, results = [*first.invars, *second.invars], [*first.outvars, *second.outvars]
    params = dict(loop=one, are_opposed=one.reverse != other.reverse)
    return Match("scan", operands, results, _side_by_side, params, keeps_types=True)


def _next_independent_scan(graph: Graph, first: JaxprEqn) -> JaxprEqn:
    dependent = set(first.outvars)
    for place in range(graph.place(first) + 1, len(graph.eqns)):
        eqn = graph.eqns[place]
        require(not eqn.effects)  # What follows from the first will move behind the second.
        if not dependent.isdisjoint(x for x in eqn.invars if isinstance(x, Var)):
            require(eqn.primitive.name != "scan")
            dependent.update(eqn.outvars)
        elif eqn.primitive.name == "scan":
            return eqn
    raise Mismatch


def _need_the_same_gradients(graph: Graph, first: JaxprEqn, second: JaxprEqn) -> bool:
    """Otherwise one may get cotangents of zero, which could meet an infinity."""
    uses, others = ([_uses(graph, y) for y in eqn.outvars] for eqn in (first, second))
    readers = set().union(*uses)
    are_joins = all(eqn and eqn.primitive.name in _JOINS for eqn in readers)
    return bool(readers) and are_joins and uses == others


def _uses(graph: Graph, y: Var) -> set[JaxprEqn | None]:
    """The readers of `y`, however it is arranged first."""
    moves = {eqn for eqn in graph.after(y, _ARRANGING) if eqn.primitive.name in _ARRANGING}
    values = [y, *(z for eqn in moves for z in eqn.outvars)]
    return {eqn for z in values for eqn in graph.readers(z)} - moves


def _is_same(*bodies: ClosedJaxpr) -> bool:
    """The text has every type, and the digest every number and each custom JVP."""
    if any(e.primitive.name == "custom_vjp_call" for e in equations(bodies[0].jaxpr)):
        return False
    return len({(str(body), digests.of_whole(Graph(body.jaxpr))) for body in bodies}) == 1


def _side_by_side(*operands: Array, loop: Loop, are_opposed: bool) -> tuple[Arrays, ...]:
    def turned(sequences: Arrays) -> Arrays:
        return [x[::-1] if are_opposed else x for x in sequences]

    def scan(consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        step = functools.partial(loop.step, consts)
        return api.scan(step, init, xs, loop.length, loop.reverse, loop.unroll)

    half = len(operands) // 2
    first, (consts, init, xs) = loop.operands(operands[:half]), loop.operands(operands[half:])
    stacked = jax.tree.map(lambda *x: jnp.stack(x), first, (consts, init, turned(xs)))
    both = jax.vmap(scan)(*stacked)
    found, (carry, ys) = (jax.tree.map(operator.itemgetter(i), both) for i in range(2))
    return *found, carry, turned(ys)
