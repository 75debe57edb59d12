"""Reads `optax.ctc_loss`, and Keras's copy of it, as our own.

The functions themselves are the patterns: each is traced on the same shapes, and compared.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn

from jax_cudnn_ops.core import accumulator, functions, sources
from jax_cudnn_ops.ops.ctc.api import ctc_loss
from jax_cudnn_ops.rewrite import digests, layouts, matches
from jax_cudnn_ops.rewrite.graph import (
    CAST,
    VIEWS,
    Atom,
    Graph,
    Mismatch,
    dtype_of,
    find,
    require,
    shape_of,
)
from jax_cudnn_ops.rewrite.matches import Match, NearMiss

_OP = "ctc_loss"
_UNKNOWN = "it is mapped, has NumPy arrays for labels or paddings, or is not the usual recursion"
_LARGEST_LOSS = 5e4  # Their recursion takes -1e5 for the logarithm of zero.
_ENDING = {*VIEWS, CAST, "concatenate", "custom_jvp_call", "dot_general", "dynamic_slice"}
_ENDING |= {"max", "min", "neg", "scatter", "slice"}


class Parts(NamedTuple):
    operands: list[Atom]  # In Optax's order.
    blank: int
    results: list[Atom]  # Each may be the losses.


def match(graph: Graph, scan: JaxprEqn) -> Match:
    try:
        parts = _parts(graph, scan)
        types = tuple(functions.type_of(x.aval) for x in parts.operands)
        for library in filter(sys.modules.get, _FUNCTIONS):
            digest, plain = _known(library, types, parts.blank)
            for y in parts.results:
                if digests.digest(graph, parts.operands, [y]) == digest:
                    params = dict(plain=plain, blank=parts.blank, spells_blank=library == "keras")
                    return Match(_OP, parts.operands, [y], _loss, params)
        raise Mismatch
    except Mismatch:
        if not sources.is_within(scan.source_info, _OP):
            raise
    is_late = matches.is_differentiated(scan)
    raise NearMiss(_OP, matches.TOO_LATE if is_late else _UNKNOWN)


def _parts(graph: Graph, scan: JaxprEqn) -> Parts:
    """A guess from the loop's surroundings, which the digest then confirms."""
    require(len(scan.invars) >= 6 and len(scan.outvars) == 4)
    emissions, of_blank, paddings = scan.invars[-3:]
    require([len(shape_of(x)) for x in (emissions, of_blank, paddings)] == [3, 3, 2])
    blank = find("slice", graph.before(of_blank, ["transpose"]))
    logits = find(
        "reduce_max", graph.before(blank.invars[0], {*VIEWS, "max", "stop_gradient", "sub"})
    )
    one_hot = find("dot_general", graph.before(emissions, ["transpose"])).invars
    labels = find("eq", (e for x in one_hot for e in graph.before(x, [CAST]))).invars[0]
    while view := graph.maker(labels, "broadcast_in_dim"):
        labels = view.invars[0]
        if len(shape_of(labels)) == 2:
            break
    ending = list(graph.after(scan.outvars[2], _ENDING))
    ends = find("dot_general", ending).invars[1]
    count = find("reduce_sum", graph.before(ends, {*VIEWS, CAST, "eq", "sub"}))
    frames = find("transpose", graph.before(paddings, ()))
    operands = [logits.invars[0], frames.invars[0], labels, count.invars[0]]
    results = [y for eqn in ending for y in eqn.outvars if len(shape_of(y)) == 1]
    require(all(layouts.dense(shape_of(x)) for x in operands))
    require([len(shape_of(x)) for x in operands] == [3, 2, 2, 2])
    return Parts(operands, blank.params["start_indices"][2], results[::-1])


def _of_optax(logits: Any, frames: Any, labels: Any, paddings: Any, blank: int) -> Graph:
    def f(*operands: Array) -> Array:
        return sys.modules["optax"].ctc_loss(*operands, blank_id=blank)

    return digests.traced(f, logits, frames, labels, paddings)


def _of_keras(logits: Any, frames: Any, labels: Any, paddings: Any, blank: int) -> Graph:
    keras, lengths = sys.modules["keras"], jax.ShapeDtypeStruct(labels.shape[:1], "int32")
    require(keras.backend.backend() == "jax")
    return digests.traced(
        lambda *a: keras.ops.ctc_loss(*a, blank), labels, logits, lengths, lengths
    )


_FUNCTIONS: dict[str, Callable[..., Graph]] = {"optax": _of_optax, "keras": _of_keras}


@digests.cached
def _known(library: str, types: Any, blank: int) -> tuple[str, Jaxpr | None]:
    try:
        graph = _FUNCTIONS[library](*types, blank)
        operands, results = _parts(graph, find("scan", graph.eqns)).operands, graph.source.outvars
        require([functions.type_of(x.aval) for x in operands] == list(types))
    except (Mismatch, ValueError):  # Its library has changed it.
        return "", None
    return digests.digest(graph, operands, results), graph.extract(operands, results)


def _loss(*operands: Array, plain: Jaxpr, blank: int, spells_blank: bool) -> Array:
    """Where the two would differ in any row, the batch runs on the plain function."""
    logits, frames, labels, paddings = operands
    shift = 0
    if spells_blank:
        logits, labels, shift = _with_a_spare_blank(logits, frames, labels, blank)
    losses = ctc_loss(logits, frames, labels, paddings, blank_id=blank) - shift
    is_usual = jnp.all(losses < _LARGEST_LOSS) & jnp.all(paddings[:, :-1] <= paddings[:, 1:])
    for each in (frames, paddings):
        is_usual &= jnp.all((each.astype("f") == 0) | (each.astype("f") == 1))

    @jax.checkpoint  # Or the usual branch would have to fill its residuals with zeros.
    def unusual(_: Array, *operands: Array) -> Array:
        return jax.core.eval_jaxpr(plain, [], *operands)[0]

    dtype = dtype_of(plain.outvars[0])
    return lax.cond(is_usual, lambda losses, *_: losses, unusual, losses.astype(dtype), *operands)


def _with_a_spare_blank(logits: Array, frames: Array, labels: Array, blank: int) -> Any:
    """Keras passes a label's padding as blanks that count. Those become a copy of that class.

    The copy takes its share of each softmax, by which each row's loss then comes out too high.
    """
    logits, classes = logits.astype(accumulator(logits.dtype)), logits.shape[-1]
    share = jnp.log1p(jax.nn.softmax(logits)[..., blank])
    is_class = (labels >= 0) & (labels < classes)
    labels = jnp.where(labels == blank, classes, jnp.where(is_class, labels, -1))
    extended = jnp.concatenate([logits, logits[..., blank, None]], -1)
    return extended, labels, jnp.where(frames == 0, share, 0).sum(1)
