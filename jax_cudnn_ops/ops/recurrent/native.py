"""One recurrent layer as a scan, for the kernels that are generated from its step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_cudnn_ops.core import FLOAT32, FLOAT64, BatchAxes, Context, accumulator, patches
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.weights import Network, RNNWeights
from jax_cudnn_ops.ops.scan import api as scans
from jax_cudnn_ops.ops.scan import division
from jax_cudnn_ops.ops.scan.division import CellShape, StageShape
from jax_cudnn_ops.ops.scan.scalars import COARSE


def _shapes(cell: Cell, network: Network, dtype: np.dtype, batch: int) -> list[CellShape]:
    """Of the forward and the backward pass."""
    stages = StageShape(1, cell.gates, dtype), StageShape(cell.gates, 1, dtype)
    return [
        CellShape((each,), network.hidden or 1, network.directions, batch or 1) for each in stages
    ]


def unsupported(
    cell: Cell, network: Network, dtype: np.dtype, resets: Any, steps: int, batch: int
) -> str | None:
    if network.layers[0][0].w_hr is not None:
        return "the kernel has no projection"
    reasons = map(division.unsupported, _shapes(cell, network, dtype, batch))
    return next(filter(None, reasons), None) or patches.of_products()


def slower(
    cell: Cell, network: Network, dtype: np.dtype, resets: Any, steps: int, batch: int
) -> str | None:
    reasons = (division.slower(each, steps or 1) for each in _shapes(cell, network, dtype, batch))
    return next(filter(None, reasons), None) or sizes.too_few(steps, 2, "steps")


@functools.partial(jax.jit, static_argnums=0, static_argnames=("cell", "axes"))
def layer(
    context: Context,
    x: Array,
    state: State,
    weights: RNNWeights,
    lengths: Any,
    resets: Any,
    *,
    cell: Cell,
    axes: BatchAxes,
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
    # The operands of the products keep no more than 11 bits either.
    is_exact = dtype == FLOAT64 or (dtype == FLOAT32 and cell.precision == lax.Precision.HIGHEST)
    tanh = jnp.tanh if is_exact else functools.partial(lax.tanh, accuracy=COARSE)

    def widened(products: Array, bias: Array) -> list[Array]:
        pairs = zip(jnp.split(products, cell.gates, 1), jnp.split(bias, cell.gates), strict=True)
        return [product.astype(wide) + part.astype(wide)[None] for product, part in pairs]

    def step(old: State, inputs: Any) -> tuple[State, Array]:
        from_x, is_live, is_reset = inputs
        state = old
        if is_reset is not None:
            state = jax.tree.map(lambda s: jnp.where(is_reset[:, None], 0, s), old)
        from_x = widened(from_x, w.b_ih)
        from_h = widened(linear(state.h.astype(dtype), w.w_hh.T), w.b_hh)
        gates = list(map(jnp.add, from_x, from_h))
        if cell.kind == "gru":
            gates[2:] = from_x[2], from_h[2]
        # The gradient saves these, so they are no wider than the data.
        stacked = jnp.stack(gates, 1).astype(dtype)
        new = reference.update(cell, stacked, getattr(state, cell.memory or "c"), tanh)
        y = new.h.astype(dtype)
        if is_live is None:
            return new, y
        keep: Any = functools.partial(jnp.where, is_live[:, None])
        return jax.tree.map(keep, new, old), keep(y, 0)

    return scan(step, first, (linear(x, w.w_ih.T), *masks))
