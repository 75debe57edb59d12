"""Trains a recurrent cell of its own, written with `lax.scan`, plain and under `jco.accelerate`.

The task is to sample and hold: at each step, repeat the last value that came with a mark. Both runs
start from the same weights and see the same data. On a GPU the accelerated scan is one kernel for
each pass, and on a CPU both runs are the same program.
"""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jax_cudnn_ops as jco

Params = dict[str, jax.Array]
Batch = tuple[jax.Array, jax.Array]

SIZE, BATCH, MARKED = 64, 32, 0.1
REQUIRED_LOSS = 0.05  # To answer zero throughout costs about 0.3.


def init(rng: np.random.Generator) -> Params:
    shapes = {"input": (2, 2 * SIZE), "state": (SIZE, 2 * SIZE), "output": (SIZE, 1)}
    params = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    return jax.device_put(params | {"bias": np.zeros(2 * SIZE)})


def network(params: Params, x: jax.Array) -> jax.Array:
    """Each unit relaxes towards a target, at a rate that the input and the state set."""

    def cell(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        rate, target = jnp.split(x @ params["input"] + h @ params["state"] + params["bias"], 2, 1)
        h += (jax.nn.soft_sign(target) - h) * (1 - jnp.exp(-jnp.exp(rate - 1)))
        return h, h

    _, states = lax.scan(cell, jnp.zeros((x.shape[1], SIZE)), x)
    return (states @ params["output"])[..., 0]


def draw_batch(rng: np.random.Generator, length: int) -> Batch:
    """Time comes first. The two features are the value and its mark."""
    values, marks = rng.uniform(-1, 1, (length, BATCH)), rng.random((length, BATCH)) < MARKED
    marks[0] = True
    last_marked = np.maximum.accumulate(marks * np.arange(length)[:, None])
    held = np.take_along_axis(values, last_marked, 0)
    return jax.device_put((np.stack([values, 4 * marks], 2), held))


def train(name: str, model: Callable[..., jax.Array], params: Params, batches: list[Batch]) -> None:
    schedule = optax.cosine_decay_schedule(2e-2, len(batches))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    state = jax.jit(optimizer.init)(params)

    def train_step(params, state, x, held):
        value, gradients = jax.value_and_grad(lambda p: ((model(p, x) - held) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    step = jax.jit(train_step).lower(params, state, *batches[0]).compile()
    jax.block_until_ready(step(params, state, *batches[0]))  # The first call loads the kernels.
    calls = step.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls a step" if calls else "XLA's loop"

    start = time.perf_counter()
    for batch in batches:
        params, state, value = step(params, state, *batch)
    loss = float(value)
    milliseconds = 1000 * (time.perf_counter() - start) / len(batches)
    print(f"{name:>11} loss: {loss:.5f}  {milliseconds:6.2f} ms a step, with {ran}")
    if not loss < REQUIRED_LOSS:
        raise SystemExit(f"That is not under the expected {REQUIRED_LOSS}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="of training (default: %(default)s)")
    parser.add_argument("--length", type=int, default=400, help="of a row (default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.length) < 1:
        parser.error("--steps and --length must be positive")

    rng = np.random.default_rng(0)
    params = init(rng)
    batches = [draw_batch(rng, args.length) for _ in range(args.steps)]
    accelerated = jco.accelerate(network)
    print(jco.explain(accelerated, params, batches[0][0]), end="\n\n")
    print(f"Training on {jax.devices()[0].device_kind}")
    train("plain", network, params, batches)
    train("accelerated", accelerated, params, batches)


if __name__ == "__main__":
    main()
