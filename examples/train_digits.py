"""Trains a small densely connected network with a squeeze-and-excite gate on 8x8 digits.

A functional `jax.grad` loop, then jit-compiled inference that `vmap` maps over held-out images. On
a GPU the band ops run on cuDNN, by request. The data is scikit-learn's copy of the UCI set of
handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_cudnn_ops as jco

Layer = dict[str, jax.Array]
Params = dict[str, Layer]

GROWTH, DEPTH, CLASSES = 24, 3, 10
EPOCHS, BATCH = 30, 64
REQUIRED_ACCURACY = 0.97
# Under `jit`, "auto" would leave the band ops to XLA, which fuses them with their neighbours.
BANDS = dict(implementation="cudnn" if jax.default_backend() == "gpu" else "auto")


def init(key: jax.Array) -> Params:
    bands = GROWTH * (DEPTH + 1)
    shapes = {
        "stem": (3, 3, 1, GROWTH),
        **{f"dense{i}": (3, 3, GROWTH * (i + 1), GROWTH) for i in range(DEPTH)},
        "squeeze": (bands, 16),
        "excite": (16, bands),
        "reduce": (3, 3, bands, 64),
        "classify": (64, CLASSES),
    }
    keys = jax.random.split(key, len(shapes))
    return {
        name: {"kernel": jax.nn.initializers.he_normal()(k, shape), "bias": jnp.zeros(shape[-1])}
        for k, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def conv(layer: Layer, x: jax.Array) -> jax.Array:
    return jco.conv(x, layer["kernel"], layer["bias"], activation="relu")


def dense(layer: Layer, x: jax.Array, activation: str | None = None) -> jax.Array:
    return jco.band_bias(x @ layer["kernel"], layer["bias"], activation=activation, **BANDS)


def network(params: Params, images: jax.Array) -> jax.Array:
    x = conv(params["stem"], images)
    for i in range(DEPTH):
        x = jco.band_concat([x, conv(params[f"dense{i}"], x)], **BANDS)
    summary = dense(params["squeeze"], jco.band_mean(x, keepdims=True, **BANDS), "relu")
    x = jco.binary(x, dense(params["excite"], summary, "sigmoid"), "mul")
    x = jco.layer_norm(conv(params["reduce"], jco.max_pool(x, (2, 2), 2)))
    return dense(params["classify"], jco.band_mean(x, **BANDS))


def loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    log_probs = jco.log_softmax(network(params, images))
    return -jnp.take_along_axis(log_probs, labels[:, None], 1).mean()


@jax.jit
def predict(params: Params, images: jax.Array) -> jax.Array:
    logits = jax.vmap(network, (None, 0))(params, images[:, None])
    return jco.arg_reduce(logits[:, 0], "max", axis=-1)


def main() -> None:
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 1).astype(np.float32)
    x_train, x_test, y_train, y_test = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    steps = len(x_train) // BATCH
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(EPOCHS * steps, 5e-3))
    params = init(jax.random.key(0))
    state = optimizer.init(params)

    def train_step(params, state, images, labels):
        value, gradients = jax.value_and_grad(loss)(params, images, labels)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    print(jco.explain(network, params, x_train[:BATCH]), end="\n\n")
    step = jax.jit(train_step).lower(params, state, x_train[:BATCH], y_train[:BATCH]).compile()
    calls = step.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls a step" if calls else "the XLA reference"
    print(f"Training on {jax.devices()[0].device_kind} with {ran}")

    rng, start = np.random.default_rng(0), time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in rng.permutation(len(x_train))[: steps * BATCH].reshape(steps, BATCH):
            params, state, value = step(params, state, x_train[batch], y_train[batch])
            losses.append(value)
        print(f"epoch {epoch:2}  loss {np.mean(losses):.4f}  {time.perf_counter() - start:5.1f} s")

    accuracy = np.mean(predict(params, x_test) == y_test)
    print(f"Held-out accuracy: {accuracy:.1%} of {len(y_test)} images")
    if accuracy < REQUIRED_ACCURACY:
        raise SystemExit(f"That is below the expected {REQUIRED_ACCURACY:.0%}.")


if __name__ == "__main__":
    main()
