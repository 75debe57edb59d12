"""Scans as people write them, and a check of one against `lax.scan`.

`BODIES[name](scan, size)` gives `(f, inputs)`. The inputs are float32, and `f` calls `scan` once.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_ops as jco
from support.harness import assert_close, kernels, normal

BODIES = {}
STEPS, BATCH = 7, 3


def body(*shapes, size=20):
    """In a shape, `"H"` is the size and `"2H"` twice that. A matrix is scaled to keep it stable."""

    def register(f):
        def build(scan, size=size, steps=STEPS, batch=BATCH):
            def draw(seed, shape):
                sizes = [int(n[:-1] or 1) * size if "H" in str(n) else n for n in shape]
                x = normal([{"T": steps, "B": batch}.get(n, n) for n in sizes], seed=seed)
                return x / np.float32(size**0.5 if sum("H" in str(n) for n in shape) > 1 else 1)

            return partial(f, scan), [draw(*pair) for pair in enumerate(shapes)]

        BODIES[f.__name__] = build
        return f

    return register


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvps(lambda t, _, v: t / (1 + jnp.abs(v)) ** 2)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@body(("T", "B", "H"), ("H",))
def spiking(scan, x, decay):
    def step(v, x):
        v = jax.nn.sigmoid(decay) * v + x
        fired = spike(v - 0.5)
        return v - lax.stop_gradient(fired), fired

    return scan(step, jnp.zeros_like(x[0]), x)


@body(("T", "B"), ("T", "B"), ("B",))
def advantage(scan, rewards, values, last):
    def step(carry, x):
        (total, following), (reward, value, is_done) = carry, x
        total = reward - value + 0.9 * (1 - is_done) * (following + 0.95 * total)
        return (total, value), total

    return scan(step, (jnp.zeros_like(last), last), (rewards, values, rewards > 1), reverse=True)[1]


@body(("T", "B", "H"))
def refractory(scan, x):
    def step(state, x):
        rests = state["wait"] > 0
        v = jnp.where(rests, 0, 0.8 * clip_gradient(state["v"]) + x)
        wait = jnp.where(v > 0.7, 2, jnp.maximum(state["wait"] - 1, 0)).astype("int8")
        return dict(v=v, wait=wait, ever=state["ever"] | rests, t=state["t"] + 1), v * state["t"]

    zeros = partial(jnp.zeros, x.shape[1:])
    return scan(step, dict(v=zeros(x.dtype), wait=zeros("int8"), ever=zeros(bool), t=0), x)


@body(("T", "B"), (3,), (2,))
def biquad(scan, x, b, a):
    def step(delays, x):
        w = x - delays @ (a / 4)
        taps = jnp.concatenate([w[:, None], delays], 1)
        return taps[:, :2], taps @ b

    return scan(step, jnp.zeros((x.shape[1], 2), x.dtype), x)


@body(("T", 2))
def scalar(scan, x):
    return scan(lambda c, x: (jnp.sin(c) + x.prod(), c * x), 0.5, x)


@body(("T", "B", "H"), ("H",))
def oscillator(scan, x, angle):
    def step(z, x):
        z = jnp.exp(lax.complex(-jnp.abs(angle), angle)) * z + x.astype(z.dtype)
        return z, jnp.abs(z) + z.imag

    return scan(step, jnp.ones(x.shape[1:], jnp.result_type(x, 1j)), x)[1]


@body(("T", "B", "H"), ("T", "B", "H"), ("T", "B", 8), ("T", "B", 8), ("H", 8), size=12)
def selective(scan, x, delta, b, c, a):
    def step(h, inputs):
        x, delta, b, c = inputs
        kept = jnp.exp(-jnp.einsum("bd,dn->bdn", delta, jnp.exp(a)))
        h = kept * h + (delta * x)[:, :, None] * b[:, None]
        return h, jnp.einsum("bdn,bn->bd", h, c) * jax.nn.silu(x)

    return scan(step, jnp.zeros((x.shape[1], *a.shape), x.dtype), (x, jax.nn.sigmoid(delta), b, c))


@body(("T", "B", 5), (5, "4H"), ("H", "4H"), ("4H",))
def exponential_gates(scan, x, w, u, bias):
    @jax.checkpoint
    def update(gates, c, n, m):
        i, f, z, o = jnp.split(gates, 4, -1)
        top = jnp.maximum(f + m, i)
        i, f = jnp.exp(i - top), jnp.exp(f + m - top)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        return jax.nn.sigmoid(o) * c / n, c, n, top

    def step(state, x):
        state = jax.jit(update)(x @ w + state[0] @ u + bias[None], *state[1:])
        return state, state[0]

    return scan(step, (jnp.zeros((x.shape[1], len(u)), x.dtype),) * 4, x)[1]


@body(("T", "B", "H"), ("2H", "2H"), ("2H", "H"), ("H", 2))
def two_stages(scan, x, gates, candidate, head):
    def step(h, x):
        h = jnp.where(x[:, :1] > 1, 0, h)
        r, z = jnp.split(jax.nn.sigmoid(jnp.concatenate([x, h], 1) @ gates), 2, 1)
        h = (1 - z) * h + z * jnp.tanh(jnp.concatenate([x, r * h], 1) @ candidate)
        return h, h @ head

    return scan(step, x[0], x, reverse=True)


@body(("T", "B", "2H"), (2, "H", "H"))
def heads(scan, x, u):
    def step(h, x):
        mixed = jnp.einsum("bnj,nkj->bnk", h.reshape(len(h), 2, -1), u)
        return (h := jnp.tanh(x + mixed.reshape(h.shape))), h

    return scan(step, jnp.zeros_like(x[0]), x)


@body(("H",), ("2H", "H"), ("H", "2H"))
def residual_flow(scan, h, up, down):
    return scan(lambda h, _: (h + 0.1 * down @ jax.nn.gelu(up @ h), None), h, None, length=5)[0]


@body(("T", "B", "H"))
def noisy(scan, x):
    def step(v, inputs):
        v = 0.9 * v + inputs[0] * jax.random.normal(inputs[1], v.shape).astype(v.dtype)
        return v, lax.cond(inputs[2], jnp.square, jnp.negative, v).max()

    keys = jax.random.split(jax.random.key(0), len(x))
    return scan(step, x[0], (x, keys, jnp.arange(len(x)) % 2 == 0))


def with_gradients(f, *inputs):
    """The results, and the gradients of a fixed mixture of the inexact ones."""

    def loss(*inputs):
        results = jax.tree.leaves(f(*inputs))
        floats = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(
            (y * normal(y.shape, y.dtype, seed=7)).sum().astype("f") for y in floats
        ), results

    gradients, results = jax.grad(loss, range(len(inputs)), has_aux=True)(*inputs)
    return [*results, *gradients]


def check(ours, plain, inputs, tolerance=4e-5, count=2, precision="highest"):
    """`ours` runs so many generated kernels for the results and gradients of `plain`."""
    with jax.default_matmul_precision(precision):
        step = jax.jit(partial(with_gradients, ours))
        names = kernels(step, *inputs)
        assert len(names) == count if count is not None else len(names) >= 2, (
            names,
            jco.explain(step, *inputs),
        )
        assert all(name.startswith("scan_") for name in names)
        actual = step(*inputs)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(partial(with_gradients, plain))(*inputs)
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert_close(actual, expected, tolerance)
