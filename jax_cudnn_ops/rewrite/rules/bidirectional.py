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


def match(graph: Graph, first: JaxprEqn) -> Match:
    """A scan and the next, if each result that is read is joined to its counterpart.

    Otherwise only one may need a gradient, and zeros for the other could meet an infinity.
    """
    require(settings.ambient.value.implementation in ("auto", "native"))
    require(not is_differentiated(first))
    second = _next_independent_scan(graph, first)
    require(second in graph and len(first.outvars) == len(second.outvars))
    require([x.aval for x in first.invars] == [x.aval for x in second.invars])
    pairs = zip(first.outvars, second.outvars, strict=True)
    read = [pair for pair in pairs if any(map(graph.readers, pair))]
    require(read and all(_joins(graph, y) & _joins(graph, z) for y, z in read))
    one, other = loop.of_equation(first), loop.of_equation(second)
    require((one.length, one.unroll) == (other.length, other.unroll))
    require(_is_same(one.body, other.body))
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


def _joins(graph: Graph, y: Var) -> set[JaxprEqn]:
    after = graph.after(y, _ARRANGING)
    return {eqn for eqn in after if eqn.primitive.name in ("add", "concatenate", "stack")}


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
