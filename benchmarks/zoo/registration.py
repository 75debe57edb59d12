"""A network that predicts the flow which warps one volume onto another, in Linen."""

import jax
import jax.numpy as jnp
from flax import linen
from jax.scipy.ndimage import map_coordinates

BATCH, DTYPE = 1, "float32"
SHAPE = 160, 192, 224


def layer(x, width, stride=1):
    return linen.leaky_relu(linen.Conv(width, (3, 3, 3), stride)(x), 0.2)


def enlarge(x, method):
    return jax.image.resize(x, (len(x), *(2 * n for n in x.shape[1:4]), x.shape[-1]), method)


@jax.vmap
def warp(volume, flow):
    places = jnp.indices(flow.shape[:3]) + jnp.moveaxis(flow, -1, 0)
    return jax.vmap(lambda band: map_coordinates(band, places, 1, "nearest"), -1, -1)(volume)


class Flow(linen.Module):
    @linen.compact
    def __call__(self, moving, fixed):
        skips = [jnp.concatenate([moving, fixed], -1)]
        for width in (16, 32, 32, 32):
            skips.append(layer(skips[-1], width, 2))
        x = skips[-1]
        for skip in skips[-2:0:-1]:
            x = jnp.concatenate([enlarge(layer(x, 32), "nearest"), skip], -1)
        flow = linen.Conv(3, (3, 3, 3))(layer(x, 16)) / 2**5
        for _ in range(5):  # Scaling and squaring integrates the velocity.
            flow += warp(flow, flow)
        return 2 * enlarge(flow, "trilinear")


def setup(key, batch):
    coarse = jax.random.normal(key, (2 * batch, 10, 12, 14, 1))
    moving, fixed = jnp.split(jax.image.resize(coarse, (2 * batch, *SHAPE, 1), "cubic"), 2)
    return Flow().init(key, *[moving[:1, :16, :16, :16]] * 2), (moving, fixed)


def loss(parameters, inputs):
    moving, fixed = inputs
    flow = Flow().apply(parameters, moving, fixed)
    roughness = sum(jnp.square(jnp.diff(flow, axis=axis)).mean() for axis in (1, 2, 3))
    return jnp.square(warp(moving, flow) - fixed).mean() + 0.01 * roughness, None
