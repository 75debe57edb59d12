"""The rows of the eight-bit convolution. Its first two inputs only give it integers."""

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row

STEP = 0.0625 + 2**-16  # No input lies on a multiple, where differences would see a jump.


def call(x, kernel, scale, bias, residual):
    x, kernel = (jnp.floor(a.astype("float32") / STEP).astype("int8") for a in (x, kernel))
    after = dict(residual=residual, residual_scale=0.5, activation="relu", dtype=residual.dtype)
    return jco.quantized_conv(x, kernel, scale / 2048, bias, strides=2, **after)


def expected(x, kernel, scale, bias, residual):
    sums = oracles.conv(np.floor(x / STEP), np.floor(kernel / STEP), strides=2, padding=1)
    return np.maximum(sums * scale / 2048 + bias + residual / 2, 0)


def row(name, features, backend):
    shapes = (4, 5, 3), (3, 3, features), (features,), (features,), (4, 3, features)
    return Row(name, call, expected, shapes, slack=2, transformed=True, backend=backend)


ROWS = [row("quantized_conv", 2, "cudnn"), row("quantized_conv-native", 8, "native")]
