"""What a step saves for its gradient: the fewest bytes from which the rest comes cheaply."""

from collections.abc import Sequence

import numpy as np
import scipy

from jax_cudnn_ops.ops.scan.graph import (
    Equation,
    Graph,
    Kind,
    Value,
    ancestors,
    count_terms,
    is_cheap,
    is_thin,
)
from jax_cudnn_ops.ops.scan.loop import count_bytes
from jax_cudnn_ops.ops.scan.operations import REDUCTIONS
from jax_cudnn_ops.ops.scan.scalars import SHORT_PRODUCT

_ENDLESS = 2**30


def _can_repeat(equation: Equation, state_size: int) -> bool:
    if equation.name == "dot_general":
        return count_terms(equation.eqn) <= SHORT_PRODUCT or is_thin(equation.eqn, state_size)
    return equation.name in REDUCTIONS or is_cheap(equation.eqn)


def to_save(graph: Graph, needed: Sequence[Value]) -> list[Value]:
    """A minimum cut before the `needed` values. Of several, it is that with the least to repeat."""
    made = (y for equation in ancestors(needed) for y in equation.results)
    values = [x for x in (*graph.carry, *graph.xs, *made) if x.kind > Kind.FIXED]
    # A value is an edge from vertex `2 n` to `2 n + 1`.
    start = {x: 2 * n for n, x in enumerate(values)}
    source, sink = 2 * len(values), 2 * len(values) + 1
    edges = {(start[x] + 1, sink): _ENDLESS for x in needed if x in start}
    if not edges:
        return []
    most = max(1, *(count_bytes([x]) for x in values))
    for x in values:
        # Rounding down, so that the parts of an array never cost more than the whole.
        size = max(1, 2**14 * count_bytes([x]) // most)
        edges[start[x], start[x] + 1] = size if x in graph.xs else 2 * size  # Those are only read.
        if x.maker and _can_repeat(x.maker, graph.state_size):
            edges |= {(start[each] + 1, start[x]): _ENDLESS for each in x.operands if each in start}
        else:
            edges[source, start[x]] = _ENDLESS

    sparse = scipy.sparse  # Loaded only now, since that takes a while.
    capacities, ends = np.int32(list(edges.values())), np.int32(list(edges)).T
    network = sparse.csr_array((capacities, ends), shape=(sink + 1, sink + 1))
    spare = network - sparse.csgraph.maximum_flow(network, source, sink).flow
    behind = set(sparse.csgraph.breadth_first_order((spare > 0).T, sink, return_predecessors=False))
    cut = (x for x in values if start[x] not in behind and start[x] + 1 in behind)
    return [x for x in cut if x not in graph.xs]
