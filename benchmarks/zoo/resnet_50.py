"""ResNet-50, in Linen."""

from functools import partial

import jax.numpy as jnp
from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 256, "bfloat16"
Conv = partial(linen.Conv, dtype=jnp.bfloat16)
BatchNorm = partial(linen.BatchNorm, use_running_average=False, dtype=jnp.bfloat16)


class ResNet50(linen.Module):
    @linen.compact
    def __call__(self, x):
        def layer(x, width, size, stride=1, **options):
            return BatchNorm(**options)(Conv(width, (size, size), stride, use_bias=False)(x))

        x = linen.max_pool(linen.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
            for block in range(blocks):
                stride = 2 if block == 0 and width > 64 else 1
                y = linen.relu(layer(linen.relu(layer(x, width, 1)), width, 3, stride))
                y = layer(y, 4 * width, 1, scale_init=linen.initializers.zeros)
                x = linen.relu(y + (x if block else layer(x, 4 * width, 1, stride)))
        return linen.Dense(1000, dtype=jnp.bfloat16)(x.mean((1, 2)))


setup, loss = classifier(ResNet50(), (224, 224, 3), 1000)
