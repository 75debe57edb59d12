"""The rows of the convolutions."""

import dataclasses
from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row
from support.rows.common import BANDS, IMAGE, LAST, SIGNAL, VOLUME, Linear, first
from support.rows.pointwise import ACTIVATIONS

conv = partial(jco.conv, precision="highest")
conv_transpose = partial(jco.conv_transpose, precision="highest")


def conv_row(name, shapes, pairs, *, transformed=False, padding="SAME", **geometry):
    native_calls = (1, 2) if shapes[1][-2] == 1 else None
    ours = partial(conv, padding=padding, **geometry)
    oracle = partial(oracles.conv, padding=pairs, **geometry)
    row = Row(name, ours, oracle, shapes, (1, 2), slack=2, transformed=transformed)
    return dataclasses.replace(row, native_calls=native_calls)


def transposed_row(name, shapes, crop, *, transformed=False, strides, dilation=1, groups=1, **rest):
    geometry = dict(strides=strides, dilation=dilation, groups=groups)
    oracle = partial(oracles.conv_transpose, crop=crop, **geometry)
    ours = partial(conv_transpose, **geometry, **rest)
    return Row(name, ours, oracle, shapes, (1, 2), slack=2, transformed=transformed)


ROWS = [
    conv_row("conv", (IMAGE, (3, 3, 3, 2)), [(0, 1), (1, 1)], strides=2, transformed=True),
    conv_row("conv-1d", (SIGNAL, (3, 2, 3)), [(5, 1)], padding=[(5, 1)], dilation=2),
    conv_row("conv-depthwise", (SIGNAL, (3, 1, 2)), [(1, 1)], strides=2, groups=2),
    conv_row("conv-3d", (VOLUME, (2, 2, 3, 1, 4)), 0, padding="valid", groups=2),
    Row(
        "conv-flipped-first",
        partial(conv, padding=1, flip_kernel=True, channels_first=True),
        first(lambda x, w: oracles.conv(x, w[::-1, ::-1], padding=1)),
        ((4, 2, 3, 4), (2, 3, 2, 3)),
        (1, 2),
        slack=2,
    ),
    Row(
        "conv-residual-relu",
        lambda x, w, b, r: conv(x, w / 8, b, residual=r, activation="relu"),
        lambda x, w, b, r: np.maximum(oracles.conv(x, w / 8, padding=[(1, 1)]) + b + r, 0),
        ((4, 3, 8), (3, 8, 8), BANDS, (4, 3, 8)),
        (2, 6),
        slack=2,
        transformed=True,
    ),
    Row(
        "conv-tanh",
        lambda x, w, b: conv(x, w / 8, b, activation="tanh"),
        lambda x, w, b: np.tanh(oracles.conv(x, w / 8) + b),
        (LAST, (1, 1, 8, 8), BANDS),
        (2, 5),
        slack=4,
    ),
    Row(
        "conv-depthwise-silu",
        lambda x, w, b: conv(x, w / 4, b, padding="CAUSAL", groups=2, activation="silu"),
        lambda x, w, b: ACTIVATIONS["silu"](oracles.conv(x, w / 4, padding=[(2, 0)], groups=2) + b),
        (SIGNAL, (3, 1, 2), (2,)),
        (1, 3),
        slack=4,
        transformed=True,
        backend="native",
    ),
    Row(
        "conv_transpose-depthwise",
        partial(conv_transpose, strides=2, groups=2),
        partial(oracles.conv_transpose, crop=[(0, 1)], strides=2, groups=2),
        (SIGNAL, (3, 1, 2)),
        (1, 2),
        slack=2,
        backend="native",
    ),
    transposed_row(
        "conv_transpose",
        ((4, 2, 3, 2), (3, 2, 3, 2)),
        [(0, 1), (0, 0)],
        strides=2,
        transformed=True,
    ),
    transposed_row(
        "conv_transpose-1d",
        (SIGNAL, (3, 3, 2)),
        [(1, -1)],
        strides=2,
        dilation=3,
        padding=1,
        output_padding=2,
    ),
    transposed_row(
        "conv_transpose-3d",
        (VOLUME, (2, 1, 2, 1, 2)),
        0,
        strides=(1, 2, 2),
        groups=2,
        padding="VALID",
    ),
    Linear(
        "im2col",
        partial(jco.im2col, window_shape=(2, 2), strides=(1, 2), padding=1, dilation=(2, 1)),
        lambda x: oracles.windows(x, (2, 2), (1, 2), 1, (2, 1)).reshape(len(x), 4, 3, -1),
        (IMAGE,),
        transformed=True,
    ),
]
