"""Six layers of a diagonal state-space model on an associative scan, in Linen."""

import jax
import jax.numpy as jnp
from flax import linen

from benchmarks.zoo._data import classifier

BATCH, DTYPE = 16, "float32"
WIDTH, STATES = 128, 256


@jax.vmap
def combine(first, second):
    return second[0] * first[0], second[0] * first[1] + second[1]


class StateSpace(linen.Module):
    @linen.compact
    def __call__(self, x):
        def complex_matrix(name, shape):
            parts = self.param(name, linen.initializers.normal(0.05), (2, *shape))
            return parts[0] + 1j * parts[1]

        decay, phase = self.param("poles", linen.initializers.uniform(1), (2, STATES))
        poles = jnp.exp(-jnp.exp(-5 * decay) + 1j * phase)
        b, c = complex_matrix("b", (WIDTH, STATES)), complex_matrix("c", (STATES, WIDTH))

        def run(x):
            _, h = jax.lax.associative_scan(combine, (poles * jnp.ones((len(x), STATES)), x @ b))
            return (h @ c).real

        return jax.vmap(run)(x) + self.param("skip", linen.initializers.ones, (WIDTH,)) * x


class S5(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(WIDTH)(x)
        for _ in range(6):
            y = linen.gelu(StateSpace()(linen.LayerNorm()(x)))
            x += y * linen.sigmoid(linen.Dense(WIDTH)(y))
        return linen.Dense(10)(x.mean(1))


setup, loss = classifier(S5(), (4096, 3), 10, dtype=jnp.float32)
