"""Seeded random scans, made of every kind of operation that a generated kernel takes."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from support.bodies import clip_gradient, spike
from support.harness import normal


def _inside(f):
    return lambda x: f(0.9 * jnp.tanh(x))


def _positive(f):
    return lambda x: f(1.1 + x * x)


def _of_complex(x, y):
    z = lax.complex(x, y)
    z = jnp.exp(z / 4) * jnp.conj(z) - z**2 / (3 + jnp.square(z) / 16)
    return jnp.abs(z + 9) - 9 + z.real - z.imag


def _of_integers(x, y):
    a, b = (3 * x).astype("int32"), (2 * y).astype("int32")
    shifted = lax.shift_right_logical(~a, 29) + (a << 1) - (b >> 1)
    return x + ((a & b | a ^ 5) + shifted + a // (b | 1) + a % 3 + abs(-b) * jnp.sign(a)) / 16


UNARY = [
    *(jnp.sin, jnp.cos, jnp.tanh, jnp.arctan, jnp.arcsinh, jnp.negative, jnp.square, lax.erf),
    *(lax.erfc, jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, lax.stop_gradient),
    *(jax.nn.sigmoid, jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.elu, spike, clip_gradient),
    *map(_inside, (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan, jnp.sinh, jnp.cosh, jnp.exp)),
    *map(_inside, (jnp.exp2, jnp.expm1, jnp.log1p, lambda x: x**3)),
    *map(_positive, (jnp.log, jnp.sqrt, lax.rsqrt, jnp.cbrt, jnp.arccosh, lambda x: x**-2)),
    lambda x: lax.clamp(-0.5, x, 0.25),
    jax.checkpoint(jax.jit(lambda x: x * jnp.sin(x))),
]
BINARY = [
    *(jnp.add, jnp.subtract, jnp.multiply, _of_complex, _of_integers),
    lambda x, y: jnp.maximum(x, y + 0.1) - jnp.minimum(x, y - 0.1) / 2,
    lambda x, y: x / (1 + y * y) + (2 + jnp.sin(x)) ** jnp.tanh(y),
    lambda x, y: jnp.arctan2(x, 2 + y * y) + lax.rem(x, 2 + y * y),
    lambda x, y: jnp.where((x > 0.3) ^ (y <= 0.1) & jnp.isfinite(x) | ~(x != 7), x, y),
    lambda x, y: lax.select_n((x >= 0.2).astype(int) + (y < 0.4), x, y, x * y),
]
# Each takes and gives (batch, size, 4).
SHUFFLES = [
    lambda m: m[..., ::-1],
    lambda m: jnp.roll(m, 1, 2),
    lambda m: jnp.pad(m[..., 1:], [(0, 0), (0, 0), (0, 1)], constant_values=0.5),
    lambda m: jnp.tile(m[..., ::2], 2),
    lambda m: m.reshape(*m.shape[:2], 2, 2).swapaxes(2, 3).reshape(m.shape),
    lambda m: jnp.stack(jnp.unstack(m, axis=2)[::-1], 2),
    lambda m: jnp.concatenate(jnp.split(m, [1], 2)[::-1], 2),
    lambda m: jax.nn.softmax(m, 2),
    lambda m: m @ (np.arange(16, dtype="f").reshape(4, 4) % 5 / 8),
]
REDUCTIONS = [
    *(jnp.sum, jnp.prod, jnp.var),
    lambda m, axis: (m + jnp.arange(4.0)[None, None] / 8).max(axis),
    lambda m, axis: (m - jnp.arange(4.0)[None, None] / 8).min(axis),
    lambda m, axis: m[..., 0] * (m > 0.1).any(axis) + (m > -0.9).all(axis),
]


def draw(seed, scan):
    """Gives `(f, inputs)`. Odd seeds have products. The operations take turns among the seeds."""
    dice, is_cell = random.Random(seed), seed % 2
    steps, batch, size = (
        dice.choice([4, 5, 9, 18]),
        dice.choice([1, 3, 8]),
        dice.choice([9, 16, 40]),
    )
    reverse = dice.random() < 0.5

    def turns(options, count):
        return [options[(seed // 2 * count + i) % len(options)] for i in range(count)]

    def f(x, h, gate, weights):
        def step(carry, inputs):
            (h, m, count), (x, is_reset), pick = carry, inputs, random.Random(seed).choice
            pool = [jnp.where(is_reset[:, None], 0, h), x, h + x * gate[None]]
            (shuffle,), (reduce,) = turns(SHUFFLES, 1), turns(REDUCTIONS, 1)
            for unary, binary in zip(turns(UNARY, 4), turns(BINARY, 4), strict=True):
                pool.append(jnp.tanh(binary(unary(pool[-1] + x / 8), pick(pool)) / 2))
                if (is_cell and pick([True, False])) or (is_cell and len(pool) == 4):
                    a, b = jnp.split(pool[-1] @ weights, 2, 1)
                    pool.append(a * jax.nn.sigmoid(b))
            m = jnp.tanh(shuffle(m) / 2 + pool[-1][..., None] * jnp.linspace(0.2, 1, 4)[None, None])
            h = jnp.tanh(pool[-1] + reduce(m, 2) / 4)
            count = jnp.where(is_reset, 0, count + 1)
            return (h, m, count), (pick(pool) * count[:, None], h.sum(pick([0, 1])))

        start = h, jnp.ones((*h.shape, 4)) * jnp.arange(4.0)[None, None] / 5, jnp.zeros(batch, int)
        return scan(step, start, (x, x[:, :, 0] > 1), reverse=reverse)

    shapes = (steps, batch, size), (batch, size), (size,), (size, 2 * size)
    *data, weights = (normal(shape, seed=seed + i) for i, shape in enumerate(shapes))
    return f, [*data, weights / np.float32(size**0.5)]
