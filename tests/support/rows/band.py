"""The rows of the band ops."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support.harness import Row
from support.rows.common import FIRST, LAST, ODD, Linear
from support.rows.pointwise import ACTIVATIONS


def join(*arrays, **options):
    return jco.band_concat(arrays, **options)


ROWS = [
    Linear("band_bias", jco.band_bias, np.add, (LAST, (8,)), transformed=True),
    Linear("band_bias-odd", jco.band_bias, np.add, (ODD, (5,))),
    Linear(
        "band_bias-first",
        partial(jco.band_bias, axis=1),
        lambda x, b: x + b[:, None, None],
        (FIRST, (3,)),
    ),
    Row(
        "band_bias-relu",
        partial(jco.band_bias, activation="relu"),
        lambda x, b: np.maximum(x + b, 0),
        (LAST, (8,)),
        calls=(1, 3),
        transformed=True,
    ),
    Row(
        "band_bias-silu-first",
        partial(jco.band_bias, axis=1, activation="silu"),
        lambda x, b: ACTIVATIONS["silu"](x + b[:, None, None]),
        (FIRST, (3,)),
        calls=(1, 2),
    ),
    Linear("band_mean", jco.band_mean, lambda x: x.mean((1, 2)), (LAST,), (1, 0), transformed=True),
    Linear("band_mean-odd", jco.band_mean, lambda x: x.mean(1), (ODD,), (1, 0)),
    Row(
        "band_mean-first",
        lambda x, scale: jco.band_mean(x, axis=1, scale=scale, keepdims=True),
        lambda x, scale: scale * x.mean((2, 3), keepdims=True),
        (FIRST, ()),
    ),
    Linear(
        "item_mean", jco.item_mean, lambda x: x.mean((1, 2, 3)), (LAST,), (1, 0), transformed=True
    ),
    Linear(
        "band_concat",
        join,
        lambda *xs: np.concatenate(xs, -1),
        (LAST, (4, 2, 3, 16)),
        (1, 2),
        transformed=True,
    ),
    Linear(
        "band_concat-first",
        partial(join, axis=1),
        lambda *xs: np.concatenate(xs, 1),
        (FIRST, (4, 1, 2, 4)),
        (1, 2),
    ),
    Linear(
        "band_concat-odd-cut",
        partial(join, max_bands=7),
        lambda *xs: np.concatenate(xs, -1)[..., :7],
        (ODD, (4, 3, 3), (4, 3, 2)),
        (1, 2),
    ),
    Linear(
        "band_select",
        lambda x: jco.band_select(x, 8, 16),
        lambda x: x[..., 8:16],
        ((4, 3, 24),),
        transformed=True,
    ),
    Linear("band_select-odd", lambda x: jco.band_select(x, 1, 4), lambda x: x[..., 1:4], (LAST,)),
    Linear(
        "band_select-first",
        lambda x: jco.band_select(x, 1, 2, axis=1),
        lambda x: x[:, 1:2],
        (FIRST,),
    ),
]
