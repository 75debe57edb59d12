"""Scans as one kernel, beside `lax.scan`, `associative_scan` and Flax's own recurrent layers."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn_ops as jco
from benchmarks.cases.recurrent import TOLERANCES, draw_weights, flax_layer, torch_network
from benchmarks.measure import Case, Function, normal, scaled, step, torch


def case(name: str, shape: tuple[int, ...], dtype: str, *contents, **options) -> Case:
    name = f"scan/{name}-{'x'.join(map(str, shape))}/{dtype}"
    return Case(name, *contents, widens=False, implementations=["auto"], **options)


def associative(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    def join(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    return lax.associative_scan(join, (jnp.broadcast_to(a, b.shape), b), axis=axis)[1]


def sequential(a: jax.Array, b: jax.Array) -> jax.Array:
    """Along axis 1. An `a` with one axis serves every step."""

    def body(h, inputs):
        decay, gain = inputs
        h = (a if decay is None else decay) * h + gain
        return h, h

    inputs = None if a.ndim == 1 else a.swapaxes(0, 1), b.swapaxes(0, 1)
    return lax.scan(body, jnp.zeros_like(b[:, 0]), inputs)[1].swapaxes(0, 1)


def linear_case(*shape: int, dtype: str = "float32") -> Case:
    """Real, with a gate for each element, or complex, with a fixed pole for each channel."""

    def draw():
        if dtype == "float32":
            return normal(0, shape), jax.nn.sigmoid(normal(1, shape) + 4), normal(2, shape)
        dy, b = (lax.complex(normal(seed, shape), normal(seed + 1, shape)) for seed in (0, 2))
        return dy, jnp.linspace(0.9, 0.99, shape[2]) * jnp.exp(1j * normal(4, shape[2:])), b

    return case(
        "linear",
        shape,
        dtype,
        draw,
        step(jco.linear_recurrence),
        {"associative_scan": step(partial(associative, axis=1)), "lax.scan": step(sequential)},
        tolerance=1e-4,
        # The backward pass reads `a` and `h` too. That makes 8 arrays, or 5 with a fixed `a`.
        read=5 / 3 if dtype == "float32" else 3 / 2,
    )


@jax.custom_jvp
def spike(excess: jax.Array) -> jax.Array:
    return (excess > 0).astype(excess.dtype)


@spike.defjvp
def surrogate(primals, tangents):
    return spike(*primals), tangents[0] / (1 + 10 * jnp.abs(primals[0])) ** 2


def spiking_case(batch: int, steps: int, size: int) -> Case:
    def neurons(scan: Function, currents):
        def leak_and_fire(voltage, current):
            voltage = 0.9 * voltage + current
            fired = spike(voltage - 1)
            return voltage * (1 - fired), fired

        return scan(leak_and_fire, jnp.zeros((batch, size)), currents)[1]

    return case(
        "spiking",
        (batch, steps, size),
        "float32",
        lambda: (normal(0, (steps, batch, size)), 0.2 + normal(1, (steps, batch, size)) / 2),
        step(partial(neurons, jco.scan)),
        {"lax.scan": step(partial(neurons, lax.scan))},
        tolerance=2e-2,  # A rounding may flip a few spikes.
        read=3 / 2,  # The backward pass reads the currents again.
    )


def advantage_case(batch: int, steps: int) -> Case:
    def draw():
        rewards, values, chance = (normal(seed, (steps, batch)) for seed in range(3))
        return rewards, values, chance > 2, normal(3, (batch,))

    def estimate(scan: Function, rewards, values, ends, last_value):
        def look_back(carry, transition):
            (advantage, next_value), (reward, value, has_ended) = carry, transition
            discount = jnp.where(has_ended, 0, 0.99)
            advantage = reward + discount * (next_value + 0.95 * advantage) - value
            return (advantage, value), advantage

        start = jnp.zeros(batch), last_value
        return scan(look_back, start, (rewards, values, ends), reverse=True)[1]

    return case(
        "advantage",
        (batch, steps),
        "float32",
        draw,
        partial(estimate, jco.scan),
        {"lax.scan": partial(estimate, lax.scan)},
        read=1,
    )


def own_cell_case(batch: int, steps: int, size: int) -> Case:
    """An LSTM with exponential gates and a normaliser, both scaled by the largest gate so far."""

    def draw():
        dy, x = (normal(seed, (steps, batch, size)) for seed in (0, 1))
        (w,) = draw_weights("lstm", size, size, "float32")
        return dy, x, w.w_ih.T, w.w_hh.T, w.b_ih

    def layer(scan: Function, x, from_x, from_h, bias):
        def cell(state, x):
            h, c, total, peak = state
            i, f, z, o = jnp.split(x @ from_x + h @ from_h + bias, 4, 1)
            new_peak = jnp.maximum(f + peak, i)
            i, f = jnp.exp(i - new_peak), jnp.exp(f + peak - new_peak)
            c, total = f * c + i * jnp.tanh(z), f * total + i
            h = jax.nn.sigmoid(o) * c / total
            return (h, c, total, new_peak), h

        zeros = jnp.zeros((batch, size))
        return scan(cell, (zeros, zeros, zeros + 1, zeros), x)[1]

    return case(
        "own-cell",
        (batch, steps, size),
        "float32",
        draw,
        step(partial(layer, jco.scan)),
        {"lax.scan": step(partial(layer, lax.scan))},
        tolerance=TOLERANCES["float32"],
    )


def selective_case(batch: int, steps: int, channels: int, states: int) -> Case:
    """Mamba's scan, whose state is `states` times as wide as its input and output."""

    def draw():
        dy, x, interval = (normal(seed, (steps, batch, channels)) for seed in range(3))
        b, c = (normal(seed, (steps, batch, states)) for seed in (3, 4))
        a = -jnp.arange(1, states + 1) * jnp.exp(normal(5, (channels, states)) / 4)
        return dy, a, x, jax.nn.softplus(interval - 4), b, c

    def discretise(a, x, interval, b):
        return jnp.exp(interval[..., None] * a), (interval * x)[..., None] * b[..., None, :]

    def read_out(h, c):
        return (h * c[..., None, :]).sum(-1)

    def by_steps(scan: Function, a, *sequences):
        def body(h, inputs):
            decay, gain = discretise(a, *inputs[:-1])
            h = decay * h + gain
            return h, read_out(h, inputs[-1])

        return scan(body, jnp.zeros((batch, channels, states)), sequences)[1]

    def at_once(a, x, interval, b, c):
        return read_out(associative(*discretise(a, x, interval, b), axis=0), c)

    return case(
        "selective",
        (batch, steps, channels, states),
        "float32",
        draw,
        step(partial(by_steps, jco.scan)),
        {"associative_scan": step(at_once), "lax.scan": step(partial(by_steps, lax.scan))},
        tolerance=2e-4,
    )


