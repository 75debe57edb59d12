"""`accelerate` on unmodified Flax Linen, Flax NNX and Equinox models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from support.harness import assert_close, check_accelerated, normal, replaced
from support.patterns import check_taken

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("without_tf32", "emulated")
X = normal((4, 6, 6, 8))
OPS = ["batch_norm", "max_pool", "conv", "conv_transpose", "avg_pool"]


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x, *, train):
        x = linen.BatchNorm(not train)(linen.Conv(8, (3, 3), use_bias=False)(x))
        x = linen.Conv(8, (3, 3), 2, feature_group_count=8)(linen.max_pool(x, (2, 2), (2, 2)))
        x = linen.remat(linen.ConvTranspose)(4, (3, 3), (2, 2))(jnp.tanh(x))
        return linen.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
        self.depthwise = nnx.Conv(8, 16, (3, 3), 2, feature_group_count=8, rngs=rngs)
        self.up = nnx.ConvTranspose(16, 4, (4, 4), (2, 2), transpose_kernel=True, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(self.norm(x), (3, 3), (2, 2), "SAME")
        return nnx.avg_pool(self.up(self.dropout(self.depthwise(x))), (2, 2))


def test_linen():
    model = LinenModel()
    variables = model.init(jax.random.key(0), X, train=False)
    leaves, structure = jax.tree.flatten(variables["params"])

    def f(x, *leaves):
        given = variables | {"params": structure.unflatten(leaves)}
        return model.apply(given, x, train=True, mutable=["batch_stats"])

    check_taken(f, [X, *leaves], ["conv", *OPS])


@pytest.mark.parametrize("around", ["model", "method", "loss", "step"])
def test_nnx_trains_alike_with_its_state(around):
    def train(wrap):
        def at(place, f):
            return wrap(f) if place == around else f

        def loss(model, x):
            return (
                (at("method", model.__call__) if around == "method" else at("model", model))(x) ** 2
            ).mean()

        def step(model, optimizer, x):
            value, gradients = nnx.value_and_grad(at("loss", loss))(model, x)
            optimizer.update(model, gradients)
            return value

        model = NnxModel(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        jitted = nnx.jit(at("step", step))
        losses = [jitted(model, optimizer, X) for _ in range(2)]
        text = jitted.lower(model, optimizer, X).as_text()
        return [losses, jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))], text

    (actual, fast), (expected, plain) = train(jco.accelerate), train(lambda f: f)
    assert_close(actual, expected, 1e-4)
    assert ("@accelerated" in fast, "@accelerated" in plain) == (True, False)


def test_nnx_eagerly():
    fast, plain = NnxModel(nnx.Rngs(0)), NnxModel(nnx.Rngs(0))
    assert replaced(lambda: NnxModel(nnx.Rngs(0))(X)) == OPS
    assert_close(
        [jco.accelerate(fast)(X), fast.norm.mean[...]], [plain(X), plain.norm.mean[...]], 1e-4
    )


def test_equinox():
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.Conv2d(8, 8, 3, 2, padding=1, groups=8, key=keys[0]),
            eqx.nn.Lambda(jnp.tanh),
            eqx.nn.ConvTranspose2d(8, 4, 3, 2, padding=1, output_padding=1, key=keys[1]),
            eqx.nn.AvgPool2d(3, 2, 1),
        ]
    )
    x = X.transpose(0, 3, 1, 2)
    check_accelerated(jax.vmap(model), [x], OPS[1:])

    def gradients(wrap):
        loss = eqx.filter_grad(lambda model: (jax.vmap(wrap(model))(x) ** 2).sum())
        return jax.tree.leaves(eqx.filter_jit(loss)(model))

    assert_close(gradients(jco.accelerate), gradients(lambda model: model), 1e-4)
