"""The slopes that `recurrent_cells.cuh` saves, for a forward pass that ran without it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.ops.recurrent.reference import Cell


def slopes(cell: Cell, from_x: Array, from_h: Array, h: Array, c: Any, *masks: Any) -> Array:
    """Returns `(T, B, directions, hidden, slopes)`.

    Args:
        cell: the kind of layer.
        from_x: each step's product with `x` and its bias, as `(T, B, directions, gates * hidden)`.
        from_h: the same for `h`.
        h: the state that each step read.
        c: an LSTM's initial one, as `(B, directions, hidden)`.
        *masks: which steps are live, and which are resets. Each is `(T, B)` or None.
    """
    gates = jnp.split(from_x + from_h, cell.gates, -1)
    if cell.kind == "lstm":
        (i, f, _, o), g = map(jax.nn.sigmoid, gates), jnp.tanh(gates[2])
        old = _cells_read(cell, f, i * g, c, *masks)
        new = f * cell.clipped(old) + i * g
        t = jnp.tanh(cell.clipped(new))
        values = [g * i * (1 - i), cell.clipped(old) * f * (1 - f), i * (1 - g * g)]
        values += [t * o * (1 - o), jnp.where(cell.clipped(new) == new, o * (1 - t * t), 0)]
        values += [_encode_kept(jnp.where(cell.clipped(old) == old, f, 0))]
    elif cell.kind == "gru":
        (r, z, _), size = map(jax.nn.sigmoid, gates), h.shape[-1]
        n = jnp.tanh(from_x[..., -size:] + r * from_h[..., -size:])
        of_n = (1 - z) * (1 - n * n)
        values = [of_n * from_h[..., -size:] * r * (1 - r), (h - n) * z * (1 - z), of_n, of_n * r]
        values += [_encode_kept(z)]
    else:
        values = [1 - jnp.tanh(gates[0]) ** 2 if cell.kind == "tanh" else gates[0] > 0]
    return jnp.stack(values, -1)


def _encode_kept(kept: Array) -> Array:
    return jnp.where(kept < 0.5, kept, -jnp.abs(1 - kept))


def _cells_read(cell: Cell, kept: Array, added: Array, start: Array, *masks: Any) -> Array:
    """The `c` that each step read."""

    def step(c: Array, inputs: Any) -> tuple[Array, Array]:
        kept, added, is_live, is_reset = inputs
        old = c if is_reset is None else jnp.where(is_reset[:, None], 0, c)
        new = kept * cell.clipped(old) + added
        return new if is_live is None else jnp.where(is_live[:, None], new, c), old

    def run(direction: int) -> Array:
        inputs = kept[:, :, direction], added[:, :, direction], *masks
        return lax.scan(step, start[:, direction], inputs, reverse=direction == 1)[1]

    return jnp.stack([run(direction) for direction in range(start.shape[1])], 2)
