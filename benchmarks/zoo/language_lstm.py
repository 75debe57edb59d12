"""A language model of two LSTM layers, in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.zoo._data import cross_entropy

BATCH, DTYPE = 32, "float32"
WORDS, WIDTH = 10_000, 512


class LanguageModel(eqx.Module):
    embedding: eqx.nn.Embedding
    cells: list[eqx.nn.LSTMCell]
    head: eqx.nn.Linear

    def __init__(self, key):
        first, last, *keys = jax.random.split(key, 4)
        self.embedding = eqx.nn.Embedding(WORDS, WIDTH, key=first)
        self.cells = [eqx.nn.LSTMCell(WIDTH, WIDTH, key=key) for key in keys]
        self.head = eqx.nn.Linear(WIDTH, WORDS, key=last)

    def __call__(self, words):
        x = jax.vmap(self.embedding)(words)
        for cell in self.cells:

            def step(state, x, cell=cell):
                state = cell(x, state)
                return state, state[0]

            _, x = jax.lax.scan(step, (jnp.zeros(WIDTH), jnp.zeros(WIDTH)), x)
        return jax.vmap(self.head)(x)


def setup(key, batch):
    return LanguageModel(key), jax.random.randint(key, (batch, 257), 0, WORDS)


def loss(model, words):
    return cross_entropy(jax.vmap(model)(words[:, :-1]), words[:, 1:]), None
