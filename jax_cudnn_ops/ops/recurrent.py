"""LSTM, GRU and plain recurrent networks: their arguments, and all that lies around each layer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, native, sharding
from jax_cudnn_ops.core.dispatch import dispatch
from jax_cudnn_ops.core.dtypes import FLOAT32
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops import recurrent_route
from jax_cudnn_ops.ops.recurrent_scan import Cell, State, Weights, scan
from jax_cudnn_ops.ops.recurrent_weights import Layer, LSTMState, Network

_NO_RESETS = "cuDNN cannot reset a state within a sequence"
_UNROLL = 8


def lstm(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: LSTMState | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    cell_clip: float | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, LSTMState]:
    """Runs a stack of LSTM layers, as `torch.nn.LSTM` does.

    Args:
        x: `(B, T, F)`, or `(T, F)` without a batch.
        weights: for each layer an `RNNWeights`, or a `(forward, backward)` pair. See `init_rnn`.
        state: the initial state, by default zero. Without a batch it has no `B` axis either.
        lengths: `(B,)` integers, clamped to `[0, T]`. Past its length a row's input is ignored and
            its output is zero. A row of length 0 returns its initial state.
        resets: `(B, T)` booleans, for one direction only. The state is zeroed before those steps.
        time_major: whether `x`, `resets` and the output have `T` before `B`.
        dropout_rate: for the input of every layer but the first.
        key: the random key for dropout.
        cell_clip: keeps `c`, the initial one too, within this distance of zero.
        precision: `"highest"` keeps float32 products out of TF32.

    Returns:
        The last layer's outputs, `(B, T, directions * output)`, and the final `LSTMState`.

    Example:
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
    y, last = _run(
        "lstm",
        cell,
        x,
        weights,
        state,
        lengths,
        resets,
        time_major,
        dropout_rate,
        key,
        implementation,
    )
    return y, LSTMState(*last)


