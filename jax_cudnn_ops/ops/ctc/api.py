"""Connectionist temporal classification: the public functions and their primitives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import (
    Backend,
    Context,
    Implementation,
    Op,
    Shape,
    arguments,
    choose,
    saveable,
    sharding,
)
from jax_cudnn_ops.ops.common import limits
from jax_cudnn_ops.ops.ctc import cudnn, reference
from jax_cudnn_ops.ops.ctc.reference import NEVER

BACKENDS = (Backend("cudnn", cudnn.loss),)
_loss = Op("ctc_loss", reference.loss, BACKENDS)
_loss.def_batch_by_folding()
# Its JVP, the second derivative, is the reference's.
_BOTH = (Backend("cudnn", cudnn.loss_and_gradient),)
_with_gradient = Op("ctc_loss_and_gradient", reference.loss_and_gradient, _BOTH)
_with_gradient.def_batch_by_folding()


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    impossible_loss: ArrayLike = 1e5,
    implementation: Implementation | None = None,
) -> Array:
    """Returns each row's CTC loss, `(B,)` in float32 or wider, as `optax.ctc_loss` does.

    Args:
        logits: `(B, T, classes)`, before the softmax.
        logit_paddings: `(B, T)`, non-zero at frames to skip. They may lie anywhere, hold anything,
            and get zero gradient.
        labels: `(B, L)` whole numbers of any type. A row with one that is not a class, or that
            equals `blank_id`, gets NaN and zero gradient.
        label_paddings: `(B, L)`, non-zero at labels to skip. They too may hold anything.
        blank_id: the class of the blank.
        impossible_loss: for a row that no alignment fits. Its gradient is zero.

    Examples:
        >>> frames = jco.lengths_to_paddings([2], 4)
        >>> print(f"{jco.ctc_loss(jnp.zeros((1, 4, 3)), frames, [[1]], [[0]])[0]:.3f}")
        1.099
    """
    op = "ctc_loss"
    logits = arguments.inexact(arguments.real(op, "logits", logits))
    if logits.ndim != 3 or logits.shape[2] == 0:
        raise ValueError(
            f"{op}: logits must have shape (batch, frames, classes), got {logits.shape}. "
            "For one sequence add a batch axis with logits[None]."
        )
    labels, is_label = _check_labels(labels, label_paddings, logits.shape)
    operands = (
        logits,
        ~_check_paddings("logit_paddings", logit_paddings, logits.shape[:2]),
        labels,
        is_label,
        arguments.scalar(
            op, "impossible_loss", arguments.real(op, "impossible_loss", impossible_loss)
        ),
    )
    blank, classes = arguments.integer(op, "blank_id", blank_id), logits.shape[2]
    if not -classes <= blank < classes:
        raise ValueError(
            f"{op}: blank_id must be one of the {classes} classes of logits {logits.shape}, "
            f"got {blank}. Pass one from 0 to {classes - 1}."
        )
    context = choose(op, implementation, BACKENDS, [logits, labels])
    losses = functools.partial(_losses, blank=blank % classes, context=context)
    return sharding.keep_batch_sharded(losses, operands, (logits, 0), result_axes=0)


def lengths_to_paddings(lengths: ArrayLike, size: int) -> Array:
    """Returns `(*lengths.shape, size)` in float32: 0 within each length, and 1 after it.

    Examples:
        >>> print(jco.lengths_to_paddings([1, 3], 3))
        [[0. 1. 1.]
         [0. 0. 0.]]
    """
    op = "lengths_to_paddings"
    size = arguments.size(op, "size", size)
    lengths = arguments.integers(op, "lengths", lengths, most=size)
    limits.check_growth(op, lengths, (*lengths.shape, size), "size")
    positions = lax.broadcasted_iota(jnp.int32, (*(1,) * lengths.ndim, size), lengths.ndim)
    return (positions >= lengths[..., None]).astype(jnp.float32)


def _check_labels(value: Any, paddings: Any, logits: Shape) -> tuple[Array, Array]:
    """Returns the labels, with -1 for a traced one that is not whole, and where they count."""
    op = "ctc_loss"
    given = arguments.numbers(op, "labels", value)
    if given.ndim != 2 or given.shape[0] != logits[0]:
        raise ValueError(
            f"{op}: labels must have shape ({logits[0]}, length) to match logits {logits}, "
            f"got {given.shape}. Put the batch first, and pad to one length."
        )
    is_label = ~_check_paddings("label_paddings", paddings, given.shape)
    labels = arguments.integers(op, "labels", given, most=logits[2], paddings=paddings)
    if jnp.issubdtype(given.dtype, jnp.floating):
        labels = jnp.where(given == given.round(), labels, -1)
    return labels, is_label


def _check_paddings(name: str, value: Any, shape: Shape) -> Array:
    paddings = arguments.mask("ctc_loss", name, value)
    if paddings.shape != shape:
        raise ValueError(
            f"ctc_loss: {name} must have shape {shape}, got {paddings.shape}. "
            f"To make it from lengths, use lengths_to_paddings(lengths, {shape[1]})."
        )
    return paddings


def _losses(
    logits: Array,
    is_frame: Array,
    labels: Array,
    is_label: Array,
    impossible_loss: Array,
    *,
    blank: int,
    context: Context,
) -> Array:
    """Settles the rows with no loss to compute. The primitives see those as empty."""
    labels, counts = _close_gaps(labels, is_label), is_label.sum(1, dtype=jnp.int32)
    in_label = jnp.arange(labels.shape[1], dtype=jnp.int32)[None] < counts[:, None]
    is_wrong = (labels < 0) | (labels >= logits.shape[2]) | (labels == blank)
    invalid = jnp.any(in_label & is_wrong, 1)
    repeats = jnp.sum(in_label[:, 1:] & (labels[:, 1:] == labels[:, :-1]), 1, jnp.int32)
    fits = counts + repeats <= is_frame.sum(1, dtype=jnp.int32)

    live = (fits & ~invalid)[:, None]
    labels = jnp.where(live & in_label, labels, blank)
    operands = sharding.vary_together([logits, live & is_frame, labels])
    losses = _loss(*operands, blank=blank, context=context)
    # Rounding may leave a certain label just under zero. Its gradient stays.
    losses -= lax.stop_gradient(jnp.minimum(losses, 0))
    losses = jnp.where(~fits | (losses > -NEVER / 2), impossible_loss.astype(losses.dtype), losses)
    return jnp.where(invalid, jnp.nan, losses)


@jax.vmap  # XLA would gather a sharded batch that was indexed by its rows.
def _close_gaps(labels: Array, is_label: Array) -> Array:
    """Moves the labels that count to the front of their row."""
    places = jnp.where(is_label, jnp.cumsum(is_label, dtype=jnp.int32) - 1, labels.size)
    return labels.at[places].set(labels, mode="drop")


@_loss.def_value_and_jvp
def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    """d loss = <gradient, d logits>, over a row's own frames. cuDNN gives both in one call."""
    losses, gradient = saveable(_with_gradient(*operands, **params), params["context"])
    tangent = jnp.where(operands[1][..., None], tangents[0], 0)
    return losses, jnp.sum(gradient * tangent.astype(gradient.dtype), (1, 2))
