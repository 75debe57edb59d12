"""ConvNeXt-T, in NNX."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.zoo._data import cross_entropy

BATCH, DTYPE = 128, "bfloat16"
Conv, Linear, LayerNorm = (partial(f, dtype=DTYPE) for f in (nnx.Conv, nnx.Linear, nnx.LayerNorm))


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.layers = nnx.Sequential(
            Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs),
            LayerNorm(width, rngs=rngs),
            Linear(width, 4 * width, rngs=rngs),
            nnx.gelu,
            Linear(4 * width, width, rngs=rngs),
        )
        self.gain = nnx.Param(jnp.full(width, 0.1))

    def __call__(self, x):
        return x + self.gain[...].astype(DTYPE) * self.layers(x)


def pool(x):
    return x.mean((1, 2))


def convnext(rngs):
    layers = [Conv(3, 96, (4, 4), 4, rngs=rngs), LayerNorm(96, rngs=rngs)]
    for width, depth in [(96, 3), (192, 3), (384, 9), (768, 3)]:
        if width > 96:
            half = width // 2
            layers += [LayerNorm(half, rngs=rngs), Conv(half, width, (2, 2), 2, rngs=rngs)]
        layers += [Block(width, rngs) for _ in range(depth)]
    return nnx.Sequential(*layers, pool, LayerNorm(768, rngs=rngs), Linear(768, 1000, rngs=rngs))


def setup(key, batch):
    images = jax.random.normal(key, (batch, 224, 224, 3), DTYPE)
    return convnext(nnx.Rngs(key)), (images, jax.random.randint(key, (batch,), 0, 1000))


def loss(model, inputs):
    images, labels = inputs
    return cross_entropy(model(images), labels), None
