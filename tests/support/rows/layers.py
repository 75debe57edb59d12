"""The rows of the layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support import layer_oracles as oracles
from support.harness import Row

IMAGE, SIGNAL, VOLUME = (4, 4, 5, 3), (4, 7, 2), (4, 2, 3, 3, 2)
WIDE, BANDS = (4, 2, 3, 8), (8,)
ENERGY = dict(alpha=0.5, beta=0.75, k=2.0)

conv = partial(jco.conv, precision="highest")
conv_transpose = partial(jco.conv_transpose, precision="highest")
Linear = partial(Row, linear=True)
Norm = partial(Row, calls=(1, 2), slack=4)


def first(f, images=1):
    """The same function on arrays with their channels first."""

    def moved(*arrays):
        last = [np.moveaxis(x, 1, -1) for x in arrays[:images]]
        return np.moveaxis(f(*last, *arrays[images:]), -1, 1)

    return moved


def conv_row(name, shapes, pairs, *, transformed=False, padding="SAME", **geometry):
    ours = partial(conv, padding=padding, **geometry)
    oracle = partial(oracles.conv, padding=pairs, **geometry)
    return Row(name, ours, oracle, shapes, (1, 2), slack=2, transformed=transformed)


def transposed_row(name, shapes, crop, *, transformed=False, strides, dilation=1, groups=1, **rest):
    geometry = dict(strides=strides, dilation=dilation, groups=groups)
    oracle = partial(oracles.conv_transpose, crop=crop, **geometry)
    ours = partial(conv_transpose, **geometry, **rest)
    return Row(name, ours, oracle, shapes, (1, 2), slack=2, transformed=transformed)


CONVOLUTIONS = [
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
        (WIDE, (1, 1, 8, 8), BANDS),
        (2, 5),
        slack=4,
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


def max_oracle(shape, strides, padding):
    return lambda x: oracles.windows(x, shape, strides, padding, fill=-np.inf).max(-1)


def pool_row(name, op, oracle, shape, *arguments, transformed=False, **options):
    is_max = op is jco.max_pool
    return Row(
        name,
        lambda x: op(x, *arguments, **options),
        oracle,
        (shape,),
        (1, 1 + is_max),
        linear=not is_max,
        native_calls=(1, 1 + is_max),
        transformed=transformed,
    )


POOLS = [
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
]


def batch_oracle(x, scale, bias, axes=(0, 1, 2)):
    return oracles.standardise(x, axes, 1e-5) * scale + bias


def group_oracle(x, scale, bias):
    y = oracles.standardise(x.reshape(len(x), -1, 2, 3), (1, 3)).reshape(x.shape) * scale + bias
    return y / (1 + np.exp(-y))


NORMS = [
    Norm(
        "batch_norm",
        lambda *a: jco.batch_norm(*a)[0],
        batch_oracle,
        (WIDE, BANDS, BANDS),
        native_calls=(2, 4),
        transformed=True,
    ),
    Norm(
        "batch_norm-residual-relu",
        lambda x, scale, bias, r: jco.batch_norm(x, scale, bias, residual=r, activation="relu")[0],
        lambda x, scale, bias, r: np.maximum(batch_oracle(x, scale, bias) + r, 0),
        (WIDE, BANDS, BANDS, WIDE),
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
        (WIDE, *[BANDS] * 4, WIDE),
        calls=(1, 9),
    ),
    Norm(
        "layer_norm",
        jco.layer_norm,
        lambda x, scale, bias: oracles.standardise(x, -1) * scale + bias,
        ((4, 2, 16), (16,), (16,)),
        transformed=True,
    ),
    Norm("layer_norm-odd", jco.layer_norm, lambda x: oracles.standardise(x, -1), ((4, 3, 5),)),
    Norm(
        "rms_norm",
        jco.rms_norm,
        lambda x, scale: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
        (WIDE, BANDS),
    ),
    Norm(
        "instance_norm",
        jco.instance_norm,
        lambda x, scale, bias: oracles.standardise(x, (1, 2)) * scale + bias,
        (IMAGE, (3,), (3,)),
        calls=(2, 7),
        native_calls=(1, 2),
    ),
    Norm(
        "group_norm",
        lambda x, scale, bias: jco.group_norm(x, 2, scale, bias, activation="silu"),
        group_oracle,
        ((4, 3, 6), (6,), (6,)),
        calls=(2, 9),
        native_calls=(1, 2),
        transformed=True,
    ),
    Row(
        "local_response_norm",
        partial(jco.local_response_norm, size=3, **ENERGY),
        partial(oracles.local_response_norm, size=3, **ENERGY),
        (WIDE,),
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


def keep(shape):
    with jax.ensure_compile_time_eval():
        return np.asarray(jax.random.bernoulli(jax.random.key(0), 0.75, shape))


def sample_row(name, shape, *, align_corners, channels_first=False, **options):
    """The points are scaled to lie inside and outside, and never on a pixel's centre."""
    oracle = partial(oracles.grid_sample, align_corners=align_corners)
    oracle = first(oracle) if channels_first else oracle
    return Row(
        name,
        lambda x, grid: jco.grid_sample(
            x,
            grid.astype(jnp.result_type(grid, "f")) * 0.37,
            "bilinear",
            "zeros",
            align_corners,
            channels_first=channels_first,
        ).astype(x.dtype),
        lambda x, grid: oracle(x, grid * 0.37),
        (shape, (4, 2, 3, 2)),
        (1, 2),
        native_calls=(1, 2),
        **options,
    )


OTHERS = [
    Row(
        "softmax",
        jco.softmax,
        partial(oracles.softmax, axis=-1),
        (WIDE,),
        (1, 2),
        slack=2,
        transformed=True,
    ),
    Row(
        "log_softmax-axes",
        partial(jco.log_softmax, axis=(3, 1)),
        lambda x: np.log(oracles.softmax(x, (1, 3))),
        ((4, 2, 3, 3, 2),),
        (1, 2),
        slack=4,
    ),
    Linear(
        "dropout",
        lambda x: jco.dropout(jax.random.key(0), x, 0.25),
        lambda x: np.where(keep(x.shape), x / 0.75, 0),
        (WIDE,),
    ),
    *(
        Linear(
            f"affine_grid{'-aligned' * aligned}",
            partial(jco.affine_grid, size=(3, 4), align_corners=aligned),
            partial(oracles.affine_grid, size=(3, 4), align_corners=aligned),
            ((4, 2, 3),),
            transformed=not aligned,
        )
        for aligned in (False, True)
    ),
    sample_row("grid_sample", IMAGE, align_corners=False, transformed=True),
    sample_row("grid_sample-aligned-first", (4, 2, 4, 3), align_corners=True, channels_first=True),
]

LAYERS = CONVOLUTIONS + POOLS + NORMS + OTHERS
