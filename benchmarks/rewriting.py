"""Times what `accelerate` adds to tracing, for 100 and 1,000 layers. It needs no GPU."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen

import jax_cudnn_ops as jco


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x):
        y = linen.Conv(256, (7,), feature_group_count=256, dtype=x.dtype)(x)
        x = linen.relu(x + linen.BatchNorm(False, dtype=x.dtype)(y))
        return x + linen.MultiHeadAttention(4, dtype=x.dtype)(linen.LayerNorm(dtype=x.dtype)(x))


def seconds_to_trace(depth: int, wrap: Callable) -> float:
    x = jax.ShapeDtypeStruct((32, 512, 256), jnp.bfloat16)
    variables = jax.eval_shape(Layer().init, jax.random.key(0), x)

    def model(layers, x):
        states = []
        for each in layers:
            x, state = Layer().apply(each, x, mutable=["batch_stats"])
            states.append(state)
        return x, states

    start = time.perf_counter()
    jax.make_jaxpr(wrap(model))([variables] * depth, x)
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds_to_trace(1, jco.accelerate)  # Each distinct op is traced once.
    for depth in (100, 1000):
        plain, accelerated = (seconds_to_trace(depth, f) for f in (lambda f: f, jco.accelerate))
        print(f"{depth} layers: {plain:.1f} s plain, {accelerated:.1f} s accelerated")
