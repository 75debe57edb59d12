"""The speech ops on checked arguments: their primitives, and the rows that those never see."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import Backend, BatchOp, Context, Op, jvp_of
from jax_cudnn_ops.ops.ctc import cudnn, native, reference
from jax_cudnn_ops.ops.ctc.reference import NEVER

CTC_BACKENDS = (
    Backend("native", native.loss, slower=native.slower),
    Backend("cudnn", cudnn.loss, slower=native.slower),
)
TRANSDUCER_BACKENDS = (Backend("native", native.transducer_loss, slower=native.slower),)
ALIGN_BACKENDS = (Backend("native", native.align, slower=native.slower),)
DECODE_BACKENDS = (Backend("native", native.best_classes, slower="XLA's argmax is as fast"),)

_ctc_loss = BatchOp("ctc_loss", reference.loss, CTC_BACKENDS)
_transducer_loss = BatchOp("transducer_loss", reference.transducer_loss, TRANSDUCER_BACKENDS)
_align = Op("ctc_align", reference.align, ALIGN_BACKENDS)
_align.def_batch_by_folding()
_best_classes = Op("best_classes", reference.best_classes, DECODE_BACKENDS)
_best_classes.def_batch_by_folding()


class _Rows:
    """Settles the rows that have nothing to compute. A primitive sees those as empty."""

    def __init__(
        self, logits: Array, is_frame: Array, labels: Array, is_label: Array, blank: int
    ) -> None:
        labels, frames = _close_gaps(labels, is_label, blank), is_frame.sum(1, dtype=jnp.int32)
        in_label = _first(is_label)
        is_wrong = (labels < 0) | (labels >= logits.shape[-1]) | (labels == blank)
        self.is_invalid = jnp.any(in_label & is_wrong, 1)
        if logits.ndim == 3:  # Each label takes a frame, and so does a blank between equal ones.
            repeats = in_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])
            self.fits = in_label.sum(1, jnp.int32) + repeats.sum(1, jnp.int32) <= frames
        else:  # A transducer may emit them all in one.
            self.fits = (frames > 0) | ~is_label.any(1)
        is_live = (self.fits & ~self.is_invalid)[:, None]
        self.operands = logits, is_live & is_frame, jnp.where(is_live, labels, blank)

    def settle(self, losses: Array, impossible_loss: Array | float) -> Array:
        # Rounding may leave a certain label just under zero. Its gradient stays.
        losses -= lax.stop_gradient(jnp.minimum(losses, 0))
        is_impossible = ~self.fits | (losses > -NEVER / 2)
        losses = jnp.where(is_impossible, jnp.asarray(impossible_loss, losses.dtype), losses)
        return jnp.where(self.is_invalid, jnp.nan, losses)


def loss(*operands: Array, blank: int, context: Context) -> Array:
    """The CTC's, or for logits of four axes the transducer's. The last operand is a scalar."""
    logits, is_frame, labels, is_label, impossible_loss = operands
    rows = _Rows(logits, is_frame, labels, is_label, blank)
    op = _ctc_loss if logits.ndim == 3 else _transducer_loss
    return rows.settle(op(*rows.operands, blank=blank, context=context), impossible_loss)


def align(
    logits: Array, is_frame: Array, labels: Array, is_label: Array, *, blank: int, context: Context
) -> tuple[Array, Array]:
    rows = _Rows(logits, is_frame, labels, is_label, blank)
    path, losses = _align(*rows.operands, blank=blank, context=context)
    scores = 0 - rows.settle(losses, jnp.inf)
    return jnp.where(is_frame & jnp.isfinite(scores)[:, None], path, blank), scores


@_align.def_jvp
def _align_tangent(results: Any, operands: Any, tangents: Any, **_: Any) -> tuple[None, Array]:
    """The path stays as it is, so the lattice need not be searched again."""
    arguments = (*operands[:2], results[0])
    return None, jvp_of(reference.path_loss, arguments, (tangents[0], None, None))[1]


def greedy_decode(
    logits: Array, is_frame: Array, *, blank: int, context: Context
) -> tuple[Array, Array]:
    classes = _best_classes(lax.stop_gradient(logits), is_frame, context=context)
    classes = _close_gaps(classes, is_frame, blank)
    before = jnp.pad(classes, [(0, 0), (1, 0)], constant_values=blank)[:, :-1]
    is_label = (classes != blank) & (classes != before)
    return _close_gaps(classes, is_label, 0), (~_first(is_label)).astype(jnp.float32)


def _close_gaps(x: Array, counts: Array, fill: int) -> Array:
    """Moves the entries that count to the front of their row."""

    @jax.vmap  # XLA would gather a sharded batch that was indexed by its rows.
    def in_row(x: Array, counts: Array) -> Array:
        places = jnp.where(counts, jnp.cumsum(counts, dtype=jnp.int32) - 1, x.size)
        return jnp.full_like(x, fill).at[places].set(x, mode="drop")

    return in_row(x, counts)


def _first(counts: Array) -> Array:
    """Where `_close_gaps` puts them."""
    places = lax.broadcasted_iota(jnp.int32, (1, counts.shape[1]), 1)
    return places < counts.sum(1, jnp.int32, keepdims=True)
