"""Reads two products around a softmax as attention, with its scale, biases and masks.

The space is that of the logits. The size of a query and that of a value are two more factors.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import FLOATS, accumulator
from jax_cudnn_ops.ops.attention.api import dot_product_attention
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import (
    CAST,
    VIEWS,
    Atom,
    Graph,
    dtype_of,
    require,
    required,
    shape_of,
)
from jax_cudnn_ops.rewrite.layouts import Factors, Layout
from jax_cudnn_ops.rewrite.matches import Match, NearMiss
from jax_cudnn_ops.rewrite.rules import masks

_OP = "dot_product_attention"
_STEPS = {*VIEWS, CAST, "add", "div", "exp", "max", "min", "mul", "select_n", "sub", "tanh"}
_MOST_STEPS = 64
_HIDING = -0.99e9  # A logit down here has no weight.
_UNEVEN = "its hidden keys differ in their logits; add any bias first, and then apply one mask"
_SIGNS = {("add", 0): 1.0, ("add", 1): 1.0, ("sub", 0): -1.0}  # By the place of the logits.


class Logits(NamedTuple):
    """`scale * product + sum(weight * bias)`, where the conditions hold."""

    scale: float
    biases: list[tuple[float, Atom, Factors]]
    conditions: list[masks.Condition]


class Axes(NamedTuple):
    """The factors of each of the op's axes."""

    batch: Factors
    queries: Factors
    keys: Factors
    heads: Factors  # Those of the keys.
    group: Factors  # The queries' heads that share one of those.
    size: Factors
    value_size: Factors


def match(graph: Graph, second: JaxprEqn) -> Match:
    chains = [_chain(graph, x, set(), has_exp=False) for x in second.invars]
    require(any(chains))
    side = 0 if chains[0] else 1
    first, *steps = chains[side]
    require(all(dtype_of(x) in FLOATS for x in (*first.invars, *second.invars, *second.outvars)))
    x = first.outvars[0]
    values = {x: layouts.dense(shape_of(x))}
    for eqn in steps:
        values[eqn.outvars[0]], x = layouts.of_result(eqn, values[x]), eqn.outvars[0]
    exp = [eqn.primitive.name for eqn in steps].index("exp")
    keys, changes = _softmax(graph, steps[exp:], values)
    if changes:
        reason = "cuDNN cannot change the weights after the softmax, as dropout does"
        raise NearMiss(_OP, reason, *first.invars)
    logits = _logits(graph, first, steps[:exp], values, keys)
    return _match(graph, first, second, side, values, keys, logits)


def _chain(graph: Graph, y: Atom, seen: set[JaxprEqn], *, has_exp: bool) -> list[JaxprEqn]:
    """From a product through an `exp` to `y`. Each equation reads the last one's whole result."""
    eqn = graph.maker(y, "dot_general", *_STEPS)
    if eqn is None or eqn in seen or len(seen) > _MOST_STEPS:
        return []
    if eqn.primitive.name == "dot_general":
        return [eqn] if has_exp else []
    if eqn.primitive.name in (*VIEWS, CAST) and not layouts.is_view(eqn):
        return []
    seen.add(eqn)
    has_exp |= eqn.primitive.name == "exp"
    for x in eqn.invars:
        if layouts.keeps_size(eqn, x) and (found := _chain(graph, x, seen, has_exp=has_exp)):
            return [*found, eqn]
    return []


def _softmax(
    graph: Graph, steps: Sequence[JaxprEqn], values: Mapping[Atom, Layout]
) -> tuple[Factors, list[JaxprEqn]]:
    """From the `exp` on: the factors that it is normalised over, and what follows that."""
    exp, *rest = (eqn for eqn in steps if not layouts.is_view(eqn))
    require(rest and rest[0].primitive.name == "div")
    division, *changes = rest
    (numerator, sums), layout = division.invars, values[division.outvars[0]]
    sums, kept = layouts.origin(graph, sums, layouts.of_operand(division, sums, layout))
    total = required(graph.maker(sums, "reduce_sum"))
    require(numerator in values)
    (terms,), axes = total.invars, total.params["axes"]
    while terms not in values and (cast := graph.maker(terms, CAST)) and layouts.is_view(cast):
        (terms,) = cast.invars
    require(terms in values and layouts.origin(graph, terms, values[terms])[0] is exp.outvars[0])
    require(layouts.joined(*layouts.drop(values[terms], axes)) == kept)
    return layouts.union(*layouts.pick(values[terms], axes)), changes


