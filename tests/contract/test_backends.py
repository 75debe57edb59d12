"""The walk over an op's backends: what follows a refusal, and what `explain` says of it."""

import json
import logging
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    TOLERANCES,
    assert_close,
    check_against_the_reference,
    launches,
    lower_for_cuda,
    lowered_on,
    normal,
    programs,
    steps,
    targets,
    value_and_pullback,
)
from support.rows import BY_NAME

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.attention import cudnn as attention
from jax_cudnn_ops.ops.ctc import cudnn as ctc
from jax_cudnn_ops.ops.recurrent import cudnn as recurrent
from jax_cudnn_ops.runtime import library

# Each op that has a kernel, a dtype in which "auto" takes that, and what it takes next.
NEXT = [
    ("lstm-ragged", "float32", "cudnn"),
    ("gru", "float32", "cudnn"),
    ("batch_norm-residual-relu", "bfloat16", "xla"),
    ("grid_sample", "float32", "cudnn"),
    ("max_pool", "float32", "xla"),
    ("group_norm", "float32", "xla"),
]
# A scan's two kernels have one name, and differ in their direction.
PASSES = {
    "forward": r'"entry":"\w+_forward"|kIsReversed = false',
    "backward": r'"entry":"\w+_backward"|kIsReversed = true',
}
each_kernel = pytest.mark.parametrize(("name", "dtype", "successor"), NEXT)


@pytest.fixture
def refuse(monkeypatch):
    """Gives a function that makes the GPU refuse each program in which a pattern is found."""
    ask = library.refusal

    def set_pattern(pattern):
        monkeypatch.setattr(
            library, "refusal", lambda text: "no room" if re.search(pattern, text) else ask(text)
        )
        jax.clear_caches()

    yield set_pattern
    jax.clear_caches()


def training_step(row, dtype):
    inputs = row.inputs(dtype)
    return partial(value_and_pullback, row.call), inputs, normal(row.value(*inputs).shape, dtype)


def is_backward(launch):
    return launch["name"].endswith("_backward") or "kIsReversed = true" in launch["source"]


@each_kernel
@pytest.mark.parametrize("refused", ["forward", "backward"])
def test_a_refused_pass_takes_both_to_the_next_backend(
    name, dtype, successor, refused, refuse, emulated
):
    row = BY_NAME[name]
    step, inputs, cotangent = training_step(row, dtype)
    refuse(PASSES[refused])
    (entry,) = jco.explain(step, inputs, cotangent)
    assert lowered_on(step, inputs, cotangent) == {entry.implementation} == {successor}
    assert "no room" in entry.reason
    with jax.default_matmul_precision("highest"):
        found = jax.jit(step)(inputs, cotangent)
    expected = row.value(*inputs), row.gradients(inputs, cotangent)
    assert_close(found, expected, row.slack * TOLERANCES[dtype])


@each_kernel
def test_inference_needs_only_the_forward_pass(name, dtype, successor, refuse):
    row = BY_NAME[name]
    for refused, taken in [("backward", "native"), ("forward", successor)]:
        refuse(PASSES[refused])
        (entry,) = jco.explain(row.call, *row.inputs(dtype))
        assert lowered_on(row.call, *row.inputs(dtype)) == {entry.implementation} == {taken}


@pytest.mark.parametrize("name", ["lstm-ragged", "max_pool", "group_norm"])
def test_a_forward_pass_that_is_refused_late_leaves_residuals(name, refuse, emulated):
    """The GPU may refuse while lowering what it took while tracing."""
    row = BY_NAME[name]
    step, inputs, cotangent = training_step(row, "float32")
    traced = jax.jit(step).trace(inputs, cotangent)
    refuse(PASSES["forward"])
    (launch,) = launches(traced.lower(lowering_platforms=("cuda",)).as_text())
    assert is_backward(launch)
    found = traced.lower().compile()(inputs, cotangent)[1]
    assert_close(found, row.gradients(inputs, cotangent), row.slack * TOLERANCES["float32"])


def test_a_refused_stem_is_a_plain_convolution(refuse, emulated):
    f, inputs = partial(jco.conv, strides=2), [normal((2, 9, 9, 3), "e"), normal((7, 7, 3, 8), "e")]
    assert steps(lower_for_cuda(f, *inputs)) == ["kernel", "convolution"]
    refuse('"entry":"unfold"')
    assert steps(lower_for_cuda(f, *inputs)) == ["convolution"]
    check_against_the_reference(f, inputs)


