"""`accelerate` runs the two directions of a recurrent layer as one scan."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from support import emulator
from support.bodies import check, with_gradients
from support.harness import assert_close, normal, replaced, targets

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("emulated")
INPUTS = normal((5, 4, 16)), normal((16, 16), seed=1) / 4, normal((16, 16), seed=2) / 4


def direction(x, w, reverse=False, activation=jnp.tanh, unroll=1):
    def step(h, x):
        return (activation(h @ w + x),) * 2

    return lax.scan(step, x[0], x, reverse=reverse, unroll=unroll)[1]


def opposed(x, w, v, activations=(jnp.tanh, jnp.tanh)):
    return direction(x, w, True, activations[0]) + direction(2 * x, v, False, activations[1])


def leaky(slope):
    f = jax.custom_jvp(lambda x: jnp.tanh(x))
    f.defjvps(lambda dx, y, x: slope * dx)
    return f


def clipped(bound):
    f = jax.custom_vjp(lambda x: jnp.tanh(x))
    f.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (dy.clip(-bound, bound),))
    return f


def with_a_print(x, w, v):
    y = direction(x, w)
    jax.debug.print("{}", y.sum())
    return y + direction(x, v)


def with_a_table(x, w, v):
    table = jnp.tile(w, (2**15, 1))
    return opposed(x, w, v, [lambda y: jnp.tanh(y + table[x[0, 0, 0].astype(int)][None])] * 2)


def with_two_outputs(x, w, v, use=lambda *sizes: 0):
    def both(w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), (h, jnp.sqrt(h * h))), x[0], x)[1]

    (y, size), (other, other_size) = both(w), both(v)
    return y + other + size, use(size, other_size)


def stack(x, w, v):
    return opposed(opposed(x, w, v), v, w)


def test_opposed_directions_share_each_kernel():
    check(jco.accelerate(stack), stack, INPUTS, count=4)


@pytest.mark.usefixtures("without_tf32")
def test_a_direction_with_no_tangent_meets_no_infinite_slope():
    def size(y):
        return jnp.sqrt(y * y)

    def f(x, w, v):
        return direction(0 * x, w, False, size) + direction(x, v, True, size)

    def tangent(f, x, w, v):
        return jax.jvp(partial(f, x, w), [v], [v])[1]

    assert replaced(f, *INPUTS) == ["scan"]
    found, expected = (jax.jit(partial(tangent, g))(*INPUTS) for g in (jco.accelerate(f), f))
    assert np.isfinite(found).all()
    assert_close(found, expected, 4e-5)


NEAR_MISSES = {
    "dependent": lambda x, w, v: (y := direction(x, w)) + direction(y, v),
    "another length": lambda x, w, v: jnp.concatenate([direction(x, w), direction(x[1:], v)]),
    "another constant": partial(opposed, activations=(lambda x: x / 3, lambda x: x / 3.0001)),
    "another custom_jvp": partial(opposed, activations=(leaky(1.0), leaky(0.5))),
    "another custom_vjp": partial(opposed, activations=(clipped(1.0), clipped(0.5))),
    "a target network": lambda x, w, v: direction(x, w) + lax.stop_gradient(direction(x, v)),
    "a cast to integers": lambda x, w, v: direction(x, w).astype(int).astype("f") + direction(x, v),
    "an effect between": with_a_print,
    "a large constant": with_a_table,
    "an unread output": with_two_outputs,
    "an output that is only logged": partial(with_two_outputs, use=lambda _, b: b.mean()),
    "a join that is only logged": partial(with_two_outputs, use=jnp.add),
    "another unroll": lambda x, w, v: direction(x, w) + direction(x, v, unroll=2),
}


@pytest.mark.every_case
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_scans_stay_apart(name):
    entries = jco.explain(jco.accelerate(NEAR_MISSES[name]), *INPUTS)
    assert [entry.op for entry in entries] == ["scan"] * 2


@pytest.mark.parametrize("lengths", [None, np.array([4, 1, 2, 4, 3])])
@pytest.mark.parametrize(("return_carry", "scans"), [(False, 1), (True, 2)])
def test_a_layer_that_returns_its_states_stays_apart(lengths, return_carry, scans):
    """The loss may read only one state."""
    layer = linen.Bidirectional(*(linen.RNN(linen.OptimizedLSTMCell(16)) for _ in range(2)))
    inputs = jax.eval_shape(layer.init, jax.random.key(0), INPUTS[0]), INPUTS[0]
    f = partial(layer.apply, seq_lengths=lengths, return_carry=return_carry)
    entries = jco.explain(jco.accelerate(f), *inputs)
    assert [entry.op for entry in entries] == ["scan"] * scans


@pytest.mark.parametrize("activation", [jax.nn.relu, leaky(0.5)])
def test_a_custom_jvp_that_both_share(activation):
    assert replaced(partial(opposed, activations=[activation] * 2), *INPUTS) == ["scan"]


@pytest.mark.cpu
@pytest.mark.parametrize(("batch", "scans"), [(32, 1), (128, 2)])
def test_a_batch_that_fills_the_gpu_gains_nothing(batch, scans, attach):
    attach()
    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(64, batch, 256), (256, 256)])
    assert replaced(opposed, x, w, w) == ["scan"] * scans


@pytest.mark.cpu
@pytest.mark.usefixtures("without_tf32")
@pytest.mark.parametrize("how", ["shard_map", "explicit", "auto"])
def test_on_a_mesh(how):
    specs, kind = (jax.P(None, "data"), jax.P(), jax.P()), jax.sharding.AxisType
    types = (kind.Auto if how == "auto" else kind.Explicit,)
    expected = jax.jit(partial(with_gradients, opposed))(*INPUTS)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), types)):
        mapped = jax.shard_map(opposed, in_specs=specs, out_specs=specs[0])
        f, inputs = mapped if how == "shard_map" else opposed, jax.device_put(INPUTS, specs)
        assert replaced(f, *inputs) == ["scan"]
        step = jax.jit(partial(with_gradients, jco.accelerate(f)))
        assert_close(step(*inputs), expected, 4e-5)
        with emulator.mode("compile"):
            text = step.lower(*inputs).compile().as_text()
    assert len(targets(text)) == 2
    assert not any(name in text for name in ("all-gather", "all-to-all"))
