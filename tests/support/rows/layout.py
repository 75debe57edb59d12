"""The rows of the ops that move elements."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support.rows.common import LAST, ODD, Linear, first


def fold(x, block=2):
    return np.concatenate(
        [x[:, i::block, j::block] for i in range(block) for j in range(block)], -1
    )


def unfold(x, block=2):
    n, h, w, c = x.shape
    image = np.empty((n, h * block, w * block, c // block**2))
    for offset, part in enumerate(np.split(x, block**2, -1)):
        image[:, offset // block :: block, offset % block :: block] = part
    return image


ROWS = [
    Linear(
        "transform",
        partial(jco.transform, permutation=(0, 2, 1), padding=((0, 0), (1, 2), (0, 1)), scale=-2.0),
        lambda x: -2 * np.pad(x.transpose(0, 2, 1), ((0, 0), (1, 2), (0, 1))),
        (ODD,),
        (4, 4),
        transformed=True,
    ),
    Linear(
        "transform-batch",
        partial(jco.transform, permutation=(3, 1, 0, 2)),
        lambda x: x.transpose(3, 1, 0, 2),
        (LAST,),
    ),
    Linear(
        "space_to_depth",
        partial(jco.space_to_depth, block=2),
        fold,
        ((4, 4, 6, 3),),
        transformed=True,
    ),
    Linear(
        "space_to_depth-first",
        partial(jco.space_to_depth, block=2, channels_first=True),
        first(fold),
        ((4, 3, 4, 6),),
    ),
    Linear(
        "depth_to_space", partial(jco.depth_to_space, block=2), unfold, (LAST,), transformed=True
    ),
    Linear(
        "depth_to_space-first",
        partial(jco.depth_to_space, block=2, channels_first=True),
        first(unfold),
        ((4, 8, 2, 3),),
    ),
]
