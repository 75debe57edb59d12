"""The additions and the activation after an op, which its kernel can apply on the way out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import FLOATS
from jax_cudnn_ops.rewrite import digests, layouts, matches
from jax_cudnn_ops.rewrite.graph import VIEWS, Graph, Mismatch, dtype_of, shape_of
from jax_cudnn_ops.rewrite.layouts import Factors, Layout, Origin

_AS_NAMED = "relu relu6 leaky_relu elu sigmoid hard_sigmoid silu hard_swish mish gelu softplus"
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jax.nn, name) for name in _AS_NAMED.split()},
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "tanh": jnp.tanh,
}
_LONGEST = 16  # Equations in an activation.


class Epilogue(NamedTuple):
    """`result` is `activation(y * scale + addends)`, in this layout."""

    result: Var
    layout: Layout
    addends: tuple[Origin, ...] = ()
    activation: str | None = None
    scale: Origin | None = None

    def with_scale(self, graph: Graph, *choices: Factors) -> "Epilogue":
        """Takes in an array by which `y` is multiplied, if it runs through one of `choices`."""
        end, scale = self._next(graph, "mul", choices)
        return end._replace(scale=scale)

    def with_addend(self, graph: Graph, *choices: Factors) -> "Epilogue":
        """The same for one that is added next."""
        end, addend = self._next(graph, "add", choices)
        return end._replace(addends=(*self.addends, addend)) if addend else self

    def with_bias_and_residual(self, graph: Graph, bands: Factors) -> "Epilogue":
        """Takes in either or both, in either order."""
        whole = layouts.union(*self.layout)
        end = self.with_addend(graph, bands, whole)
        if not end.addends:
            return end
        has_bias = layouts.union(end.addends[0].factors) == bands
        return end.with_addend(graph, whole if has_bias else bands)

    def with_views(self, graph: Graph) -> "Epilogue":
        """Goes on through reshapes and transpositions."""
        y, layout = self.result, self.layout
        while (view := graph.only_reader(y, *VIEWS)) and layouts.is_view(view):
            if not layouts.keeps_size(view, y) or _mixes_axes(view):
                break
            try:
                y, layout = view.outvars[0], layouts.of_result(view, layout)
            except Mismatch:
                break
        return self._replace(result=y, layout=layout)

    def with_activation(self, graph: Graph) -> "Epilogue":
        """`maximum(y, 0)` is none, because its gradient at zero is not that of a relu."""
        y, layout, *_ = self.with_views(graph)
        for eqn in reversed(_functions_of(graph, y) if dtype_of(y) in FLOATS else []):
            region = graph.between([y], eqn.outvars)
            if not (graph.is_read_outside(y, region) or matches.leaks(graph, region, eqn.outvars)):
                digest = digests.digest(graph, [y], eqn.outvars)
                if name := _known(dtype_of(y)).get(digest):
                    return self._replace(result=eqn.outvars[0], layout=layout, activation=name)
        return self

    def _next(
        self, graph: Graph, name: str, choices: Sequence[Factors]
    ) -> tuple["Epilogue", Origin | None]:
        y, layout, *_ = self.with_views(graph)
        eqn = graph.only_reader(y, name)
        others = [x for x in eqn.invars if x is not y] if eqn else []
        if not eqn or not others or not layouts.keeps_size(eqn, y):
            return self, None
        other = layouts.origin(graph, others[0], layouts.of_operand(eqn, others[0], layout))
        if layouts.union(other.factors) not in map(layouts.union, choices):
            return self, None
        return self._replace(result=eqn.outvars[0], layout=layout), other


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
