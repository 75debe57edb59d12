"""A generator of waveforms, in Linen."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen

BATCH, DTYPE = 16, "bfloat16"
Conv = partial(linen.Conv, dtype=jnp.bfloat16)
ConvTranspose = partial(linen.ConvTranspose, dtype=jnp.bfloat16)


class Vocoder(linen.Module):
    """Turns each frame into 256 samples, with three dilated residual layers at each rate."""

    @linen.compact
    def __call__(self, x):
        x = Conv(512, (7,))(x)
        for stride in (8, 8, 2, 2):
            x = ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(linen.leaky_relu(x))
            for dilation in (1, 3, 9):
                x += Conv(x.shape[-1], (3,), kernel_dilation=dilation)(linen.leaky_relu(x))
        return jnp.tanh(Conv(1, (7,))(linen.leaky_relu(x)))


def setup(key, batch):
    """With no mean in the frames, the first kernel's gradient would be mostly rounding."""
    frames = 1 + jax.random.normal(key, (batch, 128, 80), jnp.bfloat16)
    return Vocoder().init(key, frames[:1]), frames


def loss(parameters, frames):
    return jnp.square(Vocoder().apply(parameters, frames).astype(jnp.float32) - 0.5).mean(), None
