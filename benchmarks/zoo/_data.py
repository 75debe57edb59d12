"""Random inputs, and the parts of a training step that most Linen models share."""

import jax
import jax.numpy as jnp
import optax


def paddings(batch, length):
    """Rows of between three quarters and all of the length."""
    lengths = jnp.linspace(length, 0.75 * length, batch).astype(int)
    return (jnp.arange(length) >= lengths[:, None]).astype(jnp.float32)


def utterances(key, batch, frames, labels, classes):
    features = jax.random.normal(key, (batch, frames, 80))
    text = jax.random.randint(key, (batch, labels), 1, classes)
    return features, paddings(batch, frames), text, paddings(batch, labels)


def cross_entropy(logits, labels):
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classifier(model, item, classes, labels=(), dtype=jnp.bfloat16):
    """The `setup` and the `loss` of a Linen model, with so many labels for each item."""

    def setup(key, batch):
        x = jax.random.normal(key, (batch, *item), dtype)
        state = model.init(key, x[:1])
        return state.pop("params"), (
            state,
            x,
            jax.random.randint(key, (batch, *labels), 0, classes),
        )

    def loss(parameters, inputs):
        state, x, targets = inputs
        logits, state = model.apply({"params": parameters, **state}, x, mutable=["batch_stats"])
        return cross_entropy(logits, targets), state

    return setup, loss
