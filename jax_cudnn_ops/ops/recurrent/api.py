"""LSTM, GRU and plain recurrent networks: the public functions, and their arguments."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn_ops.core import (
    FLOAT64,
    FLOATS,
    Backend,
    BatchAxes,
    BatchOp,
    Implementation,
    arguments,
    choose,
    sharding,
)
from jax_cudnn_ops.ops.recurrent import cudnn, native, reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.stack import Stack
from jax_cudnn_ops.ops.recurrent.weights import Layer, LSTMState, Network
from jax_cudnn_ops.runtime import device

BACKENDS = (
    Backend("native", native.layer, native.unsupported, native.slower),
    Backend("cudnn", cudnn.layer, cudnn.unsupported, cudnn.slower),
)
_layer = BatchOp("recurrent_layer", reference.layer, BACKENDS)
_BATCH_AXES = BatchAxes((1, 1, None, 0, 1), 1)  # The operands: x, state, weights, lengths, resets.
_UNROLL = 8  # Saves launches where `"auto"` takes the scan on a GPU.


def lstm(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: LSTMState | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    cell_clip: float | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, LSTMState]:
    """Runs a stack of LSTM layers, as `torch.nn.LSTM` does.

    Args:
        x: `(B, T, F)`, or `(T, F)` without a batch.
        weights: for each layer an `RNNWeights`, or a `(forward, backward)` pair. See `init_rnn`.
        state: the initial state, by default zero. Without a batch it has no `B` axis either.
            `c` adds up over the steps, so with 16-bit data it is float32. It comes back so, unless
            it was passed in another dtype.
        lengths: `(B,)` integers, clamped to `[0, T]`. Past its length a row's input is ignored and
            its output is zero. A row of length 0 returns its initial state.
        resets: `(B, T)` booleans, for one direction only. The state is zeroed before those steps.
        time_major: whether `x`, `resets` and the output have `T` before `B`.
        reverse: for one direction only. Each row runs from its last live step to its first, and
            the output stays in the order of `x`.
        dropout_rate: for the input of every layer but the first.
        key: the random key for dropout.
        cell_clip: keeps `c`, the initial one too, within this distance of zero.
        dtype: of the products and the output. A state that is passed then comes back in its own
            dtype. By default `x`, the weights and `h` promote.
        precision: `"highest"` keeps float32 products out of TF32.

    Returns:
        The last layer's outputs, `(B, T, directions * output)`, and the final `LSTMState`.

    Examples:
        >>> weights = jco.init_rnn(jax.random.key(0), "lstm", 8, 16, bidirectional=True)
        >>> y, state = jco.lstm(jnp.ones((2, 5, 8)), weights, lengths=[5, 3])
        >>> y.shape, state.h.shape
        ((2, 5, 32), (2, 2, 16))
    """
    if state is not None and not isinstance(state, LSTMState):
        raise TypeError(
            f"lstm: state must be an LSTMState, got {type(state).__name__}. Flax puts c first and "
            "PyTorch h, so name them: LSTMState(h=..., c=...)."
        )
    clip = None if cell_clip is None else arguments.number("lstm", "cell_clip", cell_clip)
    if clip is not None and not clip > 0:
        raise ValueError(
            f"lstm: cell_clip must be positive, got {clip}. Pass None for no clipping."
        )
    cell = Cell("lstm", arguments.precision("lstm", precision), None if clip == math.inf else clip)
    given = lengths, resets, time_major, reverse, dropout_rate, key, dtype, implementation
    y, last = _run("lstm", cell, x, weights, state, *given)
    return y, LSTMState(*last)


def gru(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of GRU layers, as `torch.nn.GRU` does: the reset gate scales `W h + b_hn`.

    The arguments are those of `lstm`, but the state is the array `h` alone. Its dtype follows
    the rule for `c`.

    Examples:
        >>> y, h = jco.gru(jnp.ones((5, 8)), jco.init_rnn(jax.random.key(0), "gru", 8, 16))
        >>> y.shape, h.shape
        ((5, 16), (1, 16))
    """
    cell = Cell("gru", arguments.precision("gru", precision))
    given = lengths, resets, time_major, reverse, dropout_rate, key, dtype, implementation
    y, last = _run("gru", cell, x, weights, state, *given)
    return y, last.h


