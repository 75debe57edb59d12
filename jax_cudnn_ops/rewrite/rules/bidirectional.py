"""Runs both directions of a recurrent layer in one kernel, as each leaves most of the GPU idle."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.core.explanation import equations
from jax_cudnn_ops.core.functions import jvp_of, moving_leaves
from jax_cudnn_ops.ops.scan import api, loop
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop
from jax_cudnn_ops.rewrite import digests
from jax_cudnn_ops.rewrite.graph import CAST, VIEWS, Graph, Mismatch, dtype_of, require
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
    return Match("scan", operands, results, _run, params, keeps_types=True)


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
    """The readers of `y`, however it is arranged first. A cast to integers ends its gradient."""
    moves = {
        eqn
        for eqn in graph.after(y, _ARRANGING)
        if eqn.primitive.name in _ARRANGING
        and jnp.issubdtype(dtype_of(eqn.outvars[0]), jnp.inexact)
    }
    values = [y, *(z for eqn in moves for z in eqn.outvars)]
    return {eqn for z in values for eqn in graph.readers(z)} - moves


def _is_same(*bodies: ClosedJaxpr) -> bool:
    """The text has every type, and the digest every number and each custom JVP."""
    if any(e.primitive.name == "custom_vjp_call" for e in equations(bodies[0].jaxpr)):
        return False
    return len({(str(body), digests.of_whole(Graph(body.jaxpr))) for body in bodies}) == 1


def _run(*operands: Array, loop: Loop, are_opposed: bool) -> Any:
    half = len(operands) // 2
    return _both(loop, are_opposed, *map(loop.operands, (operands[:half], operands[half:])))


def _scan(loop: Loop, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
    step = functools.partial(loop.step, consts)
    return api.scan(step, init, xs, loop.length, loop.reverse, loop.unroll)


def _side_by_side(loop: Loop, are_opposed: bool, first: Any, second: Any) -> Any:
    def turned(sequences: Arrays) -> Arrays:
        return [x[::-1] if are_opposed else x for x in sequences]

    consts, init, xs = second
    stacked = jax.tree.map(lambda *x: jnp.stack(x), tuple(first), (consts, init, turned(xs)))
    both = jax.vmap(functools.partial(_scan, loop))(*stacked)
    found, (carry, ys) = (jax.tree.map(operator.itemgetter(i), both) for i in range(2))
    return found, (carry, turned(ys))


_both = jax.custom_jvp(_side_by_side, nondiff_argnums=(0, 1))


@functools.partial(_both.defjvp, symbolic_zeros=True)
def _(loop: Loop, are_opposed: bool, operands: Any, tangents: Any) -> Any:
    """Stacking would write out a tangent of zero, which could meet an infinity."""

    def apart(first: Any, second: Any) -> Any:
        other = dataclasses.replace(loop, reverse=loop.reverse != are_opposed)
        return _scan(loop, *first), _scan(other, *second)

    tangents = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    one, other = map(moving_leaves, operands, tangents)
    together = functools.partial(_side_by_side, loop, are_opposed)
    return jvp_of(together if one == other else apart, operands, tangents)
