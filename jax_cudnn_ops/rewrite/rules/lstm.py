"""Reads `jax.experimental.rnn.lstm`, which is Keras's float32 LSTM on a GPU, as our own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.ops.recurrent.api import lstm
from jax_cudnn_ops.ops.recurrent.weights import LSTMState, RNNWeights


def inner_call(eqn: JaxprEqn) -> JaxprEqn | None:
    """If `eqn` is that function, the call of cuDNN that it wraps."""
    if eqn.primitive.name != "custom_vjp_call":
        return None
    inner = eqn.params["call_jaxpr"].jaxpr
    match inner.eqns:
        case [call] if call.primitive.name == "rnn_fwd":
            ends = map(list, (call.invars, call.outvars[:3], inner.invars, inner.outvars))
            inputs, outputs, *wanted = ends
            return call if [inputs, outputs] == wanted else None
    return None


def _match(
    *_: Any,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    cudnn_allow_tf32: bool,
) -> Callable[..., Any] | None:
    directions, gates = 1 + bidirectional, 4 * hidden_size
    widths = [input_size] * directions + [directions * hidden_size] * directions * (num_layers - 1)
    # One vector holds the matrices of each layer and direction, and then their biases.
    shapes = [(gates, size) for width in widths for size in (width, hidden_size)]
    shapes += [(gates,)] * len(shapes)  # type: ignore[list-item]

    def replacement(x: Array, h: Array, c: Array, packed: Array, lengths: Array) -> Any:
        parts = lax.split(packed, [int(np.prod(shape)) for shape in shapes])
        arrays = list(map(lax.reshape, parts, shapes))
        matrices, biases = arrays[: 2 * len(widths)], arrays[2 * len(widths) :]
        each = list(map(RNNWeights, matrices[::2], matrices[1::2], biases[::2], biases[1::2]))
        layers: Any = list(zip(each[::2], each[1::2], strict=True)) if bidirectional else each
        precision = "default" if cudnn_allow_tf32 else "highest"
        y, last = lstm(x, layers, LSTMState(h, c), lengths=lengths, precision=precision)
        return y, last.h, last.c

    return None if dropout else replacement


RULES = {"rnn_fwd": _match}
