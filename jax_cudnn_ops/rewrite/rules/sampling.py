"""Reads a call of `jax.scipy.ndimage.map_coordinates`, mapped or not, as `grid_sample`.

The space is that of a gather's result, with the image's own axes as further factors.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.scipy.ndimage import map_coordinates

from jax_cudnn_ops.core import FLOATS, Shape, UnsupportedError
from jax_cudnn_ops.ops.sampling.api import sample_pixels
from jax_cudnn_ops.rewrite import digests, layouts, matches
from jax_cudnn_ops.rewrite.graph import (
    CAST,
    VIEWS,
    Atom,
    Graph,
    dtype_of,
    find,
    inner_jaxpr,
    require,
    shape_of,
)
from jax_cudnn_ops.rewrite.layouts import Layout
from jax_cudnn_ops.rewrite.matches import Match, NearMiss

_OP = "grid_sample"
_ROUNDINGS = ("floor", "round")


def match(graph: Graph, call: JaxprEqn) -> Match:
    require(call.params["name"] == "_map_coordinates")
    body = inner_jaxpr(call.params["jaxpr"])
    if matches.is_differentiated(call) and (len(call.outvars) > 1 or not _is_known(body)):
        raise NearMiss(_OP, matches.TOO_LATE, *call.invars[:1])
    require(_is_known(body) and len(call.outvars) == 1)
    return Match(_OP, call.invars, call.outvars, _sample, dict(body=body))


def _is_known(body: Jaxpr) -> bool:
    """Whether it is JAX's function, of which `vmap` changes only the layouts."""
    return body.debug_info.func_src_info == _known((2,), 0, "nearest")[0]


@digests.cached
def _known(sizes: Shape, order: int, mode: str) -> tuple[str, str]:
    x, places = jax.ShapeDtypeStruct(sizes, "f"), [jax.ShapeDtypeStruct((2,), "f")] * len(sizes)
    (call,) = digests.traced(lambda x, at: map_coordinates(x, at, order, mode), x, places).eqns
    body = inner_jaxpr(call.params["jaxpr"])
    return body.debug_info.func_src_info, _outline(Graph(body))


def _outline(graph: Graph) -> str:
    """A digest without the layouts."""
    operands = [graph.source.invars[0], *_coordinates(graph)]
    options: Any = dict(ignored={*VIEWS, CAST}, bare={"concatenate", "gather"})
    return digests.digest(graph, operands, graph.source.outvars, **options)


def _coordinates(graph: Graph) -> list[Atom]:
    return [eqn.invars[0] for eqn in graph.eqns if eqn.primitive.name in _ROUNDINGS]


def _sample(*operands: Array, body: Jaxpr) -> Array:
    graph = Graph(body)
    gather = find("gather", graph.eqns)
    numbers, image = gather.params["dimension_numbers"], gather.invars[0]
    sizes = tuple(shape_of(image)[axis] for axis in numbers.start_index_map)
    dtypes = {dtype_of(x) for x in _coordinates(graph)}
    if (
        not {dtype_of(image), *dtypes} <= set(FLOATS)
        or min((d.itemsize for d in dtypes), default=0) < 4
    ):
        raise UnsupportedError("ours takes floats, with 32 bits or more for coordinates")
    outline, settings = _outline(graph), itertools.product((1, 0), ("constant", "nearest"))
    found = next((s for s in settings if _known(sizes, *s)[1] == outline), None)
    if found is None or len(sizes) == 1:
        raise UnsupportedError('ours takes 2 or 3 axes, with zeros outside or the mode "nearest"')
    order, mode = found

    space = layouts.dense(shape_of(gather.outvars[0]))
    pixels = layouts.dense(sizes, layouts.size(*space))
    rows, bands = layouts.drop(space, numbers.offset_dims), layouts.pick(space, numbers.offset_dims)
    batch = layouts.pick(rows, numbers.start_indices_batching_dims)
    named = (*numbers.start_index_map, *numbers.operand_batching_dims)
    known, free = dict(zip(named, (*pixels, *batch), strict=True)), iter(bands)
    of_image = [known[i] if i in known else next(free) for i in range(len(shape_of(image)))]
    own = layouts.drop(rows, numbers.start_indices_batching_dims)
    *outer, inner = own or [()]
    points = (*[()] * (len(sizes) - 2), layouts.joined(*outer), inner)
    items, channels = layouts.joined(*batch), layouts.joined(*bands)

    result = _forward(graph, gather.outvars[0], space)
    of_places = _backward(graph, gather, rows)
    prefix = graph.extract(body.invars, [image, *of_places])
    x, *places = jax.core.eval_jaxpr(prefix, [], *operands)
    x = layouts.spread(x, layouts.joined(*of_image), (items, *pixels, channels))
    places = [
        layouts.spread(_nearer(each, n, order, mode), layouts.joined(*layout), (items, *points))
        for each, layout, n in zip(places, of_places.values(), sizes, strict=True)
    ]
    y = sample_pixels(x, jnp.stack(places[::-1], -1), "bilinear" if order else "nearest")
    return layouts.spread(y, layouts.joined(items, *points, channels), result).astype(x.dtype)


def _nearer(places: Array, size: int, order: int, mode: str) -> Array:
    """JAX rounds halves away from zero, and at the first pixel takes the slope inside."""
    places = places if order else lax.round(places)
    if mode == "constant":
        return places
    return jnp.where(places < 0, 0, jnp.where(places >= size - 1, size - 1, places))


def _forward(graph: Graph, y: Atom, layout: Layout) -> Layout:
    """The layout of the call's result."""
    while eqn := graph.readers(y)[0]:
        y, layout = eqn.outvars[0], layouts.of_result(eqn, layout)
    return layout


def _backward(graph: Graph, gather: JaxprEqn, rows: Layout) -> dict[Atom, Layout]:
    """The coordinates, in the order of the image's axes, with their layouts."""
    found: dict[Atom, Layout] = {}
    todo: list[tuple[Atom, Layout]] = [(gather.invars[1], (*rows, ()))]
    for x, layout in todo:  # It grows meanwhile.
        if (eqn := graph.maker(x)) and not graph.is_fixed(x):
            pairs: Sequence[Any] = [(a, layouts.of_operand(eqn, a, layout)) for a in eqn.invars]
            if eqn.primitive.name in _ROUNDINGS:
                found.update(pairs)
            else:
                todo += pairs
    return {x: found[x] for x in _coordinates(graph)}
