"""`accelerate` on the scans of unmodified frameworks, and inside other loops."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import rnn
from support.bodies import BODIES, check, with_gradients
from support.cells import CELLS
from support.harness import assert_close, kernels, normal, on_gpu

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("emulated")
ON_A_CPU = [
    *("linen-lstm-lengths", "nnx-gru", "linen-resets-seeds", "equinox-lstm", "haiku-gru"),
    *("keras-gru-mask", "fori_loop-filter", "linen-bidirectional-lengths"),
]


@pytest.mark.parametrize("name", [n if n in ON_A_CPU else on_gpu(n) for n in CELLS])
def test_a_frameworks_scan(name, request):
    if name.startswith("keras"):
        request.getfixturevalue("keras")
    f, inputs = CELLS[name]()
    check(jco.accelerate(f), f, inputs)


@pytest.mark.parametrize("name", ["linen-gru", *map(on_gpu, ON_A_CPU[:5])])
def test_a_gradient_inside(name):
    """JAX's own backward scan carries the weights' gradients."""
    f, inputs = CELLS[name]()
    with jax.default_matmul_precision("highest"):
        step = partial(with_gradients, f)
        assert kernels(jco.accelerate(step), *inputs) == ["scan_cell"] * 2
        assert_close(jax.jit(jco.accelerate(step))(*inputs), jax.jit(step)(*inputs), 4e-5)


@pytest.mark.parametrize(("layers", "is_paired"), [(1, False), (2, True)])
def test_jaxs_own_cudnn_lstm(layers, is_paired, monkeypatch):
    """Keras calls it on a GPU."""
    if jax.default_backend() == "cpu":
        sizes = SimpleNamespace(compute_rnn_workspace_reserve_space_sizes=lambda *_: (4, 4))
        monkeypatch.setattr(rnn, "gpu_rnn", sizes)
    shape = 5, 12, layers, 0.0, is_paired
    h, c = normal((2, layers * (1 + is_paired), 3, 12))
    weights = normal(rnn.get_num_params_in_lstm(5, 12, layers, is_paired)) / 4

    def ours(*inputs):
        return rnn.lstm(*inputs, jnp.array([6, 4, 1], "int32"), *shape)

    def plain(x, h, c, weights):
        unpacked = rnn.unpack_lstm_weights(weights, 5, 12, layers, is_paired)
        return rnn.lstm_ref(x, h, c, *unpacked, jnp.array([6, 4, 1], "int32"), *shape)

    check(jco.accelerate(ours), plain, [normal((3, 6, 5)), h, c, weights], count=2 * layers)


def test_a_scan_inside_a_training_loop():
    f, (x, decay) = BODIES["spiking"](lax.scan)

    def train(decay):
        def update(decay, x):
            return decay - jax.grad(lambda d: f(x, d)[1].sum())(decay) / 99, None

        return lax.scan(update, decay, np.stack([x, -x, 2 * x, x]))[0]

    entries = jco.explain(jco.accelerate(train), decay)
    assert [entry.implementation for entry in entries] == ["xla", "native", "native"]
    assert_close(jax.jit(jco.accelerate(train))(decay), train(decay))


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_on_a_mesh(how):
    _, inputs = BODIES["exponential_gates"](lax.scan, batch=4)
    specs = [jax.P(None, "data"), *[jax.P()] * 3]

    def cell(x, w, u, bias):
        def step(h, x):
            a, b = jnp.split(x @ w + h @ u + bias[None], [len(u)], 1)
            return (1 - jax.nn.sigmoid(a)) * h + jnp.tanh(b[:, : len(u)]), h

        return lax.scan(step, (x[0] @ w)[:, : len(u)], x)[1]

    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        f = (
            jax.shard_map(cell, in_specs=tuple(specs), out_specs=specs[0])
            if how == "shard_map"
            else cell
        )
        check(jco.accelerate(f), f, jax.device_put(inputs, specs))


@pytest.mark.cpu
def test_vmap_over_a_sharded_batch_from_a_shared_state():
    def one(x):
        return jco.scan(lambda h, x: (jnp.tanh(h + x),) * 2, jnp.zeros(3), x)[1]

    x = normal((4, 5, 3))
    with jco.options(implementation="xla"):
        expected = jax.vmap(one)(x)
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        x = jax.device_put(x, jax.P("data"))
        assert kernels(jax.vmap(one), x) == ["scan_elementwise"]
        assert_close(jax.jit(jax.vmap(one))(x), expected)


@pytest.mark.cpu
def test_devices_do_not_divide_what_a_warp_sums():
    inputs = [normal((1, 9, 4, 4)), normal((2, 9, 4, 4), seed=1)]
    step = jax.jit(partial(with_gradients, jco.linear_recurrence))
    with jco.options(implementation="xla"):
        expected = step(*inputs)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))):
        placed = jax.device_put(inputs, [jax.P(), jax.P("data")])
        assert kernels(step, *placed) == ["scan_elementwise"] * 2
        assert_close(step(*placed), expected, 4e-5)


@pytest.mark.every_case
@pytest.mark.parametrize("implementation", ["auto", "native", "cudnn"], indirect=True)
def test_a_map_is_left_alone(implementation):
    """It is often there to save memory."""
    (entry,) = jco.explain(jco.accelerate(partial(lax.map, jnp.sin)), normal((8, 3)))
    assert (entry.implementation, "carries nothing" in entry.reason) == ("xla", True)
