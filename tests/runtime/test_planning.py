"""Plans are built side by side and once each, and a kernel's tilings are timed inside the call."""

import os
import threading
from functools import partial

import jax
import pytest
from support.harness import (
    check_against_the_reference,
    launches,
    lower_for_cuda,
    normal,
    programs,
    training_step,
)

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import library
from runtime.test_kernels import compile_with_nvrtc

X = normal((4, 8, 16))


def conv(x, size, dtype="float32", **options):
    x, kernel = x.astype(dtype), normal((size, 16, 16)).astype(dtype)
    numbers = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (1,), [(1, 1)], dimension_numbers=numbers, **options
    )


CONVOLUTIONS = {
    "dilated": partial(conv, rhs_dilation=(2,)),
    "transposed": partial(conv, lhs_dilation=(2,)),
    "int8": partial(conv, dtype="int8", preferred_element_type="int32"),
}


@pytest.fixture
def built(attach, monkeypatch):
    """The programs whose plans are built ahead. A build waits until a second one has begun."""
    found, both_began = [], threading.Event()

    def build(program, ordinal):
        found.append(program)
        if len(found) > 1:
            both_began.set()
        if not both_began.wait(10):
            found.append("built alone")

    attach()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(library, "build_plans", build)
    return found


def network(x):
    for size in (1, 3, 3):
        x = jco.conv(x, normal((size, 16, 16)))
    return jax.lax.map(jax.jit(jco.square), x)


@pytest.mark.cpu
def test_all_plans_are_built_together_and_once(built, cudnn):
    text = training_step(lambda x: jco.layer_norm(network(x)), X)
    assert len(set(programs(text))) < len(programs(text))
    assert set(built) == set(programs(text))
    assert len([program for program in built if "convolution" in program]) == 4


@pytest.mark.cpu
def test_what_jax_drops_is_not_built(built, cudnn):
    def f(x):
        jax.eval_shape(network, x[:1])
        network(x[:2])
        return network(x)

    text = lower_for_cuda(f, X)
    assert sorted(built) == sorted(set(programs(text)))


@pytest.mark.cpu
def test_a_build_that_fails_ahead_is_tried_again(built, monkeypatch, cudnn):
    monkeypatch.setattr(library, "build_plans", lambda *question: 1 / 0)
    assert len(programs(lower_for_cuda(network, X))) == 4


@pytest.mark.cpu
@pytest.mark.every_case
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_accelerate_builds_the_plans_of_convolutions_together_and_only_to_lower(
    built, monkeypatch, kind
):
    f, asked = jco.accelerate(lambda x: [CONVOLUTIONS[kind](x, size) for size in (2, 3)]), []
    monkeypatch.setattr(library, "refusal", asked.append)
    jax.eval_shape(f, X)
    assert not asked
    first, second = programs(lower_for_cuda(f, X))
    assert sorted(built) == sorted([first, second])


@pytest.mark.cpu
@pytest.mark.every_case
@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize("option", ["auto", "cudnn", "native"])
def test_no_option_makes_a_refused_convolution_an_error_under_accelerate(attach, kind, option):
    attach(lambda program: "no engine")
    f = jco.accelerate(lambda x: CONVOLUTIONS[kind](x, 3))
    with jco.options(implementation=option):
        text, (entry,) = lower_for_cuda(f, X), jco.explain(f, X)
    assert not programs(text)
    assert ("stablehlo.convolution" in text) == (kind != "int8")  # XLA would refuse that one.
    assert (entry.implementation, "no engine" in entry.reason) == ("xla", True)


def gru(steps):
    weights = jco.init_rnn(jax.random.key(0), "gru", 8, 16)
    return lambda x: jco.gru(x, weights, precision="highest")[0], normal((32, steps, 8))


@pytest.mark.cpu
def test_tilings_are_offered_only_where_timing_is_allowed_and_pays(native):
    def grids(steps):
        return [[k["blocks"], *k.get("tilings", [])] for k in launches(training_step(*gru(steps)))]

    assert grids(128) == [[16, 8, 4, 2]] * 2
    assert grids(4) == [[16]] * 2
    with jco.options(deterministic=True):
        assert grids(128) == [[16]] * 2
    (launch,) = launches(lower_for_cuda(*gru(128)))
    assert "registers" in compile_with_nvrtc(f"#define TILING 1\n{launch['source']}", 90)


def test_a_layer_with_tilings(native):
    """The GPU takes the fastest, and the simulator the last."""
    f, x = gru(128)
    check_against_the_reference(f, [x], 1e-4)
