"""int8 convolutions of `lax` under `accelerate`. The plain function runs on the CPU."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.harness import assert_close, launches, lower_for_cuda, normal, programs, replaced
from support.patterns import check_left_alone

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("emulated")
rng = np.random.default_rng(0)
X, W = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 6, 5, 8), (3, 3, 8, 4)])
# Few digits, so that every float32 step is exact and no order of them moves a rounding.
SCALE, BIAS = 2.0 ** -np.arange(6, 10, dtype="f"), np.arange(4, dtype="f") * 7.5
RESIDUAL = np.round(40 * normal((2, 6, 5, 4)))
LAST = "NHWC", "HWIO", "NHWC"


def conv(x, w, dtype="int32", strides=(1, 1), padding="SAME", numbers=LAST, **options):
    options |= dict(dimension_numbers=numbers, preferred_element_type=dtype)
    return lax.conv_general_dilated(x, w, strides, padding, **options)


def scaled(x, w):
    return conv(x, w).astype("f") * SCALE


def on_the_cpu(f, *inputs):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(f)(*inputs)


def check(f, inputs, stored, operands):
    """One call with so many operands writes this dtype, and the result is that of `f`."""
    assert [entry.implementation for entry in jco.explain(jco.accelerate(f), *inputs)] == ["cudnn"]
    text = lower_for_cuda(jco.accelerate(f), *inputs)
    assert "stablehlo.convolution" not in text
    ((*read, written, _),) = (json.loads(program)["buffers"] for program in programs(text))
    assert (written["dtype"], len(read)) == (stored, operands)
    found, expected = jax.jit(jco.accelerate(f))(*inputs), on_the_cpu(f, *inputs)
    assert found.dtype == expected.dtype
    assert_close(found, expected)


GEOMETRIES = {
    "plain": conv,
    "strided": partial(conv, strides=(2, 1), padding=[(2, -1), (0, 3)], rhs_dilation=(1, 2)),
    "transposed": partial(conv, padding=[(2, 1), (1, 1)], lhs_dilation=(2, 3), strides=(1, 2)),
    "grouped": lambda x, w: conv(jnp.tile(x, 4), jnp.tile(w, (2, 1)), feature_group_count=2),
    "first": lambda x, w: conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), numbers=None),
    "padded": lambda x, w: conv(jnp.pad(x, [(0, 0), (1, 2), (1, 1), (0, 0)]), w, padding="VALID"),
    "1-d": lambda x, w: conv(x[0], w[0], strides=(2,), numbers=("NWC", "WIO", "NWC")),
    "mapped": lambda x, w: jax.vmap(conv, (0, None))(x[:, None], w),
    "int16": partial(conv, dtype="int16"),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", GEOMETRIES)
def test_integer_sums_are_exact(name):
    check(GEOMETRIES[name], (X, W), "int32", 2)


@pytest.mark.parametrize(
    "view",
    [
        lambda r: r.reshape(2, 6, 4, 4).transpose(0, 2, 1, 3),
        lambda r: r.transpose(0, 2, 1, 3).reshape(2, 4, 6, 4),
    ],
    ids=["reshaped", "transposed"],
)
def test_a_residual_that_cannot_be_fused_leaves_the_sums_to_us(view):
    x, residual = X.swapaxes(1, 2)[:, :4], RESIDUAL.swapaxes(1, 2)[:, :4]
    check(lambda x, w, r: scaled(x, w) + view(r), (x, W, residual), "int32", 2)


def to_int8(y, low=-128, high=127):
    return jnp.clip(jnp.round(y), low, high).astype("int8")


# Each function, the dtype that our call writes, and the number of its operands.
ENDINGS = {
    "float32": (partial(conv, dtype="float32"), "float32", 2),
    "scale": (scaled, "float32", 3),
    "scalar": (lambda x, w: 0.25 * conv(x, w) + BIAS, "float32", 4),
    "block": (lambda x, w: jax.nn.relu(scaled(x, w) + RESIDUAL + BIAS), "float32", 5),
    "bfloat16": (lambda x, w: (scaled(x, w) + BIAS).astype("bfloat16"), "bfloat16", 4),
    "int8": (lambda x, w: to_int8(jax.nn.relu(scaled(x, w) + BIAS)), "int8", 4),
    "symmetric": (lambda x, w: to_int8(scaled(x, w), -127), "int8", 3),
    "maximum": (lambda x, w: to_int8(jnp.maximum(scaled(x, w), 0), high=100), "int8", 3),
    "clip-first": (lambda x, w: jnp.rint(scaled(x, w).clip(-128, 127)).astype("i1"), "int8", 3),
    "clamp": (lambda x, w: lax.clamp(-128, conv(x // 16, w // 16), 127).astype("i1"), "int8", 2),
    # Near misses, of which the call takes only the start.
    "truncated": (lambda x, w: scaled(x, w).clip(-128, 127).astype("int8"), "float32", 3),
    "ties-away": (lambda x, w: to_int8(lax.round(scaled(x, w))), "float32", 3),
    "fractional": (lambda x, w: to_int8(scaled(x, w), -100.5), "float32", 3),
    "positive": (lambda x, w: to_int8(scaled(x, w), 5), "float32", 3),
    "bound": (
        lambda x, w: lax.clamp(
            jnp.round(scaled(x, w)), jnp.full(RESIDUAL.shape, -9.0), 127.0
        ).astype("i1"),
        "float32",
        3,
    ),
    "spread": (
        lambda x, w: to_int8(jnp.maximum(scaled(x[:1], w), jnp.zeros((2, 1, 1, 1)))),
        "float32",
        3,
    ),
    "wrapped": (lambda x, w: conv(x, w).clip(-200, 200).astype("int8"), "int32", 2),
    "other-axis": (lambda x, w: conv(x, w) * RESIDUAL[0, :, :1, :1], "float32", 2),
    "also-read": (lambda x, w: (y := scaled(x, w)) + to_int8(y), "float32", 3),
    "float16": (lambda x, w: conv(x, w).astype("float16") * 2, "int32", 2),
    "weak": (lambda x, w: 0.25 * conv(x, w), "int32", 2),
    "mask": (lambda x, w: conv(x, w).astype(bool), "int32", 2),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", ENDINGS)
def test_the_steps_after_it_are_fused(name):
    f, stored, operands = ENDINGS[name]
    check(f, (X, W), stored, operands)


@pytest.mark.parametrize("addend", [(2, 6, 5, 8), (2, 1, 1, 8), (6, 1, 1), (8,), ()], ids=str)
@pytest.mark.parametrize("option", ["auto", "native"])
def test_on_our_own_kernel(addend, option):
    def f(x, w, addend):
        return to_int8(jax.nn.relu(conv(x, w).astype("f") * 2**-8 + addend))

    inputs = X, np.concatenate([W, W[::-1]], -1), np.round(40 * normal(addend))
    with jco.options(implementation=option):
        found = jax.jit(jco.accelerate(f))(*inputs)
        if option == "native" or len(addend) == 1:
            assert launches(lower_for_cuda(jco.accelerate(f), *inputs))
    np.testing.assert_array_equal(found, on_the_cpu(f, *inputs))


def test_two_addends_on_a_single_pixel_are_both_kept():
    def f(x, w, a, b):
        return conv(x, w).astype("f") + a + b

    check(f, (X[:1, :1, :1], W, BIAS, SCALE), "float32", 4)


def test_gradients_reach_the_scale_and_the_bias():
    def loss(scale, bias):
        return jax.nn.relu(conv(X, W) * scale + bias).sum()

    assert replaced(loss, SCALE, BIAS) == ["quantized_conv"]
    found = jax.jit(jax.grad(jco.accelerate(loss), (0, 1)))(SCALE, BIAS)
    assert_close(found, on_the_cpu(jax.grad(loss, (0, 1)), SCALE, BIAS))


def test_an_int8_result_overflows_as_it_does_on_this_platform():
    f = partial(conv, dtype=None)
    inputs = np.tile(X // 16, 2), np.tile(W // 16, (2, 4))
    assert np.abs(on_the_cpu(conv, *inputs)).max() > 128
    assert replaced(f, *inputs) == ["quantized_conv"]
    (program,) = programs(lower_for_cuda(jco.accelerate(f), *inputs))
    assert json.loads(program)["buffers"][-2]["dtype"] == "int8"
    np.testing.assert_array_equal(jax.jit(jco.accelerate(f))(*inputs), jax.jit(f)(*inputs))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("option", "inputs", "groups"),
    [
        ("auto", (X[..., :4], W[:, :, :1, :4]), 4),
        ("xla", (X, W), 1),
        ("cudnn", (X, W.repeat(11, 0)), 1),
    ],
    ids=["depthwise", "requested", "long"],
)
def test_what_cudnn_leaves_runs_on_the_reference(option, inputs, groups):
    f = partial(conv, feature_group_count=groups)
    with jco.options(implementation=option):
        text, found = (
            lower_for_cuda(jco.accelerate(f), *inputs),
            jax.jit(jco.accelerate(f))(*inputs),
        )
    assert not programs(text)
    assert "stablehlo.convolution" not in text
    np.testing.assert_array_equal(found, on_the_cpu(f, *inputs))


@pytest.mark.cpu
def test_a_window_that_cudnn_refuses_keeps_its_steps_on_our_kernel(cudnn):
    f = jco.accelerate(lambda x, w: conv(x, w).astype("f") * SCALE.repeat(2))
    (launch,) = launches(lower_for_cuda(f, X, W.repeat(11, 0).repeat(2, -1)))
    assert "kScales = 8;" in launch["source"]


def test_a_policy_that_saves_convolutions_saves_the_sums():
    def calls(policy):
        f = jax.checkpoint(lambda scale: jnp.tanh(conv(X, W) * scale).sum(), policy=policy)
        return len(programs(lower_for_cuda(jax.value_and_grad(jco.accelerate(f)), SCALE)))

    assert (calls(None), calls(jax.checkpoint_policies.dots_saveable)) == (2, 1)


@pytest.mark.parametrize(
    ("f", "inputs", "words"),
    [
        (partial(conv, batch_group_count=2), (X, W), "no groups in the batch"),
        (conv, (np.ones((1, 1, 1, 2**17), "i1"), np.ones((1, 1, 2**17, 1), "i1")), "overflow"),
        (
            partial(conv, dtype=None, feature_group_count=4),
            (X[..., :4], W[:, :, :1, :4]),
            "slow on groups",
        ),
        (conv, (X.astype("int16"), W.astype("int16")), "one dtype"),
    ],
)
def test_left_alone(f, inputs, words):
    check_left_alone(f, inputs, words)