def _logits(
    graph: Graph,
    first: JaxprEqn,
    steps: Sequence[JaxprEqn],
    values: Mapping[Atom, Layout],
    keys: Factors,
) -> Logits:
    scale, biases, conditions, fills = 1.0, list[Any](), list[Any](), set[float]()
    is_lowest = False
    for eqn, x in zip(steps, values, strict=False):
        if layouts.is_view(eqn):
            continue
        name, layout = eqn.primitive.name, values[eqn.outvars[0]]
        at = [each is x for each in eqn.invars].index(True)
        other = eqn.invars[-2:][0] if at == len(eqn.invars) - 1 else eqn.invars[-1]
        constant, where = graph.constant(other), layouts.of_operand(eqn, other, layout)
        if factor := _factor(graph, eqn, at):
            scale, fills = scale * factor, {fill * factor for fill in fills}
            biases = [(weight * factor, *bias) for weight, *bias in biases]
        elif (name, at) in _SIGNS and other is not x:
            if not _is_maximum(graph, other, where, values, keys):
                if any(map(math.isfinite, fills)):
                    raise NearMiss(_OP, _UNEVEN, *first.invars)
                biases.append((_SIGNS[name, at], *layouts.origin(graph, other, where)))
        elif name == "select_n" and len(eqn.invars) == 3 and constant is not None:
            where = layouts.of_operand(eqn, eqn.invars[0], layout)
            conditions += masks.conditions(graph, eqn.invars[0], where, wanted=at == 2)
            is_lowest = constant <= float(jnp.finfo(dtype_of(x)).min) / 2
            fills.add(constant)
        else:
            raise NearMiss(_OP, f"cuDNN cannot put the logits through this {name}", *first.invars)
    if len(fills) > 1:
        raise NearMiss(_OP, _UNEVEN, *first.invars)
    if not is_lowest and not all(fill <= _HIDING for fill in fills):
        raise NearMiss(_OP, "its mask leaves the hidden keys some weight", *first.invars)
    return Logits(scale, biases, conditions)


def _factor(graph: Graph, eqn: JaxprEqn, at: int) -> float | None:
    """The constant by which an equation multiplies its operand `at`, if it does."""
    name = eqn.primitive.name
    if (name, at) not in (("mul", 0), ("mul", 1), ("div", 0)):
        return None
    constant = graph.constant(eqn.invars[1 - at])
    if not isinstance(constant, float) or not 0 < constant < math.inf:
        return None
    return constant if name == "mul" else 1 / constant


def _is_maximum(
    graph: Graph, x: Atom, layout: Layout, values: Mapping[Atom, Layout], keys: Factors
) -> bool:
    """Whether `x` is what a softmax subtracts to be stable, which changes nothing."""
    makers = graph.before(x, {*VIEWS, CAST, "max", "stop_gradient"}, most=8)
    is_own = any(e.primitive.name == "reduce_max" and e.invars[0] in values for e in makers)
    return is_own and all(f.is_apart_from(keys) for f in layouts.origin(graph, x, layout)[1])


def _match(
    graph: Graph,
    first: JaxprEqn,
    second: JaxprEqn,
    side: int,
    values: Mapping[Atom, Layout],
    keys: Factors,
    logits: Logits,
) -> Match:
    space = values[first.outvars[0]]
    inner, outer = _sides(first, space)
    at = 0 if all(f.is_within(layouts.union(*inner[0])) for f in keys) else 1
    (query, of_query, a), (key, of_key, b) = (
        _unscaled(graph, first.invars[i], inner[i]) for i in (1 - at, at)
    )
    size = layouts.union(*layouts.pick(inner[0], first.params["dimension_numbers"][0][0]))
    of_values, result, value_size = _second(second, side, values[second.invars[side]], keys, outer)
    value, of_value = layouts.origin(graph, second.invars[1 - side], of_values)
    require(all(f.is_apart_from(keys) for f in layouts.joined(*inner[1 - at])))

    y, dtype = second.outvars[0], dtype_of(second.invars[1 - side])
    dtype = jnp.result_type(dtype, dtype_of(query), dtype_of(key))
    if dtype_of(y) != dtype and (cast := graph.only_reader(y, CAST)) and layouts.is_view(cast):
        y = cast.outvars[0]
    dtype = jnp.result_type(dtype, dtype_of(y))

    batch_axes = len(first.params["dimension_numbers"][1][0])
    heads = space[batch_axes - 1] if batch_axes > 1 else ()
    axes = _axes(space, heads, keys, [*of_key, *of_value], size, value_size)
    conditions = logits.conditions
    is_causal = [each.order for each in conditions] == [(axes.queries, keys)]
    conditions = [] if is_causal else conditions
    arrays = [(query, of_query), (key, of_key), (value, of_value)]
    arrays += [each[1:] for each in logits.biases] + [each[:2] for each in conditions]
    params = dict(
        axes=axes,
        factors=tuple(factors for _, factors in arrays),
        weights=tuple(weight for weight, *_ in logits.biases),
        truths=tuple(each.wanted for each in conditions),
        result=result,
        result_dtype=dtype_of(y),
        scale=logits.scale * a * b,
        is_causal=is_causal,
        dtype=dtype,
    )
    return Match(_OP, [array for array, _ in arrays], [y], _attend, params, dtype)


