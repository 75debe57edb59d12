"""Keeps the tables of docs/support.md true."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support.harness import ROOT, launches, lower_for_cuda, lowered_on

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import settings

pytestmark = [pytest.mark.every_case, pytest.mark.real_rules]
PAGE = ROOT / "docs" / "support.md"


def read_table(section):
    return {
        op: [cell.strip() for cell in line.split("|")[2:-1]]
        for line in section.splitlines()
        if line.startswith("| `")
        for op in re.findall(r"`(\w+)`", line.split("|")[1])
    }


AUTO, KERNELS, CUDNN = map(read_table, PAGE.read_text().split("## ")[1:])
SHAPE = (2, 8, 8, 16)


def ones(x, *shape):
    return jnp.ones(shape, x.dtype)


def weights(x, cell, **sizes):
    return jco.init_rnn(jax.random.key(0), cell, 16, 8, dtype=x.dtype, **sizes)


def ctc(x, length=2, op=jco.ctc_loss):
    labels = jnp.ones((x.shape[1], length), int)
    return op(x[0], 0 * x[0, ..., 0], labels, 0 * labels)


def transducer(x):
    labels = jnp.ones((len(x), x.shape[2] - 1), int)
    return jco.transducer_loss(x, 0 * x[..., 0, 0], labels, 0 * labels)


def quantized(x, narrow="int8", window=1, groups=1, features=16):
    kernel = jnp.ones((1, window, x.shape[-1] // groups, features), narrow)
    options = dict(groups=groups, implementation=settings.ambient.value.implementation)
    return jco.quantized_conv(x.astype(narrow), kernel, x.max(), dtype=x.dtype, **options)


def fp8_on_ampere(f, x):
    with jco.options(compute_capability=(8, 0)):
        return f(x, "float8_e4m3fn")


def backward(f):
    def gradient(x):
        with jco.options(deterministic=True):
            return jax.grad(lambda x: f(x).sum())(x)

    return gradient


# Each op on one array. Those that are missing take it alone.
CALLS = {
    "band_bias": lambda x: jco.band_bias(x, ones(x, 16)),
    "gate_bias": lambda x: jco.gate_bias(x, x[:, :1, :1]),
    "weighted_sum": lambda x: jco.weighted_sum([x, -x]),
    "binary": lambda x: jco.binary(x, -x, "mul"),
    "activation": partial(jco.activation, kind="relu"),
    "reduce": partial(jco.reduce, op="sum", axis=(1, 2)),
    "arg_reduce": partial(jco.arg_reduce, op="max", axis=1),
    "band_concat": lambda x: jco.band_concat([x, x]),
    "band_select": partial(jco.band_select, start=0, stop=8),
    "transform": partial(jco.transform, scale=2.0),
    "space_to_depth": partial(jco.space_to_depth, block=2),
    "depth_to_space": partial(jco.depth_to_space, block=2),
    "ctc_loss": ctc,
    "ctc_align": lambda x: ctc(x, op=jco.ctc_align)[1],
    "ctc_greedy_decode": lambda x: jco.ctc_greedy_decode(x[0], 0 * x[0, ..., 0]),
    "transducer_loss": transducer,
    "scan": lambda x, f=jnp.sin: jco.scan(lambda h, x: (f(h) + x, h), x[0], x)[1],
    "linear_recurrence": lambda x: jco.linear_recurrence(x, x),
    **{
        op: lambda x, op=op: getattr(jco, op)(x[0], weights(x, op)) for op in ("lstm", "gru", "rnn")
    },
    **{
        op: lambda x, op=op, **options: getattr(jco, op)(x, ones(x, 3, 3, 16, 16), **options)
        for op in ("conv", "conv_transpose")
    },
    **{
        op: partial(getattr(jco, op), size=4)
        for op in ("adaptive_max_pool", "adaptive_avg_pool", "resize")
    },
    **{
        op: partial(getattr(jco, op), window_shape=(2, 2))
        for op in ("im2col", "max_pool", "avg_pool")
    },
    "quantize": partial(jco.quantize, scale=0.5),
    "quantized_conv": quantized,
    "batch_norm_inference": lambda x: jco.batch_norm_inference(x, ones(x, 16), ones(x, 16)),
    "group_norm": partial(jco.group_norm, num_groups=2),
    "local_response_norm": partial(jco.local_response_norm, size=3),
    "divisive_norm": partial(jco.divisive_norm, size=3),
    "dropout": partial(jco.dropout, jax.random.key(0), rate=0.5),
    "affine_grid": lambda x: jco.affine_grid(x[:, 0, :2, :3], (4, 4)),
    "dot_product_attention": lambda x, **options: jco.dot_product_attention(x, x, x, **options),
    "multi_head_attention": lambda x, **options: jco.multi_head_attention(
        *[x[:, :, 0]] * 3,
        jco.AttentionWeights(*[ones(x, x.shape[3], 2, x.shape[3])] * 3, ones(x, 2, x.shape[3], 4)),
        **options,
    ),
    "grid_sample": lambda x, **options: jco.grid_sample(x[..., :4], x[..., :2], **options),
}
DROPOUT = dict(dropout_rng=jax.random.key(0), dropout_rate=0.5)
LOCAL = "sizes to 16, beta from 0.01 and k from 1e-5"
# For each case that a backend cannot run: words of the error, and such a call, given the op's own.
PAST = {
    "float64": ("no float64", lambda f, x: f(x.astype("float64"))),
    "float32": ("no float32", lambda f, x: f(x)),
    "a head size over 256": (
        "head sizes to 256",
        lambda f, x: f(jnp.tile(x, 17).astype("bfloat16")),
    ),
    "dropout": ("dropout", lambda f, x: f(x.astype("bfloat16"), **DROPOUT)),
    "a projection": ("no projection", lambda f, x: jco.lstm(x[0], weights(x, "lstm", proj_size=4))),
    "weights too large for the chip": (
        "do not fit on the chip",
        lambda f, x: jco.gru(x[0], [jco.RNNWeights(ones(x, 3072, 16), ones(x, 3072, 1024))]),
    ),
    "a body that does not qualify": ("goes through sort", lambda f, x: f(x, jnp.sort)),
    "a traced `epsilon`": ("epsilon as a constant", lambda f, x: f(x, epsilon=x.max())),
    "several channels in a group": (
        "channel in each group",
        lambda f, x: f(x, implementation=settings.ambient.value.implementation),
    ),
    "a window of over 32 places along an axis": ("up to 32", lambda f, x: f(x, window=33)),
    "several groups in FP8": ("takes one group", lambda f, x: f(x, "float8_e4m3fn", groups=2)),
    "output channels that are no multiple of 8": ("multiple of 8", lambda f, x: f(x, features=4)),
    "FP8 below compute capability 8.9": ("FP8 needs", fp8_on_ampere),
    "dilation": ("no dilation", lambda f, x: f(x, dilation=2)),
    "a `size` that does not divide the input's": ("must divide", lambda f, x: f(x, size=3)),
    "a volume": ("no volumes", lambda f, x: jco.grid_sample(x[None], x[None, ..., :3])),
    "a volume's grid": ("no volumes", lambda f, x: jco.affine_grid(x[:, 0, :3, :4], (4, 4, 4))),
    "a group of thousands of channels": ("too wide", lambda f, x: f(jnp.tile(x, 256))),
    "gelu in float64": ("no float64 gelu", lambda f, x: f(x.astype("float64"), kind="gelu")),
    "softplus in float64": (
        "no float64 softplus",
        lambda f, x: f(x.astype("float64"), kind="softplus"),
    ),
    "over 2,047 labels": ("up to 2047 labels", lambda f, x: f(x, 2048)),
    "`resets`": (
        "cannot reset a state",
        lambda f, x: jco.gru(x[0], weights(x, "gru"), resets=x[0, ..., 0]),
    ),
    "a projection that does not shrink the state": (
        "projects only to a smaller size",
        lambda f, x: jco.lstm(x[0], weights(x, "lstm", proj_size=9)),
    ),
    "an item of 2^31 elements or more": (
        "under 2^31 elements",
        lambda f, x: f(jnp.broadcast_to(x[0, 0, 0], (1, 2**14, 2**13, 16))),
    ),
    "a window that lies wholly in padding": ("wholly in padding", lambda f, x: f(x, padding=2)),
    "a `size` over 16": (LOCAL, lambda f, x: f(x, size=17)),
    "a `beta` under 0.01": (LOCAL, lambda f, x: f(x, beta=0.009)),
    "a `k` under 1e-5": (LOCAL, lambda f, x: f(x, k=9e-6)),
    "a traced coefficient": ("alpha, beta and k as constants", lambda f, x: f(x, alpha=x.max())),
    "a traced `coef`": ("coef as a finite constant", lambda f, x: f(x, kind="elu", coef=x.max())),
    "a traced `rate`": ("rate as a constant", lambda f, x: f(x, rate=x.max())),
    "a deterministic gradient": ("not deterministic", lambda f, x: backward(f)(x)),
    "any mode other than bilinear with zeros": (
        'only with "bilinear" and "zeros"',
        lambda f, x: f(x, padding_mode="border"),
    ),
}


def call(op):
    return CALLS.get(op, getattr(jco, op))


def test_every_op_has_a_row():
    functions = (getattr(jco, name) for name in jco.__all__ if name.islower())
    ops = {f.__name__ for f in functions if "implementation" in inspect.signature(f).parameters}
    assert set(AUTO) == ops - {"options", "custom_activation"} | {"multi_head_attention"}
    lacking = re.search(r"cuDNN has no ([^.]*)", PAGE.read_text())[1]
    assert set(CUDNN) == set(AUTO) - set(re.findall(r"`(\w+)`", lacking))


# Large arrays, and arguments with which a kernel wins.
LARGE = (64, 64, 64, 128)
WINNING = {
    **{op: lambda x, op=op: call(op)(x[..., :16]) for op in ("band_bias", "lstm", "gru", "rnn")},
    "conv": lambda x: jco.conv(x, ones(x, 3, 3, 128, 16), dilation=2),
    "conv_transpose": lambda x: jco.conv_transpose(x, ones(x, 3, 3, 16, 128), strides=2),
    "avg_pool": partial(jco.avg_pool, window_shape=(3, 3), strides=2),
    "batch_norm": lambda x: jco.batch_norm(x, activation="relu")[0],
    "batch_norm_inference": lambda x: call("batch_norm_inference")(x[..., :16]),
    "group_norm": partial(jco.group_norm, num_groups=2, activation="silu"),
    "instance_norm": partial(jco.instance_norm, activation="relu"),
    **{op: partial(call(op), size=24) for op in ("adaptive_max_pool", "adaptive_avg_pool")},
    "resize": partial(jco.resize, size=32),
    "multi_head_attention": lambda x: call("multi_head_attention")(x.reshape(8, 512, 64, 128)),
}


@pytest.mark.parametrize("op", AUTO)
def test_what_auto_takes(op, dtype):
    f, listed = WINNING.get(op, call(op)), AUTO[op][dtype.itemsize // 4]

    def step(x):
        return jax.value_and_grad(lambda x: jax.tree.leaves(f(x))[0].astype("f").sum())(x)

    x = jax.ShapeDtypeStruct(LARGE, dtype)
    assert jco.explain(step, x)[0].implementation == listed
    assert listed in lowered_on(step, x)
    if listed == "native":
        entries = [each["entry"] for each in launches(lower_for_cuda(step, x))]
        assert all(entry.startswith(KERNELS[op][0]) for entry in entries)


@pytest.mark.parametrize("op", CUDNN)
def test_what_cudnn_runs(op, dtype):
    routine, limits = CUDNN[op]
    f = partial(lower_for_cuda, call(op), jax.ShapeDtypeStruct(SHAPE, dtype))
    with jco.options(implementation="cudnn"):
        if dtype.name in limits.split("; "):
            with pytest.raises(jco.UnsupportedError):
                f()
        else:
            assert (f"\\22{routine}\\22" if dtype == "bfloat16" else "@jax_cudnn_ops_cudnn") in f()


@pytest.mark.parametrize(
    ("implementation", "op", "limit"),
    [
        (implementation, op, limit)
        for implementation, table in [("cudnn", CUDNN), ("native", KERNELS)]
        for op, (*_, limits) in table.items()
        for limit in filter(None, limits.split("; "))
    ],
)
def test_limits(implementation, op, limit):
    words, past = PAST[limit]
    f, x = partial(past, call(op)), jax.ShapeDtypeStruct(SHAPE, "float32")
    with jax.enable_x64():
        assert "stablehlo" in lower_for_cuda(f, x), '"auto" carries on'
        with (
            jco.options(implementation=implementation),
            pytest.raises(jco.UnsupportedError) as caught,
        ):
            lower_for_cuda(f, x)
    assert words in str(caught.value)
