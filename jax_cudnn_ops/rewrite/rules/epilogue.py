"""The additions and the activation after an op, which its kernel can apply on the way out."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import FLOATS
from jax_cudnn_ops.rewrite import digests, layouts, matches
from jax_cudnn_ops.rewrite.graph import VIEWS, Atom, Graph, Mismatch, dtype_of, shape_of
from jax_cudnn_ops.rewrite.layouts import Factors, Layout

_AS_NAMED = "relu relu6 leaky_relu elu sigmoid hard_sigmoid silu hard_swish mish gelu softplus"
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jax.nn, name) for name in _AS_NAMED.split()},
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "tanh": jnp.tanh,
}
_LONGEST = 16  # Equations in an activation.


class Addend(NamedTuple):
    array: Atom
    factors: Factors


class Epilogue(NamedTuple):
    """`result` is `activation(y + addends)`, in this layout."""

    result: Var
    layout: Layout
    addends: tuple[Addend, ...] = ()
    activation: str | None = None

    def with_addend(self, graph: Graph, *choices: Factors) -> "Epilogue":
        """Takes in an array that is added next, if it runs through one of `choices`."""
        y, layout = _behind_views(graph, self.result, self.layout)
        add = graph.only_reader(y, "add")
        others = [x for x in add.invars if x is not y] if add else []
        if not add or not others or not layouts.keeps_size(add, y):
            return self
        array, factors = others[0], layouts.of_operand(add, others[0], layout)
        addend = Addend(*layouts.origin(graph, array, factors))
        if layouts.union(addend.factors) not in map(layouts.union, choices):
            return self
        return Epilogue(add.outvars[0], layout, (*self.addends, addend))

    def with_activation(self, graph: Graph) -> "Epilogue":
        """`maximum(y, 0)` is none, because its gradient at zero is not that of a relu."""
        y, layout = _behind_views(graph, self.result, self.layout)
        for eqn in reversed(_functions_of(graph, y) if dtype_of(y) in FLOATS else []):
            region = graph.between([y], eqn.outvars)
            if not (graph.is_read_outside(y, region) or matches.leaks(graph, region, eqn.outvars)):
                digest = digests.digest(graph, [y], eqn.outvars)
                if name := _known(dtype_of(y)).get(digest):
                    return Epilogue(eqn.outvars[0], layout, self.addends, name)
        return self


def _behind_views(graph: Graph, y: Var, layout: Layout) -> tuple[Var, Layout]:
    while (view := graph.only_reader(y, *VIEWS)) and layouts.is_view(view):
        if not layouts.keeps_size(view, y) or _mixes_axes(view):
            break
        try:
            y, layout = view.outvars[0], layouts.of_result(view, layout)
        except Mismatch:
            break
    return y, layout


def _mixes_axes(view: JaxprEqn) -> bool:
    before, after = ([n for n in shape_of(x) if n > 1] for x in (*view.invars, *view.outvars))
    return view.primitive.name == "reshape" and before[-1:] != after[-1:]


def _functions_of(graph: Graph, y: Var) -> list[JaxprEqn]:
    """The first equations that read nothing but `y`, and give an array of its shape."""
    values, found = [y], []
    for x in values:  # It grows meanwhile.
        for eqn in graph.after(x, through=()):
            is_unary = all(a in values or graph.constant(a) is not None for a in eqn.invars)
            shapes = [getattr(result.aval, "shape", None) for result in eqn.outvars]
            if is_unary and shapes == [shape_of(y)] and eqn not in found:
                found.append(eqn)
                values += eqn.outvars if len(found) < _LONGEST else []
    return found


@digests.cached
def _known(dtype: Any) -> dict[str, str]:
    x = jax.ShapeDtypeStruct((2,), dtype)
    return {digests.of_whole(digests.traced(f, x)): name for name, f in _ACTIVATIONS.items()}
