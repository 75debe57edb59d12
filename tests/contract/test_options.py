"""`options` and `explain`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import attend, lower_for_cuda, targets

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.settings import Options, ambient

x = np.ones((2, 4, 8), np.float32)


def runs_on(f, *args):
    return [decision.implementation for decision in jco.explain(f, *args)]


def test_options_nest_and_restore():
    with jco.options(implementation="xla", workspace_limit=5), jco.options(deterministic=True):
        assert ambient.value == Options("xla", True, 5)
    assert ambient.value == Options("auto", False, 2**28)


def test_options_are_local_to_the_thread():
    with jco.options(implementation="xla"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(runs_on, attend, x).result() == ["cudnn"]
        assert runs_on(attend, x) == ["xla"]


def test_options_key_the_jit_cache():
    f = jax.jit(attend)
    assert targets(lower_for_cuda(f, x))
    with jco.options(implementation="xla"):
        assert not targets(lower_for_cuda(f, x))


def test_options_inside_a_function_reach_its_gradient():
    def loss(bias):
        with jco.options(implementation="cudnn", deterministic=True):
            return jco.band_bias(x, bias).sum()

    assert "NONDETERMINISTIC" in lower_for_cuda(jax.grad(loss), x[0, 0])


def test_the_keyword_overrides_the_option():
    with jco.options(implementation="xla"):
        assert runs_on(lambda x: jco.reduce(x, "max", implementation="cudnn"), x) == ["cudnn"]


def test_ambient_native_means_auto():
    with jco.options(implementation="native"):
        assert runs_on(lambda x: jco.reduce(attend(x), "max"), x) == ["cudnn", "xla"]


def test_explain_reaches_into_transformations():
    @jax.jit
    def loss(params, x):
        add = partial(jco.band_bias, bias=params["bias"], implementation="cudnn")
        return jco.reduce(jax.vmap(add)(x), "max")

    def f(params, x, op):
        assert op == "a static argument"
        return jax.grad(loss)(params, x)

    arguments = ({"bias": x[0, 0]}, jax.ShapeDtypeStruct(x.shape, x.dtype), "a static argument")
    for _ in range(2):  # The second time, jit has the function in its cache.
        explanation = jco.explain(f, *arguments)
        assert [(d.op, d.shapes, d.implementation) for d in explanation] == [
            ("band_bias", ((4, 8), (8,)), "cudnn"),
            ("reduce", ((2, 4, 8),), "xla"),
        ]
    for decision, line in zip(explanation, str(explanation).splitlines()[1:], strict=True):
        assert line.startswith(decision.op)
        assert line.endswith(decision.reason)


def test_explain_gives_reasons():
    def reason(x):
        return jco.explain(jco.band_mean, x)[0].reason

    assert "multiple of 8" in reason(x[..., :3])
    assert "int32" in reason(x.astype(np.int32))
    assert "empty" in reason(x[:0])
    assert str(jco.explain(np.shape, x)) == "no jax_cudnn_ops calls"


def test_explain_takes_keywords_and_leaves_a_model_as_it_was():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, x = jco.nnx.BatchNorm(8, rngs=nnx.Rngs(0)), np.ones((4, 8), "f")
    for is_frozen, op in [(False, "batch_norm"), (True, "batch_norm_inference")]:
        assert [e.op for e in jco.explain(model, x=x, use_running_average=is_frozen)] == [op]
    assert not model.mean[...].any()


@pytest.mark.parametrize("op", ["attention", "lstm"])
def test_a_patched_product_is_followed_and_not_kept(op, monkeypatch):
    x, einsum = np.ones((2, 3, 4, 8), "e"), jnp.einsum
    weights = jco.init_rnn(jax.random.key(0), "lstm", 8, 8)
    f = {
        "attention": lambda x: jco.dot_product_attention(x, x, x),
        "lstm": lambda x: jco.lstm(x[0], weights, precision="highest")[0],
    }[op]
    with monkeypatch.context() as patch:
        patch.setattr(jnp, "einsum", lambda *args, **named: -einsum(*args, **named))
        assert "einsum is patched" in jco.explain(f, x)[0].reason
        patched = f(x)
    assert jco.explain(f, x)[0].implementation != "xla"
    np.testing.assert_allclose(f(x), -patched if op == "attention" else patched, 1e-3)
