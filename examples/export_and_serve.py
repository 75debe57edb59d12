"""Exports a model where there is no GPU, and serves it in another process where there is one.

    python examples/export_and_serve.py export digits.jax
    python examples/export_and_serve.py serve digits.jax

The file holds the weights, and programs for both a CPU and an NVIDIA GPU. The data is
scikit-learn's copy of the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jax_cudnn_ops as jco  # A server needs this too: it registers the custom calls.

BATCH = 256  # Fixed, since a symbolic size would export the reference.


def digits() -> tuple[tuple[np.ndarray, np.ndarray], ...]:
    """Images and labels to train on, and a batch that is held out."""
    data = load_digits()
    held_out, training = np.split(np.random.default_rng(0).permutation(len(data.target)), [BATCH])
    images = (data.images[..., None] / 8 - 1).astype("f")
    return tuple((images[rows], data.target[rows]) for rows in (training, held_out))


def network(params: dict, images: jax.Array) -> jax.Array:
    """A convolution, and a GRU that reads its rows from the top."""
    x = jco.max_pool(jco.conv(images, params["kernel"], activation="relu"), (2, 2), 2)
    _, h = jco.gru(x.reshape(len(x), 4, 64), params["gru"])
    return h[0] @ params["head"]


def train(images: np.ndarray, labels: np.ndarray) -> dict:
    keys, optimizer = jax.random.split(jax.random.key(0), 3), optax.adam(1e-2)
    params = dict(
        kernel=jax.random.normal(keys[0], (3, 3, 1, 16)) / 3,
        gru=jco.init_rnn(keys[1], "gru", 64, 32),
        head=jax.random.normal(keys[2], (32, 10)) / 6,
    )

    def loss(params: dict, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = network(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(len(labels), size=(300, 64)):
        params, state = step(params, state, images[rows], labels[rows])
    return params


def report(predict, images: np.ndarray, labels: np.ndarray) -> None:
    compiled = jax.jit(predict).lower(images).compile()
    calls = compiled.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls" if calls else "the XLA reference"
    log_probs = np.asarray(compiled(images))
    print(f"On {jax.devices()[0].device_kind} with {ran}")
    print(f"Held-out accuracy: {np.mean(log_probs.argmax(-1) == labels):.1%}")
    print(f"Held-out loss: {-log_probs[np.arange(BATCH), labels].mean():.5f}")


def export(path: pathlib.Path) -> None:
    training, held_out = digits()
    params = train(*training)
    predict = jax.jit(lambda images: jco.log_softmax(network(params, images)))
    exported = jax.export.export(
        predict, platforms=["cpu", "cuda"], disabled_checks=jco.EXPORT_CHECKS
    )(jax.ShapeDtypeStruct((BATCH, 8, 8, 1), jnp.float32))
    path.write_bytes(exported.serialize())
    report(predict, *held_out)


def serve(path: pathlib.Path) -> None:
    """Uses nothing of the model's code."""
    report(jax.export.deserialize(bytearray(path.read_bytes())).call, *digits()[1])


def main() -> None:
    commands = {"export": export, "serve": serve}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("path", type=pathlib.Path)
    args = parser.parse_args()
    try:
        commands[args.command](args.path)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
