"""Equinox's recurrent cells."""

from typing import Any

import jax.numpy as jnp

from jax_cudnn_ops.convert._entries import check_network, check_shape, flatten, read
from jax_cudnn_ops.ops.recurrent.weights import GATES, RNNWeights

_NAMES = dict(w_ih="weight_ih", w_hh="weight_hh", b_ih="bias")
_SETTINGS = ("input_size", "hidden_size", "use_bias")  # The arrays imply these.


def rnn_from_equinox(cell: Any) -> RNNWeights:
    """Reads an `equinox.nn.LSTMCell` or `GRUCell`.

    Args:
        cell: the cell, or a dict of its arrays, such as Orbax restores.

    Raises:
        ValueError: if an entry is unknown, quantised, missing or of the wrong shape.

    Examples:
        >>> cell = {"weight_ih": jnp.ones((12, 2)), "weight_hh": jnp.ones((12, 3))}
        >>> jco.convert.rnn_from_equinox(cell).w_ih.shape
        (12, 2)
    """
    op = "rnn_from_equinox"
    entries = {name: value for name, value in flatten(cell).items() if name not in _SETTINGS}
    fix = "Pass an LSTMCell or GRUCell alone and dequantised. Keep any other cell in Equinox."
    arrays = read(op, entries, ("weight_ih", "weight_hh"), ("bias", "bias_n"), fix=fix)
    weights = RNNWeights(arrays["weight_ih"], arrays["weight_hh"], arrays.get("bias"))
    hidden = check_network(op, weights, lambda field, *_: _NAMES[field]).hidden
    if "bias_n" not in arrays:
        return weights
    check_shape(op, "weight_hh beside bias_n", weights.w_hh, (GATES["gru"] * hidden, hidden))
    check_shape(op, "bias_n", arrays["bias_n"], (hidden,))
    return weights._replace(b_hh=jnp.pad(arrays["bias_n"], (2 * hidden, 0)))
