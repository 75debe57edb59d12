"""The rows of softmax and its logarithm."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row
from support.rows.common import LAST

ROWS = [
    Row(
        "softmax",
        jco.softmax,
        partial(oracles.softmax, axis=-1),
        (LAST,),
        (1, 2),
        slack=2,
        transformed=True,
    ),
    Row(
        "log_softmax-axes",
        partial(jco.log_softmax, axis=(3, 1)),
        lambda x: np.log(oracles.softmax(x, (1, 3))),
        ((4, 2, 3, 3, 2),),
        (1, 2),
        slack=4,
    ),
]
