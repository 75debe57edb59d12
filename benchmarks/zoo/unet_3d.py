"""A U-Net that segments volumes, in Linen."""

from functools import partial

import jax.numpy as jnp
from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 2, "bfloat16"
Conv = partial(linen.Conv, dtype=jnp.bfloat16)
ConvTranspose = partial(linen.ConvTranspose, dtype=jnp.bfloat16)


class UNet(linen.Module):
    """It has two convolutions at each of four scales."""

    @linen.compact
    def __call__(self, x):
        def twice(x, width):
            for _ in range(2):
                x = linen.relu(Conv(width, (3, 3, 3))(x))
            return x

        skips = []
        for width in (32, 64, 128):
            skips.append(twice(x, width))
            x = linen.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = twice(x, 256)
        for skip in reversed(skips):
            x = ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return Conv(8, (1, 1, 1))(x)


setup, loss = classifier(UNet(), (64, 64, 64, 1), 8, labels=(64, 64, 64))
