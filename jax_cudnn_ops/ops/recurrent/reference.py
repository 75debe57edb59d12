"""The reference for a recurrent layer: a scan with the input projection hoisted."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.ops.recurrent.weights import GATES

State = tuple[Array, ...]
"""`(h,)`, or an LSTM's `(h, c)`."""
Weights = tuple[Array, ...]
"""`w_ih`, `w_hh`, `b_ih`, `b_hh`, and with a projection `w_hr`."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """`kind` is `"lstm"`, `"gru"`, `"tanh"` or `"relu"`."""

    kind: str
    precision: lax.Precision
    clip: float | None = None

    @property
    def gates(self) -> int:
        return GATES.get(self.kind, 1)

    def clipped(self, c: Array) -> Array:
        if self.clip is None:
            return c
        return jnp.where(jnp.abs(c) > self.clip, lax.stop_gradient(jnp.sign(c)) * self.clip, c)


def scan(
    cell: Cell,
    x: Array,
    state: State,
    weights: Weights,
    *,
    is_live: Array | None = None,
    resets: Array | None = None,
    unroll: int = 1,
) -> tuple[Array, State]:
    """Runs over `x`, which is `(T, B, F)`. As in cuDNN, `c` is clipped where it is read.

    The masks are `(T, B)`. A step that is not live keeps the state, and its output is arbitrary.
    """
    w_ih, w_hh, b_ih, b_hh, *w_hr = weights
    dtype, wide = x.dtype, accumulator(x.dtype)

    def linear(x: Array, w: Array) -> Array:
        return jnp.matmul(x, w.T, precision=cell.precision)

    # Gates are cheap to recompute, and keeping them would double the memory.
    update = jax.checkpoint(functools.partial(_update, cell), prevent_cse=False)

    def step(old: State, inputs: tuple[Array, Array | None, Array | None]) -> tuple[State, Array]:
        from_x, is_live, is_reset = inputs
        state = old if is_reset is None else tuple(jnp.where(is_reset[:, None], 0, s) for s in old)
        from_h = linear(state[0], w_hh)
        # Gate by gate: XLA allocates all of a scan's buffers of one shape at once, and the
        # gradient of `from_x` would then be there throughout the forward pass.
        if cell.kind == "gru":
            (*x_rz, x_n), (*h_rz, h_n) = (
                jnp.split(from_x, 3, 1),
                jnp.split(from_h + b_hh[None], 3, 1),
            )
            h, *c = update(jnp.stack([*map(jnp.add, x_rz, h_rz), x_n, h_n], 1), state[0])
        else:
            gates = (from_x + from_h).reshape(
                from_x.shape[0], cell.gates, w_hh.shape[0] // cell.gates
            )
            h, *c = update(gates, *state[1:])
        new = (linear(h, *w_hr) if w_hr else h, *c)
        if is_live is not None:
            new = tuple(jnp.where(is_live[:, None], n, o) for n, o in zip(new, old, strict=True))
        return new, new[0]

    bias = b_ih.astype(wide) + (0 if cell.kind == "gru" else b_hh.astype(wide))
    from_x = (linear(x, w_ih) + bias[None, None]).astype(dtype)
    start = (state[0], *(c.astype(wide) for c in state[1:]))
    last, y = lax.scan(step, start, (from_x, is_live, resets), unroll=unroll)
    return y, tuple(s.astype(dtype) for s in last)


def _update(cell: Cell, gates: Array, *rest: Array) -> State:
    """`gates` is `(B, gates, size)`. A GRU's last gate comes in two parts."""
    dtype, wide = gates.dtype, accumulator(gates.dtype)
    values = [x.astype(wide) for x in (*jnp.unstack(gates, axis=1), *rest)]
    match cell.kind:
        case "lstm":
            i, f, g, o, c = values
            c = jax.nn.sigmoid(f) * cell.clipped(c) + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(cell.clipped(c))).astype(dtype), c
        case "gru":
            r, z, x_n, h_n, h = values
            z, n = jax.nn.sigmoid(z), jnp.tanh(x_n + jax.nn.sigmoid(r) * h_n)
            return (((1 - z) * n + z * h).astype(dtype),)
    return ((jnp.tanh if cell.kind == "tanh" else jax.nn.relu)(*values).astype(dtype),)
