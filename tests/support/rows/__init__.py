"""The table of ops. Each row is tested for its values, gradients and custom calls."""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support.harness import Row
from support.rows.layers import LAYERS
from support.rows.recurrent import SEQUENCES

LAST, FIRST, ODD = (4, 2, 3, 8), (4, 3, 2, 4), (4, 3, 5)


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
    "sqrt": np.sqrt,
    "complement": lambda x: 1 - x,
    "identity": lambda x: x,
}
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
}
BINARIES = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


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


def channels_first(f):
    return lambda x: np.moveaxis(f(np.moveaxis(x, 1, -1)), -1, 1)


def join(*arrays, **options):
    return jco.band_concat(arrays, **options)


Linear = partial(Row, linear=True)

BAND = [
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

ARITHMETIC = [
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
]

ELEMENTWISE = [
    *(
        Row(
            f"activation-{kind}",
            partial(jco.activation, kind=kind),
            expected,
            (LAST,),
            {"identity": (0, 0), "relu": (1, 2)}.get(kind, (1, 1)),
            positive=kind == "sqrt",
            float64=kind not in ("gelu", "softplus"),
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

REDUCING = [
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

LAYOUT = [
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
        channels_first(fold),
        ((4, 3, 4, 6),),
    ),
    Linear(
        "depth_to_space", partial(jco.depth_to_space, block=2), unfold, (LAST,), transformed=True
    ),
    Linear(
        "depth_to_space-first",
        partial(jco.depth_to_space, block=2, channels_first=True),
        channels_first(unfold),
        ((4, 8, 2, 3),),
    ),
]

ROWS = BAND + ARITHMETIC + ELEMENTWISE + REDUCING + LAYOUT + SEQUENCES + LAYERS
NATIVE = [
    dataclasses.replace(row, name=f"{row}-native", route="native", calls=row.native_calls)
    for row in ROWS
    if row.native_calls
]
ROUTED = ROWS + NATIVE
TRANSFORMED = [row for row in ROUTED if row.transformed]
BY_NAME = {row.name: row for row in ROUTED}
