"""`"auto"` takes a custom call only where XLA loses no fusion by it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.harness import (
    assert_close,
    check_against_the_reference,
    launches,
    lower_for_cuda,
    normal,
    targets,
    training_step,
    value_and_pullback,
)
from support.rows.band import join

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.runtime import library

X, BIAS = normal((2, 3, 8)), normal((8,), seed=1)
FUSIBLE = {
    "band_bias": partial(jco.band_bias, bias=BIAS, activation="gelu"),
    "band_mean": jco.band_mean,
    "item_mean": jco.item_mean,
    "reduce": partial(jco.reduce, op="sum", axis=1),
    "band_concat": lambda x: join(x, x),
    "band_select": lambda x: jco.band_select(jnp.tile(x, 2), 0, 8),
    "square": jco.square,
    "binary": lambda x: jco.binary(x, -x, "max"),
    "transform": partial(jco.transform, scale=2.0),
    "layer_norm": jco.layer_norm,
    "affine_grid": lambda x: jco.affine_grid(x[:, :2, :3], (2, 2)),
    "batch_norm_inference": lambda x: jco.batch_norm_inference(x, BIAS, BIAS**2),
}
each_op = pytest.mark.parametrize("op", FUSIBLE)
NORMS = {
    "batch_norm": lambda x: jco.batch_norm(x, activation="relu")[0],
    "group_norm": partial(jco.group_norm, num_groups=2, activation="silu"),
}
pytestmark = [pytest.mark.every_case, pytest.mark.real_rules]


@pytest.fixture
def asked(emulated, monkeypatch):
    """The programs that lowering has put to the GPU."""
    ask, programs = library.refusal, []
    monkeypatch.setattr(library, "refusal", lambda text: programs.append(text) or ask(text))
    jax.clear_caches()
    return programs


@each_op
def test_an_eager_call_takes_cudnn_and_a_traced_one_does_not(op, asked):
    f = FUSIBLE[op]
    traced = jax.jit(lambda x: f(x))(X)
    assert not asked
    assert_close(f(X), traced)
    assert asked


def test_an_eager_gradient_takes_cudnn(asked):
    _, pullback = jax.vjp(partial(jco.band_bias, X), BIAS)
    asked.clear()
    assert_close(pullback(X)[0], X.sum((0, 1)))
    assert asked


@each_op
def test_between_neighbours_it_is_inlined(op):
    def f(x):
        return jnp.tanh(FUSIBLE[op](2 * x))

    step = jax.vmap(partial(value_and_pullback, f), (0, None))
    arguments = [X[None]], jax.eval_shape(f, X)
    assert not targets(lower_for_cuda(step, *arguments))
    (entry,) = jco.explain(step, *arguments)
    assert (entry.op, entry.implementation) == (op, "xla")
    assert "fuse" in entry.reason


def test_on_request_the_band_ops_run_on_cudnn_under_jit_grad_and_vmap():
    def block(bias, x):
        return jco.band_mean(join(x, jco.band_bias(x, bias, activation="relu"))).sum()

    step = jax.vmap(jax.value_and_grad(block), (None, 0))
    with jco.options(implementation="cudnn"):
        assert [e.implementation for e in jco.explain(step, BIAS, X[None])] == ["cudnn"] * 3
        assert len(targets(lower_for_cuda(step, BIAS, X[None]))) == 6


@pytest.fixture
def any_size(emulated, monkeypatch):
    monkeypatch.setattr(sizes, "too_few", lambda *_: None)


def product(x):
    return jnp.matmul(x, normal((8, 8)), precision="highest")


# What makes a norm's operand, and whether that leaves it in memory.
MAKERS = {
    "nothing": (lambda x: x, True),
    "a product": (product, True),
    "a reshape": (lambda x: product(x).reshape(3, 2, 8), True),
    "XLA's convolution": (lambda x: jco.conv(x, normal((1, 8, 8)), implementation="xla"), True),
    "our convolution": (lambda x: jco.conv(x, normal((1, 8, 8)), implementation="cudnn"), True),
    "a scaling": (lambda x: 2 * x, False),
    "an inner function": (lambda x: jax.nn.relu(product(x)), False),
    "our inlined op": (jco.square, False),
}


@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("maker", MAKERS)
def test_a_norm_takes_its_kernels_if_its_operand_is_in_memory(op, maker, any_size):
    make, is_stored = MAKERS[maker]
    step = partial(value_and_pullback, lambda x: NORMS[op](make(x))), [X], jax.eval_shape(make, X)
    passes = {"forward" in launch["name"] for launch in launches(lower_for_cuda(*step))}
    assert passes == ({True, False} if is_stored else set())
    entry = jco.explain(*step)[-1]
    assert entry.implementation == ("native" if is_stored else "xla")
    assert ("the op that makes its operand" in entry.reason) != is_stored


@pytest.mark.parametrize("op", NORMS)
def test_equal_norms_are_judged_apart(op, any_size):
    def f(x):
        return NORMS[op](2 * x) + NORMS[op](x) + NORMS[op](-x)

    assert len(targets(training_step(f, X))) == len(targets(training_step(NORMS[op], X)))
    check_against_the_reference(f, [X], 1e-4)


@pytest.mark.parametrize("op", NORMS)
def test_a_kernel_takes_the_residuals_of_the_reference(op, any_size):
    """The backward pass of an inner function cannot see what the forward pass took."""
    f = jax.jit(lambda x: NORMS[op](2 * x + 100))
    found = launches(training_step(f, X))
    assert {"backward" in launch["name"] for launch in found} == {True}
    check_against_the_reference(f, [X], 1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_norm_keeps_its_kernels(op, kind, any_size):
    mesh = jax.sharding.Mesh(jax.devices(), ("data",), axis_types=(kind,))
    x = jax.ShapeDtypeStruct((8, 3, 8), "f", sharding=jax.NamedSharding(mesh, jax.P("data")))
    step = partial(value_and_pullback, lambda x: NORMS[op](product(x))), [x], x
    assert {"forward" in each["name"] for each in launches(lower_for_cuda(*step))} == {True, False}


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_16_bit_bias_keeps_the_form_that_xla_fuses_into_a_convolution(activation):
    f = partial(jco.band_bias, activation=activation, implementation="xla")
    x, bias = np.ones((4096, 8), "e"), np.ones(8, "e")
    assert re.findall(r"stablehlo.add .*x(\w+)>", lower_for_cuda(f, x, bias)) == ["f16"]
    # In float16, a running sum of ones would stop at 2,048.
    assert_close(value_and_pullback(f, (x, bias), x)[1][1], 4096 * bias)


def test_a_convolution_left_to_xla_is_the_plain_program():
    def plain(x, w, bias):
        y = lax.conv_general_dilated(x, w, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
        return jax.nn.relu(y + bias)

    inputs = [normal(shape) for shape in [(2, 9, 8), (3, 8, 8), (8,)]]
    assert training_step(partial(jco.conv, activation="relu"), *inputs) == training_step(
        plain, *inputs
    )
