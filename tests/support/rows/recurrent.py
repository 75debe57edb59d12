"""The rows of the recurrent layers.

A row is a function of float arrays, so lengths come from the signs of its inputs, and the weights
from one vector.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support import oracles
from support.harness import Row

BATCH, STEPS, FEATURES, HIDDEN = 4, 4, 3, 3


def run(kind, x, weights, h, c, **options):
    """Any cell through one signature. Returns `y`, `h` and `c`."""
    if kind == "lstm":
        y, state = jco.lstm(x, weights, jco.LSTMState(h, c), **options)
        return y, *state
    op = jco.gru if kind == "gru" else partial(jco.rnn, activation=kind)
    return *op(x, weights, h, **options), c


def recurrent_row(name, kind, *, ragged=False, without=(), clip=None, transformed=False, **sizes):
    cell = kind if kind in ("lstm", "gru") else "rnn"
    hidden = sizes.pop("hidden_size", HIDDEN)
    like = jax.eval_shape(lambda: jco.init_rnn(jax.random.key(0), cell, FEATURES, hidden, **sizes))
    like = jax.tree.map(
        lambda w: w._replace(**dict.fromkeys(without)), like, is_leaf=lambda w: hasattr(w, "w_hh")
    )
    leaves, structure = jax.tree.flatten(like)
    ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
    depth = sizes.get("num_layers", 1) * (1 + sizes.get("bidirectional", False))

    def apply(xp, network, x, vector, state):
        parts = [
            vector[end - w.size : end].reshape(w.shape) / 4
            for w, end in zip(leaves, ends, strict=True)
        ]
        h, c = xp.moveaxis(state, 0, 2) / 4
        lengths = (x[:, :, 0] > 0).sum(1) if ragged else None
        y, h, c = network(
            x / 2, structure.unflatten(parts), h[..., : sizes.get("proj_size")], c, lengths
        )
        outputs = [y, xp.moveaxis(h, 1, 0), xp.moveaxis(c, 1, 0)]
        return xp.concatenate([a.reshape(a.shape[0], math.prod(a.shape[1:])) for a in outputs], 1)

    def ours(x, weights, h, c, lengths):
        options = {"cell_clip": clip} if clip else {}
        return run(kind, x, weights, h, c, lengths=lengths, precision="highest", **options)

    def oracle(x, weights, h, c, lengths):
        lengths = [STEPS] * len(x) if lengths is None else lengths
        return oracles.recurrent(kind, x, weights, h, c, lengths, clip or np.inf)

    layers = sizes.get("num_layers", 1)
    return Row(
        name,
        partial(apply, jnp, ours),
        partial(apply, np, oracle),
        ((BATCH, STEPS, FEATURES), (ends[-1],), (BATCH, 2, depth, hidden)),
        (layers, 2 * layers),
        slack=4,
        second_order=transformed or kind == "relu",
        transformed=transformed,
        native_calls=None if "proj_size" in sizes else (layers, 2 * layers),
    )


ROWS = [
    recurrent_row("lstm", "lstm"),
    recurrent_row(
        "lstm-ragged", "lstm", ragged=True, bidirectional=True, hidden_size=2, transformed=True
    ),
    recurrent_row("lstm-projected", "lstm", ragged=True, proj_size=2, without=["b_hh"]),
    recurrent_row("lstm-clipped", "lstm", ragged=True, clip=0.375, without=["b_ih"]),
    recurrent_row("gru", "gru", transformed=True),
    recurrent_row(
        "gru-stacked", "gru", ragged=True, bidirectional=True, num_layers=2, hidden_size=2
    ),
    recurrent_row("gru-skip_input", "gru", without=["w_ih", "b_ih", "b_hh"]),
    recurrent_row("rnn-tanh", "tanh", bidirectional=True),
    recurrent_row("rnn-relu", "relu", ragged=True),
]
