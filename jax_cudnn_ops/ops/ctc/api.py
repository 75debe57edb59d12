"""Connectionist temporal classification: the public functions, the reference and the primitives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_cudnn_ops.core import arguments, sharding
from jax_cudnn_ops.core.backend import dispatch
from jax_cudnn_ops.core.dtypes import accumulator
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Implementation, Options
from jax_cudnn_ops.ops.ctc import cudnn as ctc_route
from jax_cudnn_ops.ops.ctc.cudnn import NEVER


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
        labels: `(B, L)` integers. A row with one outside the classes, or equal to `blank_id`, gets
            NaN and zero gradient.
        label_paddings: `(B, L)`, non-zero after the end of each row's label.
        blank_id: the class of the blank.
        impossible_loss: for a row that no alignment fits. Its gradient is zero.

    Examples:
        >>> frames = jco.lengths_to_paddings([2], 4)
        >>> print(f"{jco.ctc_loss(jnp.zeros((1, 4, 3)), frames, [[1]], [[0]])[0]:.3f}")
        1.099
    """
    op = "ctc_loss"
    logits = arguments.inexact(arguments.real(op, "logits", logits))
    labels = arguments.integers(op, "labels", labels)
    if logits.ndim != 3 or logits.shape[2] == 0:
        raise ValueError(
            f"{op}: logits must have shape (batch, frames, classes), got {logits.shape}. "
            "For one sequence add a batch axis with logits[None]."
        )
    if labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise ValueError(
            f"{op}: labels must have shape ({logits.shape[0]}, length) to match logits "
            f"{logits.shape}, got {labels.shape}. Put the batch first, and pad to one length."
        )
    operands = (
        logits,
        _check_paddings("logit_paddings", logit_paddings, logits.shape[:2]),
        labels,
        _check_paddings("label_paddings", label_paddings, labels.shape),
        arguments.scalar(op, "impossible_loss", impossible_loss),
    )
    blank, classes = arguments.integer(op, "blank_id", blank_id), logits.shape[2]
    if not -classes <= blank < classes:
        raise ValueError(
            f"{op}: blank_id must be one of the {classes} classes of logits {logits.shape}, "
            f"got {blank}. Pass one from 0 to {classes - 1}."
        )

    def compute(options: Options) -> Array:
        losses = functools.partial(_losses, blank=blank % classes, options=options)
        return sharding.keep_batch_sharded(losses, operands, (logits, 0), result_axes=0)

    return dispatch(op, compute, [logits, labels], implementation, lambda: None)


def lengths_to_paddings(lengths: ArrayLike, size: int) -> Array:
    """Returns `(*lengths.shape, size)` in float32: 0 within each length, and 1 after it.

    Examples:
        >>> print(jco.lengths_to_paddings([1, 3], 3))
        [[0. 1. 1.]
         [0. 0. 0.]]
    """
    op = "lengths_to_paddings"
    lengths = arguments.integers(op, "lengths", lengths)
    size = arguments.size(op, "size", size)
    positions = lax.broadcasted_iota(jnp.int32, (*(1,) * lengths.ndim, size), lengths.ndim)
    return (positions >= lengths[..., None]).astype(jnp.float32)