def _sides(product: JaxprEqn, space: Layout) -> tuple[list[Layout], int]:
    """The layouts of the first product's operands, and how far the space then reaches."""
    summed, shared = product.params["dimension_numbers"]
    unit, shapes = layouts.size(*space), list(map(shape_of, product.invars))
    size = layouts.dense(tuple(shapes[0][axis] for axis in summed[0]), unit)
    free, found = iter(space[len(shared[0]) :]), []
    for shape, *named in zip(shapes, shared, summed, strict=True):
        known = dict(zip(named[0], space, strict=False)) | dict(zip(named[1], size, strict=True))
        found.append(tuple(known[i] if i in known else next(free) for i in range(len(shape))))
    return found, unit * layouts.size(*size)


def _second(
    product: JaxprEqn, side: int, weights: Layout, keys: Factors, unit: int
) -> tuple[Layout, Layout, Factors]:
    """The layouts of the values and of the result, and the factors of a value's size."""
    summed, shared = product.params["dimension_numbers"]
    require(layouts.union(*layouts.pick(weights, summed[side])) == keys)
    own, theirs = ((*shared[i], *summed[i]) for i in (side, 1 - side))
    shape = shape_of(product.invars[1 - side])
    free = [axis for axis in range(len(shape)) if axis not in theirs]
    size = layouts.dense(tuple(shape[axis] for axis in free), unit)
    known = dict(zip([*theirs, *free], [*layouts.pick(weights, own), *size], strict=True))
    left, right = [layouts.drop(weights, own), size][:: 1 - 2 * side]
    result = *layouts.pick(weights, shared[side]), *left, *right
    return tuple(known[axis] for axis in range(len(shape))), result, layouts.joined(*size)


def _unscaled(graph: Graph, x: Atom, layout: Layout) -> tuple[Atom, Factors, float]:
    """The array behind the views and constant factors, which the op's scale takes for free."""
    scale, is_shared = 1.0, False
    while eqn := graph.maker(x):
        is_shared |= len(graph.readers(x)) > 1
        at = int(len(eqn.invars) == 2 and graph.constant(eqn.invars[0]) is not None)
        if not is_shared and (factor := _factor(graph, eqn, at)):
            scale *= factor
        elif not layouts.is_view(eqn) or dtype_of(x).itemsize < dtype_of(eqn.invars[0]).itemsize:
            break
        x, layout = eqn.invars[at], layouts.of_operand(eqn, eqn.invars[at], layout)
    return x, layouts.joined(*layout), scale


def _axes(
    space: Layout, heads: Factors, keys: Factors, of_keys: Any, size: Factors, value_size: Factors
) -> Axes:
    """What keys and values do not vary along belongs to the queries, whose longest axis is time."""
    rest = [layouts.split(axis, keys, of_keys) for axis in space]
    rest = [tuple(f for f in axis if f.is_apart_from(keys)) for axis in rest]
    own = [tuple(f for f in axis if f.is_apart_from(of_keys)) for axis in rest]
    queries = max(reversed(own), key=layouts.size, default=())
    group = [f for axis in own for f in axis if f not in queries]
    shared = [f for axis in rest for f in axis if not f.is_apart_from(of_keys)]
    batch, inner = ([f for f in shared if f.is_within(heads) == wanted] for wanted in (False, True))
    return Axes(*map(layouts.joined, (batch, queries, keys, inner, group, size, value_size)))


def _attend(
    *operands: Array,
    axes: Axes,
    factors: Sequence[Factors],
    weights: Sequence[float],
    truths: Sequence[bool],
    result: Layout,
    result_dtype: Any,
    **keywords: Any,
) -> Array:
    batch, queries, keys, heads, group, size, value_size = axes
    every_head, (query, key, value, *rest) = (*heads, *group), zip(operands, factors, strict=True)
    arrays = [layouts.rearrange(*each, (batch, every_head, queries, keys)) for each in rest]
    biases: list[Any] = arrays[: len(weights)]
    wide = accumulator(keywords["dtype"])
    if weights not in ((), (1,)):
        biases = [sum(w * bias.astype(wide) for w, bias in zip(weights, biases, strict=True))]
    held = [
        x.astype(bool) == truth for x, truth in zip(arrays[len(weights) :], truths, strict=True)
    ]
    y = dot_product_attention(
        layouts.spread(*query, (batch, queries, every_head, size)),
        layouts.spread(*key, (batch, keys, heads, size)),
        layouts.spread(*value, (batch, keys, heads, value_size)),
        biases[0] if biases else None,
        functools.reduce(jnp.logical_and, held) if held else None,
        **keywords,
    )
    order = layouts.joined(batch, queries, every_head, value_size)
    return layouts.spread(y, order, result).astype(result_dtype)
