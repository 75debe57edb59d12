"""What `accelerate` takes in the benchmarks' models, at their real sizes."""

import collections
import importlib

import jax
import numpy as np
import pytest
from flax import linen
from support.harness import ROOT, assert_close, normal

import jax_cudnn_ops as jco

pytestmark = pytest.mark.real_rules
TAKEN = {
    "conformer": dict(dot_product_attention=8, conv=8, ctc_loss=1),
    "convnext": dict(conv=18),
    "deeplab": dict(conv=8, batch_norm=24, max_pool=1, resize=2),
    "diffusion-unet": dict(conv=10, group_norm=16, dot_product_attention=6),
    "language-lstm": dict(scan=2),
    "mobilenet": dict(conv=17, batch_norm=34),
    "recurrent-ppo": dict(scan=2),
    "registration": dict(conv=6, grid_sample=6, resize=1),
    "resnet-50": dict(conv=1, batch_norm=49, max_pool=1),
    "s5": dict(linear_recurrence=6),
    "speech-lstm": dict(scan=3, ctc_loss=1),
    "spiking": dict(scan=2),
    "unet-3d": dict(conv=9, max_pool=2, conv_transpose=3),
    "vit": dict(conv=1, dot_product_attention=12),
    "vocoder": dict(conv=12, conv_transpose=4),
}


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.zoo").MODELS


def test_every_model_is_listed_and_none_imports_the_library(models):
    assert set(models) == set(TAKEN)
    for file in (ROOT / "benchmarks" / "zoo").glob("*.py"):
        assert "jax_cudnn_ops" not in file.read_text()


@pytest.mark.cpu
@pytest.mark.costly
@pytest.mark.parametrize("name", TAKEN)
def test_what_is_taken(name, models, attach):
    attach()
    model = models[name]
    inputs = jax.eval_shape(lambda: model.setup(jax.random.key(0), model.BATCH))
    entries = jco.explain(jax.value_and_grad(jco.accelerate(model.loss), has_aux=True), *inputs)
    assert collections.Counter(e.op for e in entries if e.implementation != "xla") == TAKEN[name]
    assert all("zoo" in entry.source for entry in entries)


@pytest.mark.cpu
def test_what_checks_a_bfloat16_model_is_the_model_in_float32(models):
    def model(dtype):
        layers = [linen.Dense(8, dtype=dtype), linen.relu, linen.LayerNorm(dtype=dtype)]
        return linen.Sequential([*layers, lambda x: x[np.array([0, 0, 3])]])

    def step(dtype):
        return jax.value_and_grad(lambda w, x: (model(dtype).apply(w, x) ** 3).sum())

    x = normal((5, 4))
    weights = model("float32").init(jax.random.key(0), x)
    in_float32 = importlib.import_module("benchmarks.widening").in_float32
    found, expected = (
        jax.jit(f)(weights, x) for f in (in_float32(step("bfloat16")), step("float32"))
    )
    assert_close(jax.tree.leaves(found), jax.tree.leaves(expected))


@pytest.mark.cpu
def test_zeros_do_not_pass_for_a_model_that_rounds_badly(models):
    measure = importlib.import_module("benchmarks.measure")
    contenders = dict(ours=lambda x: 0 * x, peers={"plain": lambda x: 1.9 * x}, exact=lambda x: x)
    case = measure.Case("model/bfloat16", lambda: (normal((4,)),), **contenders)
    programs = {name: finish() for name, finish in measure.compilations(case).items()}
    with pytest.raises(AssertionError, match=r"auto is off by 1\.0"):
        measure.measure(case, programs)
