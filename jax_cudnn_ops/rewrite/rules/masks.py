"""Takes a mask apart into the conditions that it joins, each as small as it was made."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import CAST, Atom, Graph, dtype_of
from jax_cudnn_ops.rewrite.layouts import Factors, Layout

# For a comparison that is wanted true or false, which operand is then at least the other.
_LATER = {("ge", True): 0, ("le", True): 1, ("lt", False): 0, ("gt", False): 1}


class Condition(NamedTuple):
    """It holds where the truth of `array` is `wanted`."""

    array: Atom
    factors: Factors
    wanted: bool
    order: tuple[Factors | None, Factors | None] | None = None  # If it says `first >= second`.


def conditions(
    graph: Graph, x: Atom, layout: Layout, wanted: bool, is_shared: bool = False
) -> Iterator[Condition]:
    """Those that all hold where the truth of `x` is `wanted`."""
    value, eqn = graph.constant(x), graph.maker(x)
    if value is not None and bool(value) == wanted:
        return
    if eqn is None:
        yield Condition(x, layouts.joined(*layout), wanted)
        return
    name, constants = eqn.primitive.name, list(map(graph.constant, eqn.invars))
    is_boolean = all(dtype_of(a) == jnp.bool_ for a in eqn.invars[:1])
    parts, is_shared = [], is_shared or len(graph.readers(x)) > 1
    if layouts.is_view(eqn):
        parts = [(0, wanted)]
    elif is_shared and not graph.is_fixed(x):
        pass  # XLA would compute it anyway.
    elif (name == CAST and is_boolean) or (name == "ne" and constants[1] == 0):
        parts = [(0, wanted)]
    elif (name == "not" and is_boolean) or (name == "eq" and constants[1] == 0):
        parts = [(0, not wanted)]
    elif name == ("and" if wanted else "or") and is_boolean:
        parts = [(0, wanted), (1, wanted)]
    elif name == "select_n" and constants[1:] in ([0, 1], [1, 0]):
        parts = [(0, wanted == bool(constants[2]))]
    for at, truth in parts:
        part = eqn.invars[at]
        yield from conditions(graph, part, layouts.of_operand(eqn, part, layout), truth, is_shared)
    if not parts:
        order = None
        if (later := _LATER.get((name, wanted))) is not None:
            indices = [_index(graph, a, layouts.of_operand(eqn, a, layout)) for a in eqn.invars]
            order = indices[later], indices[1 - later]
        yield Condition(x, layouts.joined(*layout), wanted, order)


def _index(graph: Graph, x: Atom, layout: Layout) -> Factors | None:
    """The factors that `x` counts along from zero, if it does."""
    eqn = graph.maker(x)
    if eqn is None or not jnp.issubdtype(dtype_of(x), jnp.integer):
        return None
    if eqn.primitive.name == "iota":
        return layout[eqn.params["dimension"]] if dtype_of(x).itemsize >= 4 else None
    if layouts.is_view(eqn) or (eqn.primitive.name == "add" and graph.constant(eqn.invars[1]) == 0):
        return _index(graph, eqn.invars[0], layouts.of_operand(eqn, eqn.invars[0], layout))
    return None
