"""A small Conformer with the CTC loss, in NNX and Optax."""

from functools import partial

import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.zoo._data import utterances

BATCH, DTYPE = 32, "bfloat16"
WIDTH = 256
Linear = partial(nnx.Linear, dtype=DTYPE)
LayerNorm = partial(nnx.LayerNorm, WIDTH, dtype=DTYPE)


def feed_forward(rngs):
    up, down = Linear(WIDTH, 4 * WIDTH, rngs=rngs), Linear(4 * WIDTH, WIDTH, rngs=rngs)
    return nnx.Sequential(LayerNorm(rngs=rngs), up, nnx.silu, down)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = feed_forward(rngs), feed_forward(rngs)
        self.before, self.after = LayerNorm(rngs=rngs), LayerNorm(rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, dtype=DTYPE, decode=False, rngs=rngs)
        self.convolution = nnx.Sequential(
            LayerNorm(rngs=rngs),
            Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.glu,
            nnx.Conv(WIDTH, WIDTH, 31, feature_group_count=WIDTH, dtype=DTYPE, rngs=rngs),
            nnx.BatchNorm(WIDTH, dtype=DTYPE, rngs=rngs),
            nnx.silu,
            Linear(WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x, mask):
        x += self.first(x) / 2
        x += self.attention(self.before(x), mask=mask)
        x += self.convolution(x)
        return self.after(x + self.second(x) / 2)


class Conformer(nnx.Module):
    def __init__(self, rngs):
        self.subsample = nnx.Conv(80, WIDTH, 8, strides=4, dtype=DTYPE, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(8)])
        self.head = Linear(WIDTH, 1024, rngs=rngs)

    def __call__(self, x, paddings):
        x = nnx.relu(self.subsample(x))
        for block in self.blocks:
            x = block(x, paddings[:, None, None] == 0)
        return self.head(x).astype(jnp.float32)


def setup(key, batch):
    graph, parameters, state = nnx.split(Conformer(nnx.Rngs(key)), nnx.Param, ...)
    return parameters, (graph, state, *utterances(key, batch, 2000, 100, 1024))


def loss(parameters, inputs):
    graph, state, features, paddings, *labels = inputs
    model, paddings = nnx.merge(graph, parameters, state, copy=True), paddings[:, ::4]
    losses = optax.ctc_loss(model(features, paddings), paddings, *labels)
    return losses.mean(), nnx.state(model, nnx.BatchStat)
