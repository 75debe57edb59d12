"""Two layers of leaky integrate-and-fire neurons with a surrogate gradient, in plain JAX."""

import itertools

import jax
import jax.numpy as jnp

from benchmarks.zoo._data import cross_entropy

BATCH, DTYPE = 128, "float32"
SIZES = 700, 512, 512, 20


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvps(lambda dv, _, v: dv / (1 + 10 * jnp.abs(v)) ** 2)


def neurons(v, current):
    v = 0.9 * v + current
    spikes = spike(v - 1)
    return v - spikes, spikes


def setup(key, batch):
    shapes = list(itertools.pairwise(SIZES))
    keys = jax.random.split(key, len(shapes))
    weights = [jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=True)]
    spikes = jax.random.bernoulli(key, 0.1, (256, batch, SIZES[0])).astype(jnp.float32)
    return weights, (spikes, jax.random.randint(key, (batch,), 0, SIZES[-1]))


def loss(weights, inputs):
    x, labels = inputs
    for w in weights[:-1]:
        _, x = jax.lax.scan(neurons, jnp.zeros((len(labels), w.shape[1])), x @ w)
    return cross_entropy(x.mean(0) @ weights[-1], labels), None