def gru(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of GRU layers, as `torch.nn.GRU` does: the reset gate scales `W h + b_hn`.

    The arguments are those of `lstm`, but the state is the array `h` alone.

    Example:
        >>> y, h = jco.gru(jnp.ones((5, 8)), jco.init_rnn(jax.random.key(0), "gru", 8, 16))
        >>> y.shape, h.shape
        ((5, 16), (1, 16))
    """
    cell, start = (
        Cell("gru", arguments.precision("gru", precision)),
        None if state is None else [state],
    )
    y, (h,) = _run(
        "gru",
        cell,
        x,
        weights,
        start,
        lengths,
        resets,
        time_major,
        dropout_rate,
        key,
        implementation,
    )
    return y, h


def rnn(
    x: ArrayLike,
    weights: Sequence[Layer],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    dropout_rate: float = 0.0,
    key: Array | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Runs a stack of plain recurrent layers, as `torch.nn.RNN` does.

    `activation` is `"tanh"` or `"relu"`. The other arguments and the results are those of `gru`.

    Example:
        >>> weights = jco.init_rnn(jax.random.key(0), "rnn", 8, 16, num_layers=3)
        >>> y, h = jco.rnn(jnp.ones((2, 5, 8)), weights, activation="relu")
        >>> y.shape, h.shape
        ((2, 5, 16), (3, 2, 16))
    """
    kind = arguments.choice("rnn", "activation", activation, ("tanh", "relu"))
    cell, start = (
        Cell(kind, arguments.precision("rnn", precision)),
        None if state is None else [state],
    )
    y, (h,) = _run(
        "rnn",
        cell,
        x,
        weights,
        start,
        lengths,
        resets,
        time_major,
        dropout_rate,
        key,
        implementation,
    )
    return y, h


def _run(
    op: str,
    cell: Cell,
    x: Any,
    weights: Any,
    state: Any,
    lengths: Any,
    resets: Any,
    time_major: bool,
    dropout_rate: Any,
    key: Any,
    implementation: str | None,
) -> tuple[Array, State]:
    x = arguments.real(op, "x", x)
    if x.ndim not in (2, 3):
        raise ValueError(
            f"{op}: x must have shape (batch, steps, features) or (steps, features), "
            f"got {x.shape}. Reshape it, or use jax.vmap for more batch axes."
        )
    batch_axis = None if x.ndim == 2 else int(bool(time_major))
    batch = () if batch_axis is None else (x.shape[batch_axis],)
    network = Network.parse(op, op, weights, x.shape[-1])
    state = None if state is None else _check_state(op, state, network, batch)
    lengths = None if lengths is None else _check_lengths(op, lengths, batch)
    resets = None if resets is None else _check_resets(op, resets, x, network)
    rate, key = _check_dropout(op, dropout_rate, key)
    dtype = arguments.inexact_dtype(jnp.result_type(*jax.tree.leaves((x, network.layers, state))))
    unroll = 1

    def objection() -> str | None:
        nonlocal unroll
        reason = _NO_RESETS if resets is not None else _slower_than_a_scan(cell, network, dtype)
        if reason and native.attached_gpu() is not None:
            unroll = _UNROLL
        return reason

    def compute(options: Options) -> tuple[Array, State]:
        if resets is not None and options.implementation != "xla":
            raise UnsupportedError(_NO_RESETS)
        sizes = (network.output, network.hidden) if op == "lstm" else (network.hidden,)
        stack = _Stack(cell, sizes, batch_axis, rate, unroll, options)
        layers = [list(map(network.complete, layer)) for layer in network.layers]
        operands = (
            *jax.tree.map(lambda array: array.astype(dtype), (x, layers, state)),
            lengths,
            resets,
            key,
        )
        result_axes = (batch_axis or 0, (1,) * len(sizes))
        return sharding.keep_batch_sharded(stack, operands, (x, batch_axis), result_axes)

    return dispatch(op, compute, [x, network.layers[0][0].w_hh], implementation, objection)


def _slower_than_a_scan(cell: Cell, network: Network, dtype: Any) -> str | None:
    if dtype == FLOAT32 and cell.gates > 1 and 128 < network.hidden <= 512:
        return "in float32 at this size an unrolled scan is faster"
    return None


@dataclasses.dataclass(frozen=True)
class _Stack:
    """The computation, on checked arguments. Inside, arrays are time-major."""

    cell: Cell
    state_sizes: tuple[int, ...]
    batch_axis: int | None
    dropout_rate: float
    unroll: int
    options: Options

    def __call__(
        self,
        x: Array,
        layers: list[list[Weights]],
        state: State | None,
        lengths: Array | None,
        resets: Array | None,
        key: Array | None,
    ) -> tuple[Array, State]:
        def time_major(array: Array) -> Array:
            return (
                array[:, None]
                if self.batch_axis is None
                else jnp.moveaxis(array, self.batch_axis, 1)
            )

        x, resets = jax.tree.map(time_major, (x, resets))
        (steps, batch, _), directions = x.shape, len(layers[0])
        shapes = [(len(layers), directions, batch, size) for size in self.state_sizes]
        starts = [
            jnp.zeros(shape, x.dtype) if state is None else state[i].reshape(shape)
            for i, shape in enumerate(shapes)
        ]
        if lengths is not None:
            lengths = jnp.clip(lengths.reshape(batch), 0, steps)
            x = _zero_padding(x, lengths)

        ends = []
        for index, layer in enumerate(layers):
            if index and key is not None:
                keep = jax.random.bernoulli(
                    jax.random.fold_in(key, index), 1 - self.dropout_rate, x.shape
                )
                x = jnp.where(keep, x / (1 - self.dropout_rate or 1), 0)
            x, end = self._layer(x, tuple(start[index] for start in starts), layer, lengths, resets)
            ends.append(end)
        last = tuple(map(jnp.concatenate, zip(*ends, strict=True)))
        if self.batch_axis is None:
            return x[:, 0], tuple(s[:, 0] for s in last)
        return jnp.moveaxis(x, 1, self.batch_axis), last

    def _layer(
        self,
        x: Array,
        state: State,
        directions: list[Weights],
        lengths: Array | None,
        resets: Array | None,
    ) -> tuple[Array, State]:
        """Both directions run forward and side by side, the second on reversed rows."""
        xs = jnp.stack([x, _reverse(x, lengths)]) if len(directions) == 2 else x[None]
        weights = tuple(map(jnp.stack, zip(*directions, strict=True)))
        # A scan's carry must vary over the same mesh axes before and after a step.
        xs, state, weights, lengths, resets = sharding.vary_trees_together(
            (xs, state, weights, lengths, resets)
        )
        if self.options.implementation == "xla":
            one = functools.partial(
                scan, self.cell, lengths=lengths, resets=resets, unroll=self.unroll
            )
            ys, (h, *c) = jax.vmap(one)(xs, state, weights)
        else:
            ys, (h, *c) = recurrent_route.layer(
                self.cell, xs, state, weights, lengths, self.options
            )
        y = (
            jnp.concatenate([ys[0], _reverse(ys[1], lengths)], -1)
            if len(directions) == 2
            else ys[0]
        )
        if c and self.cell.clip is not None:
            has_run = x.shape[0] > 0 if lengths is None else (lengths > 0)[None, :, None]
            c = [jnp.where(has_run, self.cell.clipped(c[0]), c[0])]
        return y if lengths is None else _zero_padding(y, lengths), (h, *c)


def _zero_padding(x: Array, lengths: Array) -> Array:
    return jnp.where((jnp.arange(x.shape[0])[:, None] < lengths[None])[..., None], x, 0)


def _reverse(x: Array, lengths: Array | None) -> Array:
    """Reverses each row within its length, and leaves its padding in place."""
    if lengths is None or x.size == 0:
        return x[::-1]
    steps = jnp.arange(x.shape[0])[:, None]
    sources = jnp.where(steps < lengths[None], lengths[None] - 1 - steps, steps)
    return jax.vmap(_permute_steps, 1, 1)(x, sources)


def _permute_steps(row: Array, sources: Array) -> Array:
    return row.at[sources].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )


