"""The rows of the spatial transformer."""

from functools import partial

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import accumulator
from support import oracles
from support.harness import Row
from support.rows.common import IMAGE, VOLUME, Linear, first


def sample_row(name, shape, *, align_corners, channels_first=False, **options):
    """The points are scaled to lie inside and outside, and never on a pixel's centre."""
    oracle = partial(oracles.grid_sample, align_corners=align_corners)
    oracle = first(oracle) if channels_first else oracle
    volume = dict(shapes=(shape, (4, 2, 1, 2, 3)), backend="native")
    image = dict(shapes=(shape, (4, 2, 3, 2)), native_calls=(1, 2))
    return Row(
        name,
        lambda x, grid: jco.grid_sample(
            x,
            grid.astype(accumulator(grid.dtype)) * 0.37,
            "bilinear",
            "zeros",
            align_corners,
            channels_first=channels_first,
        ).astype(x.dtype),
        lambda x, grid: oracle(x, grid * 0.37),
        calls=(1, 2),
        **(volume if len(shape) == 5 else image),
        **options,
    )


ROWS = [
    *(
        Linear(
            f"affine_grid{'-aligned' * aligned}",
            lambda theta, aligned=aligned: jco.affine_grid(theta, (3, 4), aligned).astype(
                theta.dtype
            ),
            partial(oracles.affine_grid, size=(3, 4), align_corners=aligned),
            ((4, 2, 3),),
            transformed=not aligned,
        )
        for aligned in (False, True)
    ),
    sample_row("grid_sample", IMAGE, align_corners=False, transformed=True),
    sample_row("grid_sample-aligned-first", (4, 2, 4, 3), align_corners=True, channels_first=True),
    sample_row("grid_sample-volume", VOLUME, align_corners=False, second_order=False),
]