def without_biases(results) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(results) if x.ndim > 1]


def flax_case(cell: str, dtype: str, batch: int, steps: int, size: int) -> Case:
    def draw():
        dy, x = (normal(seed, (batch, steps, size), dtype) for seed in (0, 1))
        return dy, x, *draw_weights(cell, size, size, dtype)

    def in_torch(*tensors):
        """In float16, for which cuDNN has its fastest algorithms."""
        dy, x, w = jax.tree.map(lambda tensor: tensor.half(), tensors)
        module = torch_network(cell, [w])
        wanted = [x.requires_grad_(), *module.parameters()]
        return lambda: (y := module(x)[0], torch.autograd.grad(y, wanted, dy)[0])

    op, is_half = getattr(jco, cell), dtype == "bfloat16"
    return case(
        cell,
        (batch, steps, size),
        dtype,
        draw,
        step(jco.accelerate(flax_layer)),
        {"flax": step(flax_layer), f"jco.{cell}": step(lambda x, w: op(x, [w])[0])},
        in_torch if is_half else None,
        # Flax adds up the weights' gradients in bfloat16, and a bias's over the batch as well.
        tolerance=8e-2 if is_half else TOLERANCES[dtype],
        compared=without_biases if is_half else jax.tree.leaves,
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `scan/body-shape/dtype`, with batch and steps first. `scale` multiplies batches."""

    def sizes(batch: int, *rest: int) -> tuple[int, ...]:
        return scaled(batch, scale), *rest

    # Sizes that fill no tile, and a batch so large that a step's launches cost nothing.
    odd, short = (5, 301, 200), (16384, 4, 256)
    for shape in [(8, 4096, 1536), (64, 512, 512), (1, 16384, 512), odd, short]:
        yield linear_case(*sizes(*shape))
    yield linear_case(*sizes(8, 4096, 256), dtype="complex64")
    yield from (spiking_case(*sizes(*shape)) for shape in [(128, 256, 512), short])
    yield advantage_case(*sizes(4096, 128))
    yield from (own_cell_case(*sizes(*shape)) for shape in [(32, 400, 256), odd, short])
    yield from (selective_case(*sizes(*shape), 16) for shape in [(8, 1024, 1536), odd])
    for cell in ("lstm", "gru"):
        for shape in [(32, 400, 256), (16, 128, 64), (1024, 128, 256)]:
            yield flax_case(cell, "float32", *sizes(*shape))
        yield flax_case(cell, "bfloat16", *sizes(32, 400, 256))
    for shape in [(16, 1024, 768), (32, 256, 1024), (32, 128, 2048), (2048, 64, 512)]:
        yield flax_case("lstm", "bfloat16", *sizes(*shape))
    yield flax_case("lstm", "float32", *sizes(32, 400, 512))
    yield flax_case("gru", "float32", *sizes(*odd))
    yield flax_case("lstm", "float32", *sizes(*short))
