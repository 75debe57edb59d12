"""The reference for a recurrent layer: a scan with the input projection hoisted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import accumulator
from jax_cudnn_ops.ops.recurrent.weights import GATES, RNNWeights


class State(NamedTuple):
    h: Array
    c: Any = None  # Only an LSTM has it.


@dataclasses.dataclass(frozen=True)
class Cell:
    """`kind` is `"lstm"`, `"gru"`, `"tanh"` or `"relu"`."""

    kind: str
    precision: lax.Precision
    clip: float | None = None
    unroll: int = 1  # Of the scan.

    def __str__(self) -> str:
        return self.kind  # Keeps printed jaxprs short.

    @property
    def gates(self) -> int:
        return GATES.get(self.kind, 1)

    @property
    def memory(self) -> str | None:
        """The field of `State` that adds up over the steps, and so is kept in float32 or wider."""
        return {"lstm": "c", "gru": "h"}.get(self.kind)

    def typed(self, state: State, dtype: np.dtype) -> State:
        """`state` in the types that go with data of `dtype`."""
        wide = accumulator(dtype)
        h = state.h.astype(wide if self.memory == "h" else dtype)
        return State(h, None if state.c is None else state.c.astype(wide))

    def clipped(self, c: Array) -> Array:
        if self.clip is None:
            return c
        return jnp.where(jnp.abs(c) > self.clip, lax.stop_gradient(jnp.sign(c)) * self.clip, c)


def layer(
    x: Array, state: State, weights: RNNWeights, lengths: Any, resets: Any, *, cell: Cell
) -> tuple[Array, State]:
    """Takes `x (T, B, F)`, zero in padding, and a state and weights with the directions first.

    The second direction runs backwards. The result is `(T, B, directions * size)`, zero in padding.
    """
    one = functools.partial(scan, cell=cell, is_live=live_steps(x, lengths), resets=resets)
    return all_forward(jax.vmap(one), x, state, weights, lengths)


def all_forward(
    run: Callable[..., Any], x: Array, state: State, weights: RNNWeights, lengths: Any
) -> tuple[Array, State]:
    """A `layer` from a `run` of all directions forward, the second on reversed rows."""
    is_paired = len(weights.w_hh) == 2
    ys, last = run(
        jnp.stack([x, reverse_rows(x, lengths)]) if is_paired else x[None], state, weights
    )
    y = jnp.concatenate([ys[0], reverse_rows(ys[1], lengths)], -1) if is_paired else ys[0]
    return zero_padding(y, lengths), last


def scan(
    x: Array, state: State, weights: Any, *, cell: Cell, is_live: Any = None, resets: Any = None
) -> tuple[Array, State]:
    """Runs over `x`, which is `(T, B, F)`. As in cuDNN, `c` is clipped where it is read.

    The masks are `(T, B)`. A step that is not live keeps the state, and its output is arbitrary.
    """
    dtype, wide = x.dtype, accumulator(x.dtype)
    widened = jax.tree.map(lambda w: w.astype(wide), weights)

    def linear(x: Array, w: Array) -> Array:
        return jnp.matmul(x, w.T, precision=cell.precision)

    # Gates are cheap to recompute, and keeping them would double the memory.
    advance = jax.checkpoint(functools.partial(update, cell), prevent_cse=False)

    def step(old: State, inputs: tuple[Array, Array | None, Array | None]) -> tuple[State, Array]:
        from_x, is_live, is_reset = inputs
        read: Any = weights if dtype == wide else _read(lax.stop_gradient(weights), widened)
        _, w_hh, _, b_hh, w_hr = read
        state = old
        if is_reset is not None:
            state = jax.tree.map(lambda s: jnp.where(is_reset[:, None], 0, s), old)
        from_h = linear(state.h.astype(dtype), w_hh)
        # Gate by gate: XLA allocates all of a scan's buffers of one shape at once, and the
        # gradient of `from_x` would then be there throughout the forward pass.
        if cell.kind == "gru":
            *x_rz, x_n = jnp.split(from_x, 3, 1)
            *h_rz, h_n = jnp.split(from_h + b_hh[None], 3, 1)
            new = advance(jnp.stack([*map(jnp.add, x_rz, h_rz), x_n, h_n], 1), state.h)
        else:
            shape = from_x.shape[0], cell.gates, w_hh.shape[0] // cell.gates
            new = advance((from_x + from_h).reshape(shape), state.c)
        new = new if w_hr is None else new._replace(h=linear(new.h, w_hr))
        if is_live is not None:
            new = jax.tree.map(functools.partial(jnp.where, is_live[:, None]), new, old)
        return new, new.h.astype(dtype)

    bias = widened.b_ih if cell.kind == "gru" else widened.b_ih + widened.b_hh
    from_x = (linear(x, weights.w_ih).astype(wide) + bias[None, None]).astype(dtype)
    last, y = lax.scan(
        step, cell.typed(state, dtype), (from_x, is_live, resets), unroll=cell.unroll
    )
    return y, jax.tree.map(lambda new, old: new.astype(old.dtype), last, state)


@jax.custom_jvp
def _read(weights: RNNWeights, widened: RNNWeights) -> RNNWeights:
    """`weights`, whose gradients go to `widened`, so that a scan sums them in float32."""
    return weights


@_read.defjvp
def _read_jvp(primals: Any, tangents: Any) -> Any:
    return _read(*primals), jax.tree.map(lambda t, w: t.astype(w.dtype), tangents[1], primals[0])


def update(cell: Cell, gates: Array, kept: Array | None, tanh: Any = jnp.tanh) -> State:
    """`gates` is `(B, gates, size)`. A GRU's last gate comes in two parts."""
    dtype, wide = gates.dtype, accumulator(gates.dtype)
    values = [x.astype(wide) for x in (*jnp.unstack(gates, axis=1), kept) if x is not None]
    match cell.kind:
        case "lstm":
            i, f, g, o, c = values
            c = jax.nn.sigmoid(f) * cell.clipped(c) + jax.nn.sigmoid(i) * tanh(g)
            return State((jax.nn.sigmoid(o) * tanh(cell.clipped(c))).astype(dtype), c)
        case "gru":
            r, z, x_n, h_n, h = values
            z, n = jax.nn.sigmoid(z), tanh(x_n + jax.nn.sigmoid(r) * h_n)
            return State((1 - z) * n + z * h)
    return State((tanh if cell.kind == "tanh" else jax.nn.relu)(*values).astype(dtype))


def _steps(x: Array) -> Array:
    return jnp.arange(x.shape[0], dtype=jnp.int32)[:, None]


def live_steps(x: Array, lengths: Array | None) -> Array | None:
    return None if lengths is None else _steps(x) < lengths[None]


def zero_padding(x: Array, lengths: Array | None) -> Array:
    is_live = live_steps(x, lengths)
    return x if is_live is None else jnp.where(is_live[..., None], x, 0)


def reverse_rows(x: Array, lengths: Array | None) -> Array:
    """Reverses each row within its length, and leaves its padding in place."""
    if lengths is None or x.size == 0:
        return x[::-1]
    steps = _steps(x)
    sources = jnp.where(steps < lengths[None], lengths[None] - 1 - steps, steps)
    return jax.vmap(_permute_steps, 1, 1)(x, sources)


def _permute_steps(row: Array, sources: Array) -> Array:
    return row.at[sources].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