def _check_state(op: str, state: Any, network: Network, batch: tuple[int, ...]) -> State:
    names = ["state.h", "state.c"] if op == "lstm" else ["state"]
    arrays = tuple(arguments.real(op, *pair) for pair in zip(names, state, strict=True))
    for name, array, size in zip(names, arrays, (network.output, network.hidden), strict=False):
        shape = (len(network.layers) * network.directions, *batch, size)
        if array.shape != shape:
            raise ValueError(
                f"{op}: {name} must have shape {shape}, got {array.shape}. "
                "Its first axis is layers * directions, even for one layer."
            )
    return arrays


def _check_lengths(op: str, value: Any, batch: tuple[int, ...]) -> Array:
    lengths = arguments.integers(op, "lengths", value)
    if lengths.shape != batch:
        raise ValueError(
            f"{op}: lengths must have shape {batch}, got {lengths.shape}. "
            "Pass one for each row, and check time_major."
        )
    return lengths


def _check_resets(op: str, value: Any, x: Array, network: Network) -> Array:
    resets = arguments.array(op, "resets", value)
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
    return resets != 0


def _check_dropout(op: str, value: Any, key: Any) -> tuple[float, Array | None]:
    """Returns the rate, and the key if there is dropout."""
    rate = arguments.number(op, "dropout_rate", value)
    if not 0 <= rate <= 1:
        raise ValueError(f"{op}: dropout_rate must lie in [0, 1], got {rate}. Pass a probability.")
    if rate and key is None:
        raise ValueError(
            f"{op}: dropout_rate must come with a key, got {rate} and none. "
            "Pass key=jax.random.key(...), or dropout_rate=0.0 for inference."
        )
    return rate, arguments.key(op, key) if rate else None
