"""One recurrent layer as a scan, for the kernels that are generated from its step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_cudnn_ops.core import Context, accumulator
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.weights import RNNWeights
from jax_cudnn_ops.ops.scan import api as scans


def layer(
    context: Context,
    x: Array,
    state: State,
    weights: RNNWeights,
    lengths: Any,
    resets: Any,
    *,
    cell: Cell,
    **_: Any,
) -> tuple[Array, State]:
    """As `reference.layer`. The directions run side by side, the second on the flipped arrays."""
    is_paired = len(weights.w_hh) == 2
    sequences = x, reference.live_steps(x, lengths), resets
    each = jax.tree.map(lambda a: jnp.stack([a, a[::-1]]) if is_paired else a[None], sequences)
    scan = functools.partial(scans.scan_in, context)
    last, ys = jax.vmap(functools.partial(_direction, scan, cell))(state, weights, *each)
    return jnp.concatenate([ys[0], ys[1, ::-1]], -1) if is_paired else ys[0], last


def _direction(
    scan: Callable[..., Any], cell: Cell, first: State, w: Any, x: Array, *masks: Array | None
) -> tuple[State, Array]:
    dtype, wide = x.dtype, accumulator(x.dtype)
    linear = functools.partial(jnp.matmul, precision=cell.precision)

    def step(old: State, inputs: Any) -> tuple[State, Array]:
        from_x, is_live, is_reset = inputs
        state = old
        if is_reset is not None:
            state = jax.tree.map(lambda s: jnp.where(is_reset[:, None], 0, s), old)
        from_x = from_x.astype(wide) + w.b_ih.astype(wide)[None]
        from_h = linear(state.h.astype(dtype), w.w_hh.T, preferred_element_type=wide)
        from_h += w.b_hh.astype(wide)[None]
        gates = jnp.split(from_x + from_h, cell.gates, 1)
        if cell.kind == "gru":
            gates[2:] = (jnp.split(each, 3, 1)[2] for each in (from_x, from_h))
        # The gradient saves these, so they are no wider than the data.
        new = reference.update(
            cell, jnp.stack(gates, 1).astype(dtype), getattr(state, cell.memory or "c")
        )
        y = new.h.astype(dtype)
        if is_live is None:
            return new, y
        keep = functools.partial(jnp.where, is_live[:, None])
        return jax.tree.map(keep, new, old), keep(y, 0)

    return scan(step, first, (linear(x, w.w_ih.T), *masks))
