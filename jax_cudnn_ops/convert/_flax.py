"""Flax's recurrent cells, in Linen and NNX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.convert._entries import check_network, check_shape, flatten, read
from jax_cudnn_ops.ops.recurrent.weights import RNNWeights

# The names of a cell's dense layers on the input and on the state, gate by gate.
_LAYOUTS = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),
    (("ir", "iz", "in"), ("hr", "hz", "hn")),
    (("ir", "iz", "in_"), ("hr", "hz", "hn")),
    (("dense_i",), ("dense_h",)),
    (("i",), ("h",)),
)
_RANDOM_STATE = re.compile(r"rngs\.(\w+\.)?(key|count)")  # It only draws the first carry.


def rnn_from_flax(cell: Any) -> RNNWeights:
    """Reads a Flax `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

    Args:
        cell: an NNX cell, a bound Linen cell, or the parameters of either. They may be boxed by
            `with_partitioning`, or restored by Orbax or msgpack with no target.

    Raises:
        ValueError: if an entry is unknown, quantised, missing or of the wrong shape.

    Examples:
        >>> dense = {"kernel": jnp.ones((3, 3))}
        >>> jco.convert.rnn_from_flax({"params": {"i": dense, "h": dense}}).w_hh.shape
        (3, 3)
    """
    op = "rnn_from_flax"
    _check_options(op, cell)
    if hasattr(cell, "is_initializing"):
        cell = cell.variables
    root = "params." if isinstance(cell, Mapping) and "params" in cell else ""
    entries = {k: v for k, v in flatten(cell).items() if not _RANDOM_STATE.fullmatch(k)}

    def keys(denses: Sequence[str], leaf: str) -> list[str]:
        return [f"{root}{dense}.{leaf}" for dense in denses]

    on_x, on_h = max(_LAYOUTS, key=lambda x: len(entries.keys() & keys(x[0] + x[1], "kernel")))
    fix = "Pass one of Flax's own cells, alone and dequantised. Keep any other cell in Flax."
    arrays = read(op, entries, keys(on_x + on_h, "kernel"), keys(on_x + on_h, "bias"), fix=fix)

    def join(denses: Sequence[str]) -> tuple[Array, Array | None]:
        kernels, biases = keys(denses, "kernel"), keys(denses, "bias")
        shape = (*arrays[kernels[0]].shape, 0, 0)[:2]
        for name in kernels:
            check_shape(op, name, arrays[name], shape)
        matrix = jnp.concatenate([arrays[name] for name in kernels], 1).T
        if not (given := [name for name in biases if name in arrays]):
            return matrix, None
        for name in given:
            check_shape(op, name, arrays[name], shape[1:])
        zeros = jnp.zeros_like(arrays[given[0]])
        return matrix, jnp.concatenate([arrays.get(name, zeros) for name in biases])

    (w_ih, b_ih), (w_hh, b_hh) = join(on_x), join(on_h)
    weights = RNNWeights(w_ih, w_hh, b_ih, b_hh)
    check_network(
        op, weights, lambda field, *_: f"{field}, from {on_h if 'hh' in field else on_x},"
    )
    return weights


def _check_options(op: str, cell: Any) -> None:
    is_simple = hasattr(cell, "residual")
    allowed: dict[str, list[Any]] = {
        "gate_fn": [jax.nn.sigmoid],
        "activation_fn": [jnp.tanh, jax.nn.tanh, *[jax.nn.relu] * is_simple],
        "residual": [False],
    }
    for name, values in allowed.items():
        if getattr(cell, name, values[0]) not in values:
            raise ValueError(
                f"{op}: the cell must have Flax's default {name}, got {getattr(cell, name)!r}. "
                "Keep this cell in Flax: no op here computes it."
            )