def _check_paddings(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns where there is no padding."""
    paddings = arguments.array("ctc_loss", name, value)
    if paddings.shape != shape:
        raise ValueError(
            f"ctc_loss: {name} must have shape {shape}, got {paddings.shape}. "
            f"To make it from lengths, use lengths_to_paddings(lengths, {shape[1]})."
        )
    return paddings == 0


def _losses(
    logits: Array,
    is_frame: Array,
    labels: Array,
    is_label: Array,
    impossible_loss: Array,
    *,
    blank: int,
    options: Options,
) -> Array:
    """Settles the rows with no loss to compute. The primitives see those as empty."""
    counts = is_label.sum(1, dtype=jnp.int32)
    in_label = jnp.arange(labels.shape[1])[None] < counts[:, None]
    is_wrong = (labels < 0) | (labels >= logits.shape[2]) | (labels == blank)
    invalid = jnp.any(in_label & is_wrong, 1)
    repeats = jnp.sum(in_label[:, 1:] & (labels[:, 1:] == labels[:, :-1]), 1)
    fits = counts + repeats <= is_frame.sum(1)

    live = (fits & ~invalid)[:, None]
    labels = jnp.where(live & in_label, labels, blank)
    operands = sharding.vary_together([logits, live & is_frame, labels])
    losses = _loss(*operands, blank=blank, options=options)
    # Rounding may leave a certain label just under zero. Its gradient stays.
    losses -= lax.stop_gradient(jnp.minimum(losses, 0))
    losses = jnp.where(~fits | (losses > -NEVER / 2), impossible_loss.astype(losses.dtype), losses)
    return jnp.where(invalid, jnp.nan, losses)


def _reference(logits: Array, is_frame: Array, labels: Array, *, blank: int) -> Array:
    """The forward algorithm. Each label is padded with blanks, and fits its frames."""
    logits = jnp.where(is_frame[..., None], logits.astype(accumulator(logits.dtype)), 0)
    log_probs = jnp.maximum(jax.nn.log_softmax(logits), NEVER)
    # The states are a blank before each label and after the last.
    edge = min(1, labels.shape[1]) if isinstance(labels.shape[1], int) else 1
    states = lax.pad(labels, jnp.int32(blank), [(0, 0, 0), (edge, 1, 1)])
    emissions = jnp.take_along_axis(log_probs, states[:, None, :], 2, mode="clip")
    may_skip = states != _shift(states, 2, blank)

    def step(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        emission, counts = frame
        skipped = jnp.where(may_skip, _shift(alpha, 2, NEVER), NEVER)
        arrival = jax.nn.logsumexp(jnp.stack([alpha, _shift(alpha, 1, NEVER), skipped]), 0)
        return jnp.where(counts[:, None], arrival + emission, alpha), None

    start = jnp.full_like(states, NEVER, log_probs.dtype).at[:, 0].set(0)
    alpha, _ = lax.scan(step, start, (emissions.swapaxes(0, 1), is_frame.T))
    from_last = 2 * jnp.sum(labels != blank, 1, keepdims=True) - jnp.arange(states.shape[1])[None]
    return -jax.nn.logsumexp(jnp.where((from_last == 0) | (from_last == 1), alpha, NEVER), 1)


def _shift(x: Array, places: int, fill: float) -> Array:
    return jnp.pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, : x.shape[1]]


def _with_gradient_reference(logits: Array, *rest: Array, blank: int) -> list[Array]:
    wide = logits.astype(accumulator(logits.dtype))
    losses, pullback = jax.vjp(lambda x: _reference(x, *rest, blank=blank), wide)
    return [losses, *pullback(jnp.ones_like(losses))]


def _route(context: Context, *operands: Array, blank: int) -> Array:
    return ctc_route.loss_and_gradient(context, *operands, blank=blank)[0]


_INDICES = (jnp.bool_, jnp.int32)
_loss = Op("ctc_loss", _reference, _route, other_dtypes=_INDICES)
# cuDNN gives the gradient with the loss. Its JVP, the second derivative, is the reference's.
_with_gradient = Op(
    "ctc_loss_and_gradient",
    _with_gradient_reference,
    ctc_route.loss_and_gradient,
    multiple_results=True,
    other_dtypes=_INDICES,
)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    losses, gradient = _with_gradient(*operands, **params)
    tangent = jnp.where(operands[1][..., None], tangents[0], 0)
    return losses, jnp.sum(gradient * tangent.astype(gradient.dtype), (1, 2))


_loss.def_value_and_jvp(_jvp)
_loss.def_batch_by_folding()
_with_gradient.def_batch_by_folding()
