"""One recurrent layer on our own kernels, which `recurrent.cuh` describes.

They run the recurrence alone. The products with `x` and those for the weights' gradients span all
steps, so they are XLA's. The residuals are each step's slopes, as `recurrent_cells.cuh` saves them.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import (
    FLOAT32,
    Context,
    CustomVjp,
    Saved,
    UnsupportedError,
    accumulator,
    patches,
    type_of,
)
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.common.shapes import round_up
from jax_cudnn_ops.ops.recurrent import reference
from jax_cudnn_ops.ops.recurrent.reference import Cell, State
from jax_cudnn_ops.ops.recurrent.slopes import slopes
from jax_cudnn_ops.ops.recurrent.weights import Network, RNNWeights
from jax_cudnn_ops.runtime import custom_call, device, kernels

_PADDING, _RESET = 1, 2  # The bits of a step's flags.
_WEIGHT_REGISTERS = 160  # Of a thread's 255.
_UNITS_WORTH_A_CLUSTER = 64
_ROWS = (2, 4, 8)


@dataclasses.dataclass(frozen=True)
class _Division:
    """How many blocks share the hidden units, and how many units and rows of the batch each has."""

    blocks: int
    units: int
    rows: int

    def fits(self, cell: Cell, dtype: np.dtype) -> bool:
        def registers(outputs: int, inputs: int) -> int:
            return round_up(outputs, kernels.THREADS // 2) * inputs * dtype.itemsize // 1024

        sides = cell.gates * self.units, self.blocks * self.units
        needed = max(registers(*sides), registers(*reversed(sides)))
        return needed <= _WEIGHT_REGISTERS and self.rows * self.units <= kernels.THREADS

    def count_blocks(self, batch: int, directions: int) -> int:
        return -(-batch // self.rows) * directions * self.blocks


def _divisions(cell: Cell, hidden: int, dtype: np.dtype, most_blocks: int) -> list[_Division]:
    """Those whose share of the weights fits in a block's registers."""

    def into(blocks: int, rows: int) -> _Division:
        units = round_up(max(1, -(-hidden // blocks)), max(16, 64 // dtype.itemsize))
        return _Division(max(1, -(-hidden // units)), units, rows)

    counts = [blocks for blocks in (1, 2, 4, 8, 16) if blocks <= most_blocks]
    every = itertools.starmap(into, itertools.product(counts, _ROWS))
    return [each for each in every if each.fits(cell, dtype)]


def _divide(cell: Cell, y: Any) -> _Division:
    """The fastest division for the result `y`. Smaller shares make a shorter step."""
    _, batch, directions, hidden = y.shape
    gpu = device.target()
    wants_cluster = hidden > _UNITS_WORTH_A_CLUSTER and (gpu.compute_capability or 0) >= 9
    portable = device.PORTABLE_CLUSTER
    clusters = (portable if wants_cluster else 1, portable, gpu.largest_cluster)
    choices = next(filter(None, (_divisions(cell, hidden, y.dtype, most) for most in clusters)))

    def cost(each: _Division) -> tuple[int, ...]:
        waves = -(-each.count_blocks(batch, directions) // gpu.clustered_multiprocessors)
        return waves, each.rows * each.units, each.units

    return min(choices, key=cost)


def unsupported(
    cell: Cell, network: Network, dtype: np.dtype, resets: Any, steps: int
) -> str | None:
    weights = f"weights of size {network.hidden} in {dtype}"
    if network.layers[0][0].w_hr is not None:
        return "the kernel has no projection"
    if not _divisions(cell, network.hidden, dtype, device.Device().largest_cluster):
        return f"{weights} do not fit on the chip"
    if not _divisions(cell, network.hidden, dtype, device.target().largest_cluster):
        is_portable = _divisions(cell, network.hidden, dtype, device.PORTABLE_CLUSTER)
        return (
            f"{weights} need {'' if is_portable else 'an attached GPU of '}compute capability 9.0"
        )
    return patches.of_products()


def slower(cell: Cell, network: Network, dtype: np.dtype, resets: Any, steps: int) -> str | None:
    capability = device.target().compute_capability
    if capability is None and not _divisions(cell, network.hidden, dtype, 1):
        return "with no GPU attached, the program must suit any"
    if capability is not None and capability < 8:
        return "the kernel wants the tensor cores of compute capability 8.0"
    return sizes.too_few(steps, 2, "steps")


def _forward(context: Context, *operands: Any, training: bool, cell: Cell) -> tuple[Any, Any]:
    x, state, weights, lengths, resets = operands
    start = _swap(state)
    y = ShapeDtypeStruct((len(x), *start.h.shape), x.dtype)
    projected = jnp.einsum("tbf,dgf->tbdg", x, weights.w_ih, precision=cell.precision)
    flags, w_hh = _flags(x, lengths, resets), _by_block(cell, weights.w_hh, y)
    inputs = [projected, w_hh, weights.b_ih, weights.b_hh, flags, *start]
    outputs = [y, *jax.tree.map(type_of, start), _slopes_type(cell, y) if training else None]
    y, h, c, residuals = _launch(
        "forward", context, cell, y, flags, inputs, outputs, kTraining=training
    )
    return (lax.collapse(y, 2), _swap(State(h, c))), residuals


def _backward(context: Context, saved: Saved, cotangents: Any, *, cell: Cell) -> tuple[Any, ...]:
    """The kernel runs back through time, and gives `d`, the gradient of each step's gates.

    Then `dx = d w_ih`, and over all steps `dw_ih = d.T x`, `dw_hh = d.T h` and `db = sum(d)`.
    A GRU's reset gate scales its candidate's product with `h`, which so has a `d` of its own.
    """
    (x, state, weights, lengths, resets), (dy, d_last) = saved.operands, cotangents
    start, flags, is_gru = _swap(state), _flags(x, lengths, resets), cell.kind == "gru"
    y, dy = (a.reshape(len(x), *start.h.shape) for a in (saved.results[0], dy))
    einsum = functools.partial(jnp.einsum, precision=cell.precision)
    inputs = [saved.residuals, _by_block(cell, weights.w_hh, y).mT, flags, dy, *_swap(d_last)]
    gates = ShapeDtypeStruct((*y.shape[:3], weights.w_hh.shape[1]), y.dtype)
    outputs = [gates, type_of(y) if is_gru else None, *jax.tree.map(type_of, start)]
    d_gates, d_candidate, *d_start = _launch("backward", context, cell, y, flags, inputs, outputs)
    # XLA would fold a transposition of `x` into its product, and transpose the larger operand.
    x, y, d_gates = lax.optimization_barrier((x, y, d_gates))
    h = _states_read(y, start.h, flags)

    def of_weights(d: Array, inputs: Array) -> list[Array]:
        subscripts = "tbdg,tbdf->dgf" if inputs.ndim == 4 else "tbdg,tbf->dgf"
        d_bias = d.sum((0, 1), accumulator(d.dtype)).astype(d.dtype)
        return [einsum(subscripts, d, inputs), d_bias]

    (d_w_ih, d_b_ih), of_h = of_weights(d_gates, x), of_weights(d_gates, h)
    if is_gru:  # Slicing the small results saves a copy of `d_gates`.
        pairs = zip(of_h, of_weights(d_candidate, h), strict=True)
        of_h = [jnp.concatenate([a[:, : -y.shape[3]], b], 1) for a, b in pairs]
    dx = einsum("tbdg,dgf->tbf", d_gates, weights.w_ih)
    return dx, _swap(State(*d_start)), RNNWeights(d_w_ih, of_h[0], d_b_ih, of_h[1]), None, None


def _residuals(operands: Any, results: Any, *, cell: Cell) -> Array:
    x, state, weights, lengths, resets = operands
    start, wide = _swap(state), accumulator(x.dtype)
    h = _states_read(
        results[0].reshape(len(x), *start.h.shape), start.h, _flags(x, lengths, resets)
    )
    einsum = functools.partial(jnp.einsum, precision=cell.precision, preferred_element_type=wide)
    from_x = einsum("tbf,dgf->tbdg", x, weights.w_ih) + weights.b_ih.astype(wide)[None, None]
    from_h = einsum("tbdf,dgf->tbdg", h, weights.w_hh) + weights.b_hh.astype(wide)[None, None]
    masks = reference.live_steps(x, lengths), resets
    return slopes(cell, from_x, from_h, h.astype(wide), start.c, *masks).astype(x.dtype)


layer = CustomVjp(
    "native", "recurrent", reference.layer, _forward, _backward, _residuals, residual_axis=1
)


def _swap(state: State) -> State:
    """Between `(directions, B, size)` and the kernels' `(B, directions, size)`."""
    return jax.tree.map(lambda s: s.swapaxes(0, 1), state)


def _slopes_type(cell: Cell, y: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((*y.shape, {"lstm": 6, "gru": 5}.get(cell.kind, 1)), y.dtype)


def _flags(x: Array, lengths: Array | None, resets: Array | None) -> Array | None:
    is_live = reference.live_steps(x, lengths)
    bits = [] if is_live is None else [(~is_live).astype(np.uint8) * _PADDING]
    bits += [] if resets is None else [resets.astype(np.uint8) * _RESET]
    return functools.reduce(jnp.bitwise_or, bits) if bits else None


def _by_block(cell: Cell, w_hh: Array, y: Any) -> Array:
    """`(directions, blocks, a block's gates, all units)`, padded with zeros."""
    (directions, _, hidden), gates = w_hh.shape, cell.gates
    blocks, units, _ = dataclasses.astuple(_divide(cell, y))
    spare = (0, blocks * units - hidden)
    w = jnp.pad(w_hh.reshape(directions, gates, hidden, hidden), [(0, 0), (0, 0), spare, spare])
    return lax.collapse(w.reshape(directions, gates, blocks, units, -1).swapaxes(1, 2), 2, 4)


def _launch(
    name: str,
    context: Context,
    cell: Cell,
    y: Any,
    flags: Any,
    inputs: Any,
    outputs: Any,
    **constants: Any,
) -> list[Any]:
    steps, batch, directions, hidden = y.shape
    if max(steps, batch) >= 2**30:
        raise UnsupportedError("the kernel takes under 2^30 steps and rows")
    division = _divide(cell, y)
    # The rows do not change the layout of the weights, so the GPU may time the others.
    others = [
        dataclasses.replace(division, rows=n) for n in _ROWS if division.rows != n < 2 * batch
    ]
    is_timed = custom_call.is_worth_timing(context.options, y.size)
    tilings = [
        dict(blocks=each.count_blocks(batch, directions), kRows=each.rows)
        for each in others
        if is_timed and each.fits(cell, y.dtype)
    ]
    return kernels.launch(
        f"ops/recurrent/recurrent_{name}",
        inputs,
        outputs,
        blocks=division.count_blocks(batch, directions),
        cluster=division.blocks,
        tilings=tilings,
        T=y.dtype,
        Hidden=accumulator(y.dtype) if cell.memory == "h" else y.dtype,
        kCell=kernels.enumerator("Cell", cell.kind),
        kClip=cell.clip or 0.0,
        kExact=y.dtype == FLOAT32 and cell.precision == lax.Precision.HIGHEST,
        kSteps=steps,
        kBatch=batch,
        kDirections=directions,
        kHidden=hidden,
        kHasFlags=flags is not None,
        kBlocks=division.blocks,
        kUnits=division.units,
        kRows=division.rows,
        **constants,
    )


def _states_read(y: Array, start: Array, flags: Array | None) -> Array:
    """The `h` that each live step read."""
    first, *second = (start[None, :, i].astype(y.dtype) for i in range(start.shape[1]))
    h = [jnp.concatenate([first, y[:-1, :, 0]])]
    if second:
        h.append(jnp.concatenate([y[1:, :, 1], *second]))
    if flags is not None:
        is_live, resets = (flags & _PADDING == 0)[..., None], (flags & _RESET != 0)[..., None]
        # The second direction starts at each row's last live step.
        is_continued = jnp.concatenate([is_live[1:], jnp.zeros_like(is_live[:1])])
        h[1:] = [jnp.where(is_continued, later, *second) for later in h[1:]]
        h = [jnp.where(is_live & ~resets, each, 0) for each in h]
    return jnp.stack(h, 2)
