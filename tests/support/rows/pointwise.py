"""The rows of arithmetic and activations."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support.harness import Row
from support.rows.common import FIRST, LAST, ODD, Linear


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "clipped_relu": lambda x: np.clip(x, 0, 6),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu_exact": lambda x: x * np.vectorize(math.erfc)(-x / np.sqrt(2)) / 2,
    "sqrt": np.sqrt,
    "complement": lambda x: 1 - x,
    "identity": lambda x: x,
}
NOT_IN_FLOAT64 = (
    "gelu",
    "gelu_exact",
    "softplus",
    "mish",
    "leaky_relu",
    "hard_sigmoid",
    "hard_swish",
)
BINARIES = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}

ROWS = [
    Linear("gate_bias", jco.gate_bias, np.add, (LAST, (4, 1, 1, 8)), transformed=True),
    Linear("gate_bias-first", jco.gate_bias, np.add, (FIRST, (4, 3, 1, 1))),
    Linear("gate_bias-item", jco.gate_bias, np.add, (LAST, (4, 1, 1, 1))),
    Linear("gate_bias-pixel", jco.gate_bias, np.add, (FIRST, (4, 1, 2, 4))),
    Row(
        "weighted_sum",
        lambda x, y, z, w: jco.weighted_sum([x, y, z], w),
        lambda x, y, z, w: w[0] * x + w[1] * y + w[2] * z,
        (LAST, LAST, (8,), (3,)),
        (1, 10),
        transformed=True,
    ),
    Linear("weighted_sum-outer", lambda *xs: jco.weighted_sum(xs), np.add, ((4, 1), (8,)), (1, 2)),
    Linear(
        "weighted_sum-many",
        lambda *xs: jco.weighted_sum(xs),
        lambda *xs: sum(xs),
        (ODD,) * 10,
        (2, 0),
    ),
    Row("square", partial(jco.square, scale=0.5), lambda x: x * x / 2, (LAST,), transformed=True),
    *(
        Row(
            f"binary-{op}",
            partial(jco.binary, op=op),
            expected,
            (LAST, (4, 1, 1, 8)),
            {"add": (1, 1), "mul": (1, 3)}.get(op, (1, 0)),
            transformed=op in ("mul", "max"),
        )
        for op, expected in BINARIES.items()
    ),
    Row(
        "binary-mul-scaled",
        lambda x, y, s: jco.binary(x, y, "mul", x_scale=s, y_scale=3),
        lambda x, y, s: s * x * 3 * y,
        ((4, 3, 1, 1), FIRST, ()),
        (1, 5),
    ),
    Row(
        "binary-min-scaled",
        partial(jco.binary, op="min", x_scale=-1.0, y_scale=-1.0),
        lambda x, y: np.minimum(-x, -y),
        ((5,), ODD),
        (3, 4),
    ),
    *(
        Row(
            f"activation-{kind}",
            partial(jco.activation, kind=kind),
            expected,
            (LAST,),
            {"identity": (0, 0), "relu": (1, 2)}.get(kind, (1, 1)),
            positive=kind == "sqrt",
            float64=kind not in NOT_IN_FLOAT64,
            transformed=kind == "tanh",
        )
        for kind, expected in ACTIVATIONS.items()
    ),
    Row(
        "activation-ceiling",
        partial(jco.activation, kind="clipped_relu", coef=1.3),
        lambda x: np.clip(x, 0, 1.3),
        (ODD,),
    ),
    Row(
        "activation-alpha",
        partial(jco.activation, kind="elu", coef=0.3),
        lambda x: np.where(x > 0, x, 0.3 * np.expm1(x)),
        (ODD,),
    ),
    Row(
        "custom_activation",
        jco.custom_activation(jnp.sin, jnp.cos),
        np.sin,
        (LAST,),
        (0, 0),
        transformed=True,
    ),
]
