"""MobileNetV2, in Linen."""

from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 128, "bfloat16"
STAGES = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)


def layer(x, width, size=1, stride=1, groups=1):
    options = dict(feature_group_count=groups, use_bias=False, dtype=DTYPE)
    return linen.BatchNorm(False, dtype=DTYPE)(
        linen.Conv(width, (size, size), stride, **options)(x)
    )


class MobileNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu6(layer(x, 32, 3, 2))
        x = layer(linen.relu6(layer(x, 32, 3, groups=32)), 16)
        for width, depth, stride in STAGES:
            for block in range(depth):
                wide = 6 * x.shape[-1]
                y = linen.relu6(layer(x, wide))
                y = layer(linen.relu6(layer(y, wide, 3, 1 if block else stride, wide)), width)
                x = x + y if block else y
        return linen.Dense(1000, dtype=DTYPE)(linen.relu6(layer(x, 1280)).mean((1, 2)))


setup, loss = classifier(MobileNet(), (224, 224, 3), 1000)