def test_a_norm_that_cudnn_refuses_is_composed_only_on_request(refuse):
    refuse('"op":"norm_backward"')
    step, *arguments = training_step(BY_NAME["layer_norm"], "float32")
    assert lowered_on(step, *arguments) == {"xla"}
    with jco.options(implementation="cudnn"):
        assert lowered_on(step, *arguments) == {"cudnn"}
        assert "norm" not in steps(lower_for_cuda(step, *arguments))


def test_a_required_backend_never_falls_back(refuse):
    refuse(PASSES["backward"])
    step, *arguments = training_step(BY_NAME["gru"], "float32")
    with jco.options(implementation="native"):
        for f in (lower_for_cuda, jco.explain):
            with pytest.raises(jco.UnsupportedError, match=r"^gru: there is no plan .*no room"):
                f(step, *arguments)


def test_forward_mode_needs_no_backward_pass(native):
    row = BY_NAME["grid_sample"]
    inputs, tangents = row.inputs(), row.inputs(seed=1)
    with jco.options(deterministic=True):
        _, found = jax.jit(partial(jax.jvp, row.call))(inputs, tangents)
    assert_close(found, row.tangent(inputs, tangents), row.slack * TOLERANCES["float32"])


def test_explain_names_a_part_that_falls_back(refuse):
    refuse('"wanted":"w"')
    step, *arguments = training_step(BY_NAME["conv"], "float32")
    (entry,) = jco.explain(step, *arguments)
    assert entry.implementation == "cudnn"
    assert re.search("no room.*a part of it runs on xla", entry.reason)
    assert steps(lower_for_cuda(step, *arguments)) == ["convolution"] * 2


def test_explain_sees_what_vmap_makes_of_a_call():
    def f(x):
        return jco.conv(x, jnp.ones((1, 1, 8, 8), x.dtype))

    def mapped(xs):
        return jax.vmap(f)(xs)

    prime = jax.ShapeDtypeStruct((65_537, 1, 2, 2, 8), "bfloat16")
    (entry,) = jco.explain(mapped, prime)
    assert lowered_on(mapped, prime) == {entry.implementation} == {"xla"}
    assert "do not divide" in entry.reason


@pytest.mark.cpu
def test_explain_sees_the_devices_of_a_sharded_argument(refuse):
    refuse("kPixels = 2;")  # A quarter of the rows.

    def f(x):
        return jco.batch_norm(x)[0]

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    for sharding, taken in [(None, "native"), (rows, "xla")]:
        x = jax.ShapeDtypeStruct((8, 16), "float32", sharding=sharding)
        assert lowered_on(f, x) == {jco.explain(f, x)[0].implementation} == {taken}
    jitted, x = jax.jit(f, in_shardings=rows), normal((8, 16))
    assert lowered_on(jitted, x) == {jco.explain(jitted, x)[0].implementation} == {"xla"}


def test_explain_names_no_backend_where_nothing_runs():
    (entry,) = jco.explain(lambda x: jco.band_select(x, 0, 8), np.ones((2, 8), "f"))
    assert (entry.implementation, entry.reason) == ("xla", "the program needs no kernel for it")


def test_explain_leaves_out_what_jax_drops():
    x = normal((2, 4, 8))

    def traced_twice(x):
        jax.eval_shape(lambda x: jco.group_norm(x, 2), x)
        return jco.group_norm(x, 2)

    assert [entry.implementation for entry in jco.explain(traced_twice, x)] == ["native"]
    gradient = jax.grad(lambda x: jco.band_mean(x).sum())  # Needs no mean, only a broadcast.
    assert lowered_on(gradient, x) == {jco.explain(gradient, x)[0].implementation} == {"xla"}


def test_explain_says_why_a_gradient_is_inlined():
    def loss(x):
        return (jco.batch_norm_inference(x, x[0], x[1] ** 2) ** 2).sum()

    (entry,) = jco.explain(jax.grad(loss), normal((4, 8)))
    assert (entry.implementation, entry.reason) == ("xla", "XLA fuses the steps of its gradient")


