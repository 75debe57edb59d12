"""The rows of the norms over a neighbourhood."""

from functools import partial

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row
from support.rows.common import LAST, SIGNAL, VOLUME, first

ENERGY = dict(alpha=0.5, beta=0.75, k=2.0)

ROWS = [
    Row(
        "local_response_norm",
        partial(jco.local_response_norm, size=3, **ENERGY),
        partial(oracles.local_response_norm, size=3, **ENERGY),
        (LAST,),
        (1, 2),
        transformed=True,
    ),
    Row(
        "local_response_norm-even-first",
        partial(jco.local_response_norm, size=4, axis=1, **ENERGY),
        first(partial(oracles.local_response_norm, size=4, **ENERGY)),
        ((4, 6, 3),),
        (1, 2),
    ),
    *(
        Row(
            name,
            lambda x, means, size=size: jco.divisive_norm(x, size, means=means, **ENERGY),
            partial(oracles.divisive_norm, size=size, **ENERGY),
            (shape, shape),
            (1, 1 + size % 2),
            transformed=name == "divisive_norm",
            second_order=name == "divisive_norm-1d",
        )
        for name, size, shape in [
            ("divisive_norm", 3, (4, 3, 3, 2)),
            ("divisive_norm-1d", 3, SIGNAL),
            ("divisive_norm-3d-even", 2, VOLUME),
        ]
    ),
]
