"""The rows of dropout."""

import jax
import numpy as np

import jax_cudnn_ops as jco
from support.rows.common import LAST, Linear


def keep(shape):
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.bernoulli(jax.random.key(0), 0.75, shape))


ROWS = [
    Linear(
        "dropout",
        lambda x: jco.dropout(jax.random.key(0), x, 0.25),
        lambda x: np.where(keep(x.shape), x / 0.75, 0),
        (LAST,),
    ),
]