@pytest.mark.parametrize("name", ["batch_norm", "max_pool", "band_bias"])
def test_a_symbolic_mapped_axis_takes_the_reference(name):
    row, (count,) = BY_NAME[name], jax.export.symbolic_shape("count")
    step, *arguments = training_step(row, "float32")
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), arguments)
    for f in (jax.vmap(step), partial(value_and_pullback, jax.vmap(row.call))):
        exported = jax.export.export(jax.jit(f), platforms=["cpu", "cuda"])(*types)
        assert not targets(exported.mlir_module())
        assert jco.explain(f, *types)[0].implementation == "xla"


@each_kernel
def test_a_gradient_exports_for_two_platforms(name, dtype, successor):
    step, *arguments = training_step(BY_NAME[name], dtype)
    export = jax.export.export(
        jax.jit(step), platforms=["cpu", "cuda"], disabled_checks=jco.EXPORT_CHECKS
    )
    assert is_backward(launches(export(*arguments).mlir_module())[-1])


@pytest.mark.cpu
def test_an_eager_gradient_asks_the_gpu_once(attach):
    asked, gradient = [], jax.grad(lambda x: jco.max_pool(x, (2,)).sum())
    attach(asked.append)
    gradient(normal((4, 8)))
    assert asked
    asked.clear()
    gradient(normal((4, 8)))
    assert not asked


def test_each_reason_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "jax_cudnn_ops"):
        jax.eval_shape(jco.square, normal((3,)))
    (message,) = caplog.messages
    assert message.startswith("square passes over cudnn: cuDNN is slower than XLA unless rows")


@pytest.mark.parametrize(
    ("name", "inference", "training"),
    [
        ("max_pool", "max_pool", "native_max_pool"),
        ("group_norm", "group_norm", "native_group_norm"),
        ("layer_norm", "layer_norm", "cudnn_layer_norm"),
    ],
)
def test_a_jaxpr_shows_each_primitive_by_name(name, inference, training):
    def names(f, *args):
        return re.findall(r"jax_cudnn_ops_(\w+)", str(jax.make_jaxpr(f)(*args)))

    row = BY_NAME[name]
    assert names(row.call, *row.inputs()) == [inference]
    assert names(*training_step(row, "float32")) == [f"{training}_forward", f"{training}_backward"]


@pytest.mark.cpu
@pytest.mark.parametrize("multiprocessors", [132, 40])
def test_a_launch_follows_the_gpus_size(multiprocessors, attach):
    attach(multiprocessors=multiprocessors)
    x = jax.ShapeDtypeStruct((2**20, 64), "bfloat16")
    assert launches(lower_for_cuda(jco.batch_norm, x))[0]["blocks"] == 2 * multiprocessors


@pytest.mark.cpu
def test_a_call_gets_the_workspace_that_cudnn_asks_for(attach, monkeypatch):
    def workspace(text):
        return json.loads(text)["buffers"][-1]["elements"]

    attach()
    monkeypatch.setattr(library, "workspace_needed", lambda text: 2**30 * (workspace(text) < 2**30))
    with jco.options(implementation="cudnn"):
        # `workspace_limit` bounds a convolution's.
        for name, is_given in [("gru", True), ("conv", False)]:
            text = lower_for_cuda(BY_NAME[name].call, *BY_NAME[name].inputs())
            assert [workspace(p) == 2**30 for p in programs(text)] == [is_given]
            assert (f"{2**30}xui8" in text) == is_given


@pytest.mark.gpu
def test_cudnn_corrects_an_estimate_that_is_too_small(cudnn, monkeypatch):
    ask, answers = library.workspace_needed, []
    monkeypatch.setattr(
        library, "workspace_needed", lambda p: answers.append(ask(p)) or answers[-1]
    )
    monkeypatch.setattr(recurrent, "_BLAS_WORKSPACE", 0)
    monkeypatch.setattr(ctc, "_workspace_floats", lambda *sizes: 1)
    monkeypatch.setattr(attention, "_workspace", lambda *heads, keeps_logits: 0)
    jax.clear_caches()
    cases = [(BY_NAME[n].call, BY_NAME[n].inputs(), 1e-4) for n in ("gru", "ctc_loss-blank_0")]
    cases.append((jco.dot_product_attention, list(normal((3, 4, 512, 4, 64), "float16")), 1e-2))
    for f, inputs, tolerance in cases:
        answers.clear()
        check_against_the_reference(f, inputs, tolerance)
        assert any(answers)
    jax.clear_caches()
