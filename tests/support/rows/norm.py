"""The rows of the norms."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row
from support.rows.common import BANDS, IMAGE, LAST

Norm = partial(Row, calls=(1, 2), slack=4)


def batch_oracle(x, scale, bias, axes=(0, 1, 2)):
    return oracles.standardise(x, axes, 1e-5) * scale + bias


def counted(x):
    """A mask for each pixel, which no small step of `x` changes."""
    return x[..., :1] > -0.3001


def masked_oracle(x, scale, bias, residual):
    statistics = dict(axis=(0, 1, 2), where=counted(x))
    z = (x - x.mean(**statistics)) / np.sqrt(x.var(**statistics) + 1e-5)
    return np.maximum(z * scale + bias + residual, 0)


def group_oracle(x, scale, bias):
    y = oracles.standardise(x.reshape(len(x), -1, 2, 3), (1, 3)).reshape(x.shape) * scale + bias
    return y / (1 + np.exp(-y))


ROWS = [
    Norm(
        "batch_norm",
        lambda *a: jco.batch_norm(*a)[0],
        batch_oracle,
        (LAST, BANDS, BANDS),
        native_calls=(2, 4),
        transformed=True,
    ),
    Norm(
        "batch_norm-residual-relu",
        lambda x, scale, bias, r: jco.batch_norm(x, scale, bias, residual=r, activation="relu")[0],
        lambda x, scale, bias, r: np.maximum(batch_oracle(x, scale, bias) + r, 0),
        (LAST, BANDS, BANDS, LAST),
        native_calls=(2, 4),
        transformed=True,
    ),
    Norm(
        "batch_norm-mask",
        lambda x, scale, bias, r: jco.batch_norm(
            x, scale, bias, residual=r, activation="relu", mask=counted(x)
        )[0],
        masked_oracle,
        (LAST, BANDS, BANDS, LAST),
        calls=(8, 14),
        native_calls=(2, 4),
        transformed=True,
    ),
    Norm(
        "batch_norm-relu-first",
        lambda x: jco.batch_norm(x, axis=1, activation="relu")[0],
        lambda x: np.maximum(batch_oracle(x, 1, 0, (0, 2)), 0),
        ((4, 3, 5),),
    ),
    Norm(
        "batch_norm-per_activation",
        lambda *a: jco.batch_norm(*a, axis=(1, 2), activation="tanh")[0],
        lambda *a: np.tanh(batch_oracle(*a, 0)),
        ((4, 3, 5), (3, 5), (3, 5)),
        calls=(2, 3),
    ),
    Norm(
        "batch_norm_inference",
        lambda x, m, v, s, b, r: jco.batch_norm_inference(
            x, m, v * v, s, b, residual=r, activation="relu"
        ),
        lambda x, m, v, s, b, r: np.maximum((x - m) / np.sqrt(v * v + 1e-5) * s + b + r, 0),
        (LAST, *[BANDS] * 4, LAST),
        calls=(1, 9),
    ),
    Norm(
        "layer_norm",
        jco.layer_norm,
        lambda x, scale, bias: oracles.standardise(x, -1) * scale + bias,
        ((4, 2, 16), (16,), (16,)),
        calls=(2, 3),
        transformed=True,
    ),
    Norm(
        "layer_norm-odd",
        jco.layer_norm,
        lambda x: oracles.standardise(x, -1),
        ((4, 3, 5),),
        calls=(2, 3),
    ),
    Norm(
        "rms_norm",
        jco.rms_norm,
        lambda x, scale: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
        (LAST, BANDS),
    ),
    Norm(
        "instance_norm",
        jco.instance_norm,
        lambda x, scale, bias: oracles.standardise(x, (1, 2)) * scale + bias,
        (IMAGE, (3,), (3,)),
        calls=(3, 8),
        native_calls=(1, 2),
    ),
    Norm(
        "instance_norm-per_item",
        partial(jco.instance_norm, activation="tanh"),
        lambda x, scale, bias: np.tanh(oracles.standardise(x, 1) * scale[:, None] + bias),
        ((4, 5, 3), (4, 3), (3,)),
        calls=(3, 10),
        native_calls=(1, 2),
    ),
    Norm(
        "group_norm",
        lambda x, scale, bias: jco.group_norm(x, 2, scale, bias, activation="silu"),
        group_oracle,
        ((4, 3, 6), (6,), (6,)),
        calls=(3, 10),
        native_calls=(1, 2),
        transformed=True,
    ),
]
