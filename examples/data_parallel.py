"""Trains a network with batch norms on all devices, in one process or in several.

    python examples/data_parallel.py
    python examples/data_parallel.py --coordinator HOST:PORT --processes 2 --process 0  # and 1

Each device holds the weights and a part of the batch. The statistics and the gradients are those
of the whole batch, so the number of devices does not change the result. The data is scikit-learn's
copy of the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jax_cudnn_ops as jco

BATCH, HELD_OUT = 64, 256


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def conv(inputs: int) -> nnx.Conv:
            return jco.nnx.Conv(inputs, 32, (3, 3), use_bias=False, rngs=rngs)

        self.convs = nnx.List([conv(1), conv(32), conv(32)])
        self.norms = nnx.List([jco.nnx.BatchNorm(32, momentum=0.9, rngs=rngs) for _ in range(3)])
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.norms[0](self.convs[0](images), activation="relu")
        x = jco.max_pool(x, (2, 2), 2)
        y = self.norms[1](self.convs[1](x), activation="relu")
        x = self.norms[2](self.convs[2](y), residual=x, activation="relu")
        return self.head(x.mean((1, 2)))


def create(steps: int) -> tuple[Network, nnx.Optimizer]:
    model = Network(nnx.Rngs(0))
    rule = optax.sgd(optax.cosine_decay_schedule(0.1, steps), momentum=0.9)
    return model, nnx.Optimizer(model, rule, wrt=nnx.Param)


@jax.jit
def train_step(model: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array):
    def loss(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return model, optimizer, value


@jax.jit
def accuracy(model: Network, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (model(images).argmax(-1) == labels).mean()


def shard(mesh: jax.sharding.Mesh, *arrays: np.ndarray) -> list[jax.Array]:
    """Each process reads only the rows of its own devices."""
    rows = jax.NamedSharding(mesh, jax.P("data"))
    return [jax.make_array_from_callback(x.shape, rows, x.__getitem__) for x in arrays]


def train(mesh: jax.sharding.Mesh, steps: int) -> None:
    def show(text: str) -> None:
        if jax.process_index() == 0:
            print(text)

    digits, rng = load_digits(), np.random.default_rng(0)  # One seed, so all draw one batch.
    images, labels = (digits.images[..., None] / 8 - 1).astype("f"), digits.target.astype("i")
    held_out, training = np.split(rng.permutation(len(labels)), [HELD_OUT])
    model, optimizer = jax.jit(create, static_argnums=0)(steps)

    step = train_step.lower(
        model, optimizer, *shard(mesh, images[:BATCH], labels[:BATCH])
    ).compile()
    calls = step.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls a step" if calls else "the XLA reference"
    show(f"{mesh.size} x {jax.devices()[0].device_kind} in {jax.process_count()} processes: {ran}")

    for count in range(1, steps + 1):
        rows = rng.choice(training, BATCH, replace=False)
        model, optimizer, loss = step(model, optimizer, *shard(mesh, images[rows], labels[rows]))
        if count % max(1, steps // 10) == 0:
            show(f"step {count:4}  loss {loss:.6f}")
    model.eval()
    found = accuracy(model, *shard(mesh, images[held_out], labels[held_out]))
    show(f"Held-out accuracy: {found:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--coordinator", help="HOST:PORT, where process 0 will listen")
    parser.add_argument("--processes", type=int, help="by default as the cluster says")
    parser.add_argument("--process", type=int, help="this one's number, from 0")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be positive")
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process)
    if BATCH % jax.device_count():
        parser.error(f"the {jax.device_count()} devices must divide the batch of {BATCH}")
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        train(mesh, args.steps)


if __name__ == "__main__":
    main()
