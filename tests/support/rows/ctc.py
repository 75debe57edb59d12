"""The rows of the CTC loss. Paddings and labels come from the signs of a float input."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row


def ctc_arguments(logits, signs, blank):
    """One padded frame at most, and up to two labels, which may repeat."""
    is_set = (signs > 0).astype("int32")
    frame_paddings = np.int32([[0, 1, 0, 0]]) * is_set[:, :1] > 0
    labels = (blank + 1 + 2 * is_set[:, 1:3]) % logits.shape[2]
    counts = is_set[:, 3:4] + is_set[:, 4:]
    return frame_paddings, labels, np.int32([[0, 1]]) >= counts


def ctc(logits, signs, *, blank):
    losses = jco.ctc_loss(logits, *ctc_arguments(logits, signs, blank), blank_id=blank)
    return losses.astype(logits.dtype)


def ctc_oracle(logits, signs, *, blank):
    rows = zip(logits, *ctc_arguments(logits, signs, blank), strict=True)
    return np.array([oracles.ctc(x[~gaps], label[~ends], blank) for x, gaps, label, ends in rows])


ROWS = [
    Row(
        f"ctc_loss-blank_{blank}",
        partial(ctc, blank=blank),
        partial(ctc_oracle, blank=blank),
        ((4, 4, 5), (4, 5)),
        (2, 2),
        float64=False,
        second_order=blank == 2,
        transformed=blank == 2,
    )
    for blank in (0, 2)
]
