"""Where `"auto"` takes the pools' kernels in a training step."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from jax import lax
from support.harness import launches, lower_for_cuda, training_step

import jax_cudnn_ops as jco

pytestmark = [pytest.mark.real_rules, pytest.mark.every_case]
average = partial(jco.avg_pool, window_shape=(5, 5))
maximum = partial(jco.max_pool, strides=2, dilation=2)


@pytest.mark.parametrize(
    ("f", "kernels"),
    [
        (average, ["pool_forward", "pool_backward"]),
        (lambda x: jnp.sin(average(x)), ["pool_forward"]),
        (lambda x: jnp.sin(average(jnp.sin(x))), []),
        (partial(maximum, window_shape=(3, 3)), ["pool_forward", "pool_backward"]),
        (partial(maximum, window_shape=(5, 5)), []),
        (partial(jco.adaptive_avg_pool, size=24), ["pool_forward", "pool_backward"]),
        (partial(jco.adaptive_avg_pool, size=32), []),
        (partial(jco.adaptive_max_pool, size=6), []),
        (partial(jco.adaptive_max_pool, size=100), []),
    ],
)
def test_what_auto_takes_in_float32(f, kernels):
    x = jax.ShapeDtypeStruct((32, 64, 64, 128), "float32")
    text = training_step(f, x)
    assert [launch["name"] for launch in launches(text)] == kernels


@pytest.mark.parametrize(("strides", "windowed"), [((2, 2), 0), ((1, 1), 1)])
def test_accelerate_broadcasts_the_gradient_of_windows_side_by_side(strides, windowed):
    f = jco.accelerate(partial(linen.avg_pool, window_shape=(2, 2), strides=strides))
    x = jax.ShapeDtypeStruct((32, 64, 64, 128), "float32")
    text = lower_for_cuda(jax.grad(lambda x: f(x).sum()), x)
    assert text.count("stablehlo.reduce_window") == windowed


def test_accelerate_leaves_an_average_of_a_symbolic_batch_alone():
    f = partial(linen.avg_pool, window_shape=(2, 2), strides=(2, 2))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 3"), "float32")
    assert str(jax.make_jaxpr(jco.accelerate(f))(x)) == str(jax.make_jaxpr(f)(x))


@pytest.mark.cpu
@pytest.mark.parametrize("window", [(1, 1, 2, 2), (1, 2, 1, 1)])
def test_accelerate_keeps_the_shards_of_an_average(window):
    def loss(x):
        return (lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") ** 2).sum()

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    spec = jax.P(None, "data") if window[1] == 1 else jax.P(None, None, None, "data")
    x = jax.ShapeDtypeStruct((4, 64, 128, 128), "float32", sharding=jax.NamedSharding(mesh, spec))
    assert "all-gather" not in jax.jit(jax.grad(jco.accelerate(loss))).lower(x).compile().as_text()
