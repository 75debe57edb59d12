"""DeepLabV3+ on a dilated ResNet-18, which segments images, in Linen."""

import jax
import jax.numpy as jnp
from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 16, "bfloat16"
SIDE, CLASSES = 512, 21


def layer(x, width, size=3, stride=1, dilation=1):
    options = dict(kernel_dilation=dilation, use_bias=False, dtype=DTYPE)
    return linen.BatchNorm(False, dtype=DTYPE)(
        linen.Conv(width, (size, size), stride, **options)(x)
    )


def enlarge(x, side):
    return jax.image.resize(x, (len(x), side, side, x.shape[-1]), "bilinear")


class DeepLab(linen.Module):
    @linen.compact
    def __call__(self, x):
        x, stages = linen.max_pool(linen.relu(layer(x, 64, 7, 2)), (3, 3), (2, 2), "SAME"), []
        for width, stride, dilation in [(64, 1, 1), (128, 2, 1), (256, 2, 1), (512, 1, 2)]:
            for step in (stride, 1):
                y = layer(linen.relu(layer(x, width, 3, step, dilation)), width, 3, 1, dilation)
                x = linen.relu(y + (x if x.shape == y.shape else layer(x, width, 1, step)))
            stages.append(x)
        scales = [layer(x, 256, 1), *(layer(x, 256, dilation=rate) for rate in (6, 12, 18))]
        x = linen.relu(layer(jnp.concatenate(list(map(linen.relu, scales)), -1), 256, 1))
        x = jnp.concatenate([enlarge(x, SIDE // 4), linen.relu(layer(stages[0], 48, 1))], -1)
        x = linen.Conv(CLASSES, (1, 1), dtype=DTYPE)(linen.relu(layer(x, 256)))
        return enlarge(x.astype(jnp.float32), SIDE)


setup, loss = classifier(DeepLab(), (SIDE, SIDE, 3), CLASSES, labels=(SIDE, SIDE))
