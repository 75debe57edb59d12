"""The rows of the reductions."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support.harness import Row
from support.rows.common import FIRST, LAST, ODD

REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "prod_nonzero": lambda x, axis: np.prod(np.where(x == 0, 1, x), axis),
    "min": np.min,
    "max": np.max,
    "abs_max": lambda x, axis: np.max(np.abs(x), axis),
    "norm1": lambda x, axis: np.sum(np.abs(x), axis),
    "norm2": lambda x, axis: np.sqrt(np.sum(x * x, axis)),
    "logsumexp": lambda x, axis: np.log(np.sum(np.exp(x), axis)),
}

ROWS = [
    *(
        Row(
            f"reduce-{op}",
            partial(jco.reduce, op=op, axis=(1, -2)),
            partial(expected, axis=(1, 2)),
            (LAST,),
            (1, 0),
            linear=op in ("sum", "mean"),
            transformed=op in ("sum", "max"),
        )
        for op, expected in REDUCTIONS.items()
    ),
    *(
        Row(
            f"reduce-{op}-apart",
            partial(jco.reduce, op=op, axis=(0, 2, 3)),
            partial(REDUCTIONS[op], axis=(0, 2, 3)),
            (FIRST,),
            (1, 0),
        )
        for op in ("sum", "norm2")
    ),
    Row("reduce-min-all", partial(jco.reduce, op="min"), np.min, (ODD,), (1, 0)),
    *(
        Row(
            # The index selects from x, so that the row is a float function as the others are.
            f"arg_reduce-{op}",
            lambda x, op=op: jnp.where(jco.arg_reduce(x, op, 1)[:, None] == 1, x, 0),
            lambda x, index=index: np.where(index(x, 1)[:, None] == 1, x, 0),
            (ODD,),
            transformed=op == "max",
        )
        for op, index in [
            ("min", np.argmin),
            ("max", np.argmax),
            ("abs_max", lambda x, axis: np.argmax(np.abs(x), axis)),
        ]
    ),
]
