"""One recurrent layer on our own kernels, which `kernels/recurrent.cuh` describes.

They run the recurrence alone. The products with `x` and those for the weights' gradients span all
steps, so they are XLA's.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jax_cudnn_ops.core import vjp as reserve
from jax_cudnn_ops.core.dtypes import FLOAT32, accumulator
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.core.vjp import Arrays, Saved
from jax_cudnn_ops.ops.common.shapes import round_up, type_of
from jax_cudnn_ops.ops.recurrent.reference import Cell, State, Weights, scan
from jax_cudnn_ops.runtime import kernel as kernels

_PADDING, _RESET = 1, 2  # The bits of a step's flags.
_WEIGHT_REGISTERS = 160  # Of a thread's 255.
_PORTABLE_CLUSTER, _LARGEST_CLUSTER = 8, 16
_BLOCKS_AT_ONCE = 120  # In clusters, on an H100.
_UNITS_WORTH_SHARING = 64


@dataclasses.dataclass(frozen=True)
class _Division:
    """How many blocks share the hidden units, and how many units and rows of the batch each has."""

    blocks: int
    units: int
    rows: int

    def fits(self, cell: Cell, dtype: np.dtype) -> bool:
        def registers(outputs: int, inputs: int) -> int:
            return round_up(outputs, kernels.THREADS // 2) * inputs * dtype.itemsize // 1024

        sizes = cell.gates * self.units, self.blocks * self.units
        needed = max(registers(*sizes), registers(*reversed(sizes)))
        return needed <= _WEIGHT_REGISTERS and self.rows * self.units <= kernels.THREADS

    def count_blocks(self, batch: int, directions: int) -> int:
        return -(-batch // self.rows) * directions * self.blocks


def _divisions(cell: Cell, hidden: int, dtype: np.dtype, most_blocks: int) -> list[_Division]:
    """Those whose share of the weights fits in a block's registers."""

    def into(blocks: int, rows: int) -> _Division:
        units = round_up(max(1, -(-hidden // blocks)), max(16, 64 // dtype.itemsize))
        return _Division(max(1, -(-hidden // units)), units, rows)

    counts = [blocks for blocks in (1, 2, 4, 8, 16) if blocks <= most_blocks]
    every = itertools.starmap(into, itertools.product(counts, (2, 4, 8)))
    return [each for each in every if each.fits(cell, dtype)]


def _divide(cell: Cell, y: Any) -> _Division:
    """The fastest division for the result `y`. Smaller shares make a shorter step."""
    _, batch, directions, hidden = y.shape
    if reason := limit(cell, hidden, y.dtype, is_projected=False):
        raise UnsupportedError(reason)
    shares_gladly = hidden > _UNITS_WORTH_SHARING and (kernels.capability() or 0) >= 9
    sizes = (_PORTABLE_CLUSTER if shares_gladly else 1, _PORTABLE_CLUSTER, _LARGEST_CLUSTER)
    choices = next(filter(None, (_divisions(cell, hidden, y.dtype, most) for most in sizes)))

    def cost(each: _Division) -> tuple[int, ...]:
        waves = -(-each.count_blocks(batch, directions) // _BLOCKS_AT_ONCE)
        return waves, each.rows * each.units, each.units

    return min(choices, key=cost)


def limit(cell: Cell, hidden: int, dtype: np.dtype, *, is_projected: bool) -> str | None:
    """Why the kernels cannot run such a layer on the attached GPU, or with none on an H100."""
    if is_projected:
        return "the kernel has no projection"
    if not _divisions(cell, hidden, dtype, _LARGEST_CLUSTER):
        return f"weights of size {hidden} in {dtype} do not fit on the chip"
    if _needs_clusters(cell, hidden, dtype) and (kernels.capability() or 9) < 9:
        return f"weights of size {hidden} in {dtype} need compute capability 9.0"
    return None


def objection(cell: Cell, hidden: int, dtype: np.dtype) -> str | None:
    """Why `"auto"` should pass over the kernels, within their limits."""
    capability = kernels.capability()
    if capability is None and _needs_clusters(cell, hidden, dtype):
        return "with no GPU attached, the program must suit any"
    if capability is not None and capability < 8:
        return "the kernel wants the tensor cores of compute capability 8.0"
    return None


def _needs_clusters(cell: Cell, hidden: int, dtype: np.dtype) -> bool:
    return not _divisions(cell, hidden, dtype, 1)


def layer(
    cell: Cell,
    x: Array,
    state: State,
    weights: Weights,
    is_live: Array | None,
    resets: Array | None,
    options: Options,
) -> tuple[Array, State]:
    """`recurrent_scan.scan` for a state and weights with the directions on a leading axis.

    The second direction runs backwards. `x` is zero in padding, and so is the result, which is
    `(T, B, directions * size)`.
    """
    bits = [] if is_live is None else [~is_live * np.uint8(_PADDING)]
    bits += [] if resets is None else [resets * np.uint8(_RESET)]
    flags = [functools.reduce(jnp.bitwise_or, bits)] if bits else []
    operands = [x, *(s.swapaxes(0, 1) for s in state), *weights, *flags]
    y, *last = reserve.run(_Recurrence(cell, has_flags=bool(flags)), operands, options)
    return lax.collapse(y, 2), tuple(s.swapaxes(0, 1) for s in last)


@dataclasses.dataclass(frozen=True)
class _Recurrence(reserve.Routine):
    """Takes `x`, the state as `(B, directions, size)`, four weights, and perhaps the flags."""

    cell: Cell
    has_flags: bool

    needs_its_reserve = True

    def __str__(self) -> str:
        return f"native_{self.cell.kind}"  # Keeps printed jaxprs short.

    @property
    def result_axes(self) -> list[int]:
        return [1, 0, 0] if self.cell.kind == "lstm" else [1, 0]

    @property
    def operand_axes(self) -> list[int | None]:
        return [*self.result_axes, *[None] * 4, *[1] * self.has_flags]

    def reference(self, *operands: Array) -> list[Array]:
        x, state, weights, flags = self._unpack(operands)
        is_live, resets = (None, None) if flags is None else _decode(flags)

        def one(direction: int) -> list[Array]:
            order = slice(None, None, -1 if direction else 1)
            ordered, live = jax.tree.map(lambda a: a[order], (x, is_live))
            own = tuple(s[:, direction] for s in state), tuple(w[direction] for w in weights)
            y, last = scan(self.cell, ordered, *own, is_live=live, resets=resets)
            return [(y if live is None else jnp.where(live[..., None], y, 0))[order], *last]

        directions = map(one, range(len(weights[0])))
        return [jnp.stack(arrays, -2) for arrays in zip(*directions, strict=True)]

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        return jnp.zeros_like(results[0], jnp.uint8, shape=self._reserve_type(results[0]).shape)

    def _reserve_type(self, y: Any) -> ShapeDtypeStruct:
        slopes = {"lstm": 6, "gru": 5}.get(self.cell.kind, 1)
        return ShapeDtypeStruct((slopes * y.size * y.dtype.itemsize,), jnp.uint8)

    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        x, state, (w_ih, w_hh, b_ih, b_hh), flags = self._unpack(operands)
        y = ShapeDtypeStruct((len(x), *state[0].shape), x.dtype)
        projected = self._einsum("tbf,dgf->tbdg", x, w_ih)
        found = self._launch(
            "recurrent_forward",
            y,
            [projected, self._by_block(w_hh, y), b_ih, b_hh, flags, *_pair(state)],
            [y, *_pair(map(type_of, state)), self._reserve_type(y) if training else None],
            kTraining=training,
        )
        return [array for array in found if array is not None]

    def backward(self, context: Context, saved: Saved, cotangents: Arrays) -> Sequence[Any]:
        x, state, (w_ih, w_hh, _, _), flags = self._unpack(saved.operands)
        y, is_gru = saved.results[0], self.cell.kind == "gru"
        d_projected, d_candidate, *d_state = self._launch(
            "recurrent_backward",
            y,
            [
                saved.reserve,
                self._by_block(w_hh, y).mT,
                flags,
                cotangents[0],
                *_pair(cotangents[1:]),
            ],
            [
                ShapeDtypeStruct((*y.shape[:3], w_hh.shape[1]), y.dtype),
                type_of(y) if is_gru else None,
                *_pair(map(type_of, state)),
            ],
        )
        # XLA would fold a transposition of `x` into its product, and transpose the larger operand.
        x, y, d_projected = lax.optimization_barrier((x, y, d_projected))
        h = _states_read(y, state[0], flags)

        def of_weights(d: Array, inputs: Array) -> list[Array]:
            subscripts = "tbdg,tbdf->dgf" if inputs.ndim == 4 else "tbdg,tbf->dgf"
            d_bias = d.sum((0, 1), accumulator(d.dtype)).astype(d.dtype)
            return [self._einsum(subscripts, d, inputs), d_bias]

        (d_w_ih, d_b_ih), of_h = of_weights(d_projected, x), of_weights(d_projected, h)
        if is_gru:  # Slicing the small results saves a copy of `d_projected`.
            pairs = zip(of_h, of_weights(d_candidate, h), strict=True)
            of_h = [jnp.concatenate([a[:, : -y.shape[3]], b], 1) for a, b in pairs]
        dx = self._einsum("tbdg,dgf->tbf", d_projected, w_ih)
        return [dx, *d_state[: len(state)], d_w_ih, of_h[0], d_b_ih, of_h[1]]

    def _unpack(self, operands: Arrays) -> tuple[Array, State, Weights, Array | None]:
        end = len(self.result_axes)
        flags = operands[-1] if self.has_flags else None
        return operands[0], tuple(operands[1:end]), tuple(operands[end : end + 4]), flags

    def _einsum(self, subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=self.cell.precision)

    def _by_block(self, w_hh: Array, y: Any) -> Array:
        """`(directions, blocks, a block's gates, all units)`, padded with zeros."""
        (directions, _, hidden), gates = w_hh.shape, self.cell.gates
        blocks, units, _ = dataclasses.astuple(_divide(self.cell, y))
        spare = (0, blocks * units - hidden)
        w = jnp.pad(w_hh.reshape(directions, gates, hidden, hidden), [(0, 0), (0, 0), spare, spare])
        w = w.reshape(directions, gates, blocks, units, -1).swapaxes(1, 2)
        return lax.collapse(w, 2, 4)

    def _launch(self, name: str, y: Any, inputs: Any, outputs: Any, **constants: Any) -> list[Any]:
        steps, batch, directions, hidden = y.shape
        if max(steps, batch) >= 2**30:
            raise UnsupportedError("the kernel takes under 2^30 steps and rows")
        division = _divide(self.cell, y)
        return kernels.launch(
            f"ops/recurrent/{name}",
            inputs,
            outputs,
            blocks=division.count_blocks(batch, directions),
            cluster=division.blocks,
            T=y.dtype,
            kCell=kernels.enumerator("Cell", self.cell.kind),
            kClip=self.cell.clip or 0.0,
            kExact=y.dtype == FLOAT32 and self.cell.precision == lax.Precision.HIGHEST,
            kSteps=steps,
            kBatch=batch,
            kDirections=directions,
            kHidden=hidden,
            kHasFlags=self.has_flags,
            kBlocks=division.blocks,
            kUnits=division.units,
            kRows=division.rows,
            **constants,
        )


def _pair(state: Any) -> list[Any]:
    """`h` and `c`, which only an LSTM has."""
    return [*state, None][:2]


def _decode(flags: Array) -> tuple[Array, Array]:
    """Which steps are live, and which reset the state."""
    return flags & _PADDING == 0, flags & _RESET != 0


def _states_read(y: Array, start: Array, flags: Array | None) -> Array:
    """The `h` that each live step read."""
    first, *second = (start[None, :, i] for i in range(start.shape[1]))
    h = [jnp.concatenate([first, y[:-1, :, 0]])]
    if second:
        h.append(jnp.concatenate([y[1:, :, 1], *second]))
    if flags is not None:
        is_live, resets = (mask[..., None] for mask in _decode(flags))
        # The second direction starts at each row's last live step.
        is_continued = jnp.concatenate([is_live[1:], jnp.zeros_like(is_live[:1])])
        h[1:] = [jnp.where(is_continued, later, *second) for later in h[1:]]
        h = [jnp.where(is_live & ~resets, each, 0) for each in h]
    return jnp.stack(h, 2)
