"""Reads `jax.experimental.rnn.lstm`, which is Keras's float32 LSTM on a GPU, as our own."""

import math
from typing import Any

from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.ops.recurrent.api import lstm
from jax_cudnn_ops.ops.recurrent.weights import LSTMState, RNNWeights
from jax_cudnn_ops.rewrite.graph import Graph, inner_jaxpr, require
from jax_cudnn_ops.rewrite.matches import Match, NearMiss


def match(graph: Graph, eqn: JaxprEqn) -> Match:
    """That function is a custom derivative around one call of cuDNN."""
    inner = inner_jaxpr(eqn.params["call_jaxpr"])
    require([each.primitive.name for each in inner.eqns] == ["rnn_fwd"])
    (call,) = inner.eqns
    require([*call.invars, *call.outvars[:3]] == [*inner.invars, *inner.outvars])
    params = dict(call.params)
    if params.pop("dropout"):
        raise NearMiss("lstm", "cuDNN draws its dropout mask", *eqn.invars[:1])
    return Match("lstm", eqn.invars, eqn.outvars, _lstm, params)


def _lstm(
    x: Array,
    h: Array,
    c: Array,
    packed: Array,
    lengths: Array,
    *,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bidirectional: bool,
    cudnn_allow_tf32: bool,
) -> tuple[Array, Array, Array | None]:
    directions, gates = 1 + bidirectional, 4 * hidden_size
    widths = [input_size] * directions + [directions * hidden_size] * directions * (num_layers - 1)
    # One vector holds the matrices of each layer and direction, and then their biases.
    shapes: list[Any] = [(gates, size) for width in widths for size in (width, hidden_size)]
    shapes += [(gates,)] * len(shapes)
    arrays = list(map(lax.reshape, lax.split(packed, list(map(math.prod, shapes))), shapes))
    matrices, biases = arrays[: 2 * len(widths)], arrays[2 * len(widths) :]
    each = list(map(RNNWeights, matrices[::2], matrices[1::2], biases[::2], biases[1::2]))
    layers: Any = list(zip(each[::2], each[1::2], strict=True)) if bidirectional else each
    precision = "default" if cudnn_allow_tf32 else "highest"
    y, last = lstm(x, layers, LSTMState(h, c), lengths=lengths, precision=precision)
    return y, last.h, last.c
