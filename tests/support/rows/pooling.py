"""The rows of the pools."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row
from support.rows.common import IMAGE, SIGNAL, VOLUME, first


def max_oracle(shape, strides, padding):
    return lambda x: oracles.windows(x, shape, strides, padding, fill=-np.inf).max(-1)


def pool_row(name, op, oracle, shape, *arguments, transformed=False, backend="cudnn", **options):
    is_max = "max" in name
    return Row(
        name,
        lambda x: op(x, *arguments, **options),
        oracle,
        (shape,),
        (1, 1 + is_max),
        linear=not is_max,
        native_calls=(1, 1 + is_max) if backend == "cudnn" else None,
        backend=backend,
        transformed=transformed,
    )


ROWS = [
    pool_row(
        "max_pool",
        jco.max_pool,
        max_oracle((3, 3), 2, [(0, 1), (1, 1)]),
        IMAGE,
        (3, 3),
        2,
        "SAME",
        transformed=True,
    ),
    pool_row(
        "max_pool-1d", jco.max_pool, max_oracle((3,), 1, [(2, 0)]), SIGNAL, [3], None, [(2, 0)]
    ),
    pool_row(
        "max_pool-3d-first",
        jco.max_pool,
        first(max_oracle((2, 2, 1), 1, 0)),
        VOLUME,
        (2, 2, 1),
        channels_first=True,
    ),
    pool_row(
        "avg_pool",
        jco.avg_pool,
        lambda x: oracles.windows(x, (3, 3), 2, [(0, 1), (1, 1)]).mean(-1),
        *(IMAGE, (3, 3), 2, "SAME"),
        transformed=True,
    ),
    pool_row(
        "avg_pool-3d-excluding",
        jco.avg_pool,
        lambda x: np.nanmean(oracles.windows(x, (2, 2, 3), 1, 1, fill=np.nan), -1),
        *(VOLUME, (2, 2, 3), 1, 1, False),
    ),
    pool_row(
        "avg_pool-ceil",
        jco.avg_pool,
        lambda x: np.nanmean(
            oracles.windows(np.pad(x, [(0, 0), (1, 0), (0, 0)]), [4], 3, [(0, 2)], fill=np.nan), -1
        ),
        *((2, 7, 3), (4,), 3, [(1, 0)]),
        ceil_mode=True,
    ),
    pool_row(
        "max_pool-dilated",
        jco.max_pool,
        lambda x: oracles.windows(x, (2, 3), (1, 2), 1, 2, -np.inf).max(-1),
        *(IMAGE, (2, 3), (1, 2), 1),
        dilation=2,
        backend="native",
    ),
    *(
        pool_row(
            op.__name__,
            op,
            partial(oracles.adaptive_pool, size=(3, 2), reduce=reduce),
            *((4, 5, 3, 2), (3, 2)),
            backend="native",
            transformed=True,
        )
        for op, reduce in [(jco.adaptive_max_pool, np.max), (jco.adaptive_avg_pool, np.mean)]
    ),
]