def rnn(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    reverse: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of plain recurrent layers, as `torch.nn.RNN` does.

    `activation` is `"tanh"` or `"relu"`. The other arguments and the results are those of `gru`,
    but the dtype of `h` follows the rule for an LSTM's `h`.

    Examples:
        >>> weights = jco.init_rnn(jax.random.key(0), "rnn", 8, 16, num_layers=3)
        >>> y, h = jco.rnn(jnp.ones((2, 5, 8)), weights, activation="relu")
        >>> y.shape, h.shape
        ((2, 5, 16), (3, 2, 16))
    """
    kind = arguments.choice("rnn", "activation", activation, ("tanh", "relu"))
    cell = Cell(kind, arguments.precision("rnn", precision))
    given = lengths, resets, time_major, reverse, dropout_rate, key, dtype, implementation
    y, last = _run("rnn", cell, x, weights, state, *given)
    return y, last.h


def _run(
    op: str,
    cell: Cell,
    x: Any,
    weights: Any,
    state: Any,
    lengths: Any,
    resets: Any,
    time_major: bool,
    reverse: bool,
    dropout_rate: Any,
    key: Any,
    dtype: Any,
    implementation: str | None,
) -> tuple[Array, State]:
    x = arguments.real(op, "x", x)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"{op}: x must have shape (batch, steps, features) or (steps, features), "
            f"got {x.shape}. Reshape it, or use jax.vmap for more batch axes."
        )
    time_major = arguments.flag(op, "time_major", time_major)
    batch_axis = None if x.ndim == 2 else int(time_major)
    batch = () if batch_axis is None else (x.shape[batch_axis],)
    steps = x.shape[1 if batch_axis == 0 else 0]
    network = Network.parse(op, op, weights, x.shape[-1])
    state = None if state is None else _check_state(op, state, network, batch)
    lengths = None if lengths is None else _check_lengths(op, lengths, batch, steps)
    resets = None if resets is None else _check_resets(op, resets, x, network)
    reverse = _check_reverse(op, reverse, network)
    rate, key = _check_dropout(op, dropout_rate, key)
    keeps_dtype: tuple[Any, ...]
    if dtype is None:
        keeps_dtype, dtype = (cell.memory,), _promote(cell, x, network, state)
    else:
        keeps_dtype, dtype = State._fields, arguments.dtype(op, dtype, FLOATS)
    case = cell, network, dtype, resets, steps, math.prod(batch)
    context = choose(op, implementation, BACKENDS, [x, network.layers[0][0].w_hh], *case)
    is_left_to_xla = context.backend == "xla" and context.options.implementation == "auto"
    if is_left_to_xla and device.target().compute_capability and isinstance(x.size, int):
        cell = dataclasses.replace(cell, unroll=_UNROLL)

    sizes: Any = network.output, network.hidden if op == "lstm" else None
    layer = functools.partial(_layer, context=context, axes=_BATCH_AXES, cell=cell)
    stack = Stack(cell, State(*sizes), batch_axis, reverse, rate, keeps_dtype, layer)
    layers = [list(map(network.complete, directions)) for directions in network.layers]
    operands = *jax.tree.map(lambda a: a.astype(dtype), (x, layers)), state, lengths, resets, key
    result_axes = batch_axis or 0, jax.tree.map(lambda _: 1, stack.state_sizes)
    return sharding.keep_batch_sharded(stack, operands, (x, batch_axis), result_axes)


def _promote(cell: Cell, x: Array, network: Network, state: Any) -> np.dtype:
    # A memory in float32 must not make 16-bit data wider.
    if state and cell.memory and getattr(state, cell.memory).dtype != FLOAT64:
        state = state._replace(**{cell.memory: None})
    return arguments.inexact_dtype(jnp.result_type(*jax.tree.leaves((x, network.layers, state))))


def _check_state(op: str, state: Any, network: Network, batch: tuple[int, ...]) -> State:
    named = {"state.h": state.h, "state.c": state.c} if op == "lstm" else {"state": state}
    arrays = [arguments.real(op, *pair) for pair in named.items()]
    for name, array, size in zip(named, arrays, (network.output, network.hidden), strict=False):
        shape = (len(network.layers) * network.directions, *batch, size)
        if array.shape != shape:
            raise ValueError(
                f"{op}: {name} must have shape {shape}, got {array.shape}. "
                "Its first axis is layers * directions, even for one layer."
            )
    return State(*arrays)


def _check_lengths(op: str, value: Any, batch: tuple[int, ...], steps: int) -> Array:
    lengths = arguments.integers(op, "lengths", value, most=steps)
    if lengths.shape != batch:
        raise ValueError(
            f"{op}: lengths must have shape {batch}, got {lengths.shape}. "
            "Pass one for each row, and check time_major."
        )
    return lengths


def _check_resets(op: str, value: Any, x: Array, network: Network) -> Array:
    resets = arguments.mask(op, "resets", value)
    if resets.shape != x.shape[:-1]:
        raise ValueError(
            f"{op}: resets must have shape {x.shape[:-1]} to match x {x.shape}, "
            f"got {resets.shape}. Pass one flag for each step of each row."
        )
    if network.directions == 2:
        raise ValueError(
            f"{op}: resets must go with one direction, got bidirectional weights. "
            "Split the sequences, and pass lengths."
        )
    return resets


def _check_reverse(op: str, value: Any, network: Network) -> bool:
    reverse = arguments.flag(op, "reverse", value)
    if reverse and network.directions == 2:
        raise ValueError(
            f"{op}: reverse must go with one direction, got bidirectional weights. "
            "Leave it out: the second of each pair already runs backwards."
        )
    return reverse


def _check_dropout(op: str, value: Any, key: Any) -> tuple[float, Array | None]:
    """Returns the rate, and the key if there is dropout."""
    rate = arguments.bounded(op, "dropout_rate", value, most=1)
    if rate and key is None:
        raise ValueError(
            f"{op}: dropout_rate must come with a key, got {rate} and none. "
            "Pass key=jax.random.key(...), or dropout_rate=0.0 for inference."
        )
    return rate, arguments.key(op, key) if rate else None
