"""A U-Net that predicts the noise in latent images, in Linen."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen

BATCH, DTYPE = 16, "bfloat16"
Conv = partial(linen.Conv, kernel_size=(3, 3), dtype=DTYPE)
Dense = partial(linen.Dense, dtype=DTYPE)
GroupNorm = partial(linen.GroupNorm, 32, dtype=DTYPE)


class Block(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x, time):
        y = Conv(self.width)(linen.silu(GroupNorm()(x)))
        scale, shift = jnp.split(Dense(2 * self.width)(time)[:, None, None], 2, -1)
        y = Conv(self.width)(linen.silu(GroupNorm()(y) * (1 + scale) + shift))
        x = y + (x if x.shape[-1] == self.width else Dense(self.width)(x))
        if x.shape[1] > 32:
            return x
        tokens = GroupNorm()(x).reshape(len(x), -1, self.width)
        attention = linen.MultiHeadAttention(self.width // 64, dtype=DTYPE)
        return x + attention(tokens).reshape(x.shape)


class UNet(linen.Module):
    @linen.compact
    def __call__(self, x, t):
        angles = t[:, None] * 1e4 ** -jnp.linspace(0, 1, 64)
        time = linen.silu(Dense(512)(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)))
        x, skips = Conv(128)(x), []
        for width in (128, 256):
            skips.append(Block(width)(Block(width)(x, time), time))
            x = Conv(width, strides=2)(skips[-1])
        x = Block(512)(Block(512)(x, time), time)
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[-1]), "nearest")
            x = jnp.concatenate([Conv(skip.shape[-1])(x), skip], -1)
            x = Block(skip.shape[-1])(Block(skip.shape[-1])(x, time), time)
        return Conv(4)(linen.silu(GroupNorm()(x)))


def setup(key, batch):
    (x, noise), t = jax.random.normal(key, (2, batch, 64, 64, 4)), jnp.linspace(0, 1000, batch)
    return UNet().init(key, x[:1], t[:1]), (x, noise, t)


def loss(parameters, inputs):
    x, noise, t = inputs
    return jnp.square(UNet().apply(parameters, x + noise, t) - noise).mean(), None
