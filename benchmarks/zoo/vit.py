"""ViT-B/16, in Linen."""

from functools import partial

import jax.numpy as jnp
from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 128, "bfloat16"
WIDTH = 768
Dense, LayerNorm = (partial(f, dtype=DTYPE) for f in (linen.Dense, linen.LayerNorm))


class ViT(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(WIDTH, (16, 16), 16, "VALID", dtype=DTYPE)(x).reshape(len(x), -1, WIDTH)
        x = jnp.pad(x, [(0, 0), (1, 0), (0, 0)])
        x += self.param("places", linen.initializers.normal(0.02), x.shape[1:]).astype(DTYPE)
        for _ in range(12):
            x += linen.MultiHeadAttention(12, dtype=DTYPE)(LayerNorm()(x))
            x += Dense(WIDTH)(linen.gelu(Dense(4 * WIDTH)(LayerNorm()(x))))
        return Dense(1000)(LayerNorm()(x[:, 0]))


setup, loss = classifier(ViT(), (224, 224, 3), 1000)
