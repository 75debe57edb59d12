"""Recurrent code as the frameworks' users write it, each case with a scan inside.

`CELLS[name]()` gives `(f, inputs)`, where `f(*inputs)` is one float32 array. The inputs are float32
arrays: the data, and then the weights. Lengths, masks and resets are constants of `f`.

The cases named `keras-*` need `KERAS_BACKEND=jax`, as the tests' `keras` fixture sets it.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

from support.harness import normal

BATCH, STEPS, FEATURES, SIZE, SEEDS = 3, 6, 5, 16, 2
LENGTHS = (6, 4, 1)


def _data(*mapped):
    return normal((*mapped, BATCH, STEPS, FEATURES))


def _case(apply, x, like):
    """Draws weights of the shapes in `like`, since a framework's biases start at zero."""
    leaves, structure = jax.tree.flatten(like)
    weights = [normal(w.shape, seed=1 + i) / 4 for i, w in enumerate(leaves)]

    def f(x, *weights):
        results = jax.tree.leaves(apply(structure.unflatten(weights), x))
        return jnp.concatenate([y.ravel() for y in results])

    return f, [x, *weights]


def _linen(model, **options):
    x = _data()
    like = jax.eval_shape(model.init, jax.random.key(0), x)
    return _case(partial(model.apply, return_carry=True, **options), x, like)


def _linen_rnn(cell, **options):
    return _linen(linen.RNN(getattr(linen, cell)(SIZE)), **options)


def _linen_bidirectional(**options):
    forward, backward = (linen.RNN(linen.OptimizedLSTMCell(SIZE)) for _ in range(2))
    return _linen(linen.Bidirectional(forward, backward), **options)


def _nnx(build, **options):
    def apply(state, x):
        model = build()
        nnx.update(model, state)
        return model(x, return_carry=True, **options)

    return _case(apply, _data(), jax.eval_shape(lambda: nnx.state(build(), nnx.Param)))


def _nnx_layer(cell):
    zeros = nnx.initializers.zeros  # The orthogonal default would leave a QR in the program.
    inits = dict(kernel_init=zeros, recurrent_kernel_init=zeros)
    return nnx.RNN(getattr(nnx, cell)(FEATURES, SIZE, rngs=nnx.Rngs(0), **inits))


def _nnx_rnn(cell, **options):
    return _nnx(partial(_nnx_layer, cell), **options)


def _nnx_bidirectional(**options):
    return _nnx(lambda: nnx.Bidirectional(_nnx_layer("GRUCell"), _nnx_layer("GRUCell")), **options)


class _Policy(linen.Module):
    """The memory of an agent, which starts afresh with each episode."""

    @partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, h, inputs):
        x, is_new = inputs
        return linen.GRUCell(SIZE)(jnp.where(is_new[:, None], 0, h), x)


def _policy(*mapped):
    def run(method, first, x):
        resets = np.eye(STEPS, BATCH, -2, bool)
        return method(first, jnp.ones((BATCH, SIZE)), (x.swapaxes(0, 1), resets))

    init, apply = partial(run, _Policy().init), partial(run, _Policy().apply)
    if mapped:
        init, apply = jax.vmap(init), jax.vmap(apply)
    x = _data(*mapped)
    return _case(apply, x, jax.eval_shape(init, jax.random.split(jax.random.key(0), mapped), x))


def _equinox(name):
    def one_row(cell, x):
        def step(state, x):
            state = cell(x, state)
            return state, state[0] if name == "LSTMCell" else state

        h = jnp.zeros(SIZE)
        return lax.scan(step, (h, h) if name == "LSTMCell" else h, x)

    like = jax.eval_shape(lambda: getattr(eqx.nn, name)(FEATURES, SIZE, key=jax.random.key(0)))
    return _case(jax.vmap(one_row, (None, 0)), _data(), like)


def _haiku(name):
    hk = pytest.importorskip("haiku")

    def forward(x):
        core = getattr(hk, name)(SIZE)
        return hk.dynamic_unroll(core, x, core.initial_state(BATCH), time_major=False)

    model, x = hk.without_apply_rng(hk.transform(forward)), _data()
    return _case(model.apply, x, jax.eval_shape(model.init, jax.random.key(0), x))


def _keras(name, *, masked=False, **options):
    keras = pytest.importorskip("keras")
    inits = dict(kernel_initializer="zeros", recurrent_initializer="zeros")
    layer = getattr(keras.layers, name)(
        SIZE, return_sequences=True, return_state=True, **inits, **options
    )
    layer.build((BATCH, STEPS, FEATURES))

    def apply(weights, x):
        mask = jnp.arange(STEPS)[None] < jnp.array(LENGTHS)[:, None] if masked else None
        rest = [variable.value for variable in layer.non_trainable_variables]
        return layer.stateless_call(weights, rest, x, mask=mask)[0]

    return _case(apply, _data(), [variable.value for variable in layer.trainable_variables])


def _filter():
    """Holt's smoothing of a level and a trend."""

    def apply(gains, x):
        alpha, beta = jax.nn.sigmoid(gains)

        def step(t, carry):
            level, trend, smoothed = carry
            error = x[:, t] - (level + trend)
            level, trend = level + trend + alpha[None] * error, trend + beta[None] * error
            return level, trend, smoothed.at[:, t].set(level)

        return lax.fori_loop(0, STEPS, step, (x[:, 0], jnp.zeros_like(x[:, 0]), jnp.zeros_like(x)))

    return _case(apply, _data(), np.zeros((2, FEATURES)))


def _with_and_without_lengths(builders):
    ragged = dict(seq_lengths=np.array(LENGTHS))
    return builders | {f"{name}-lengths": partial(f, **ragged) for name, f in builders.items()}


_FLAX = dict(
    lstm="LSTMCell", optimized_lstm="OptimizedLSTMCell", gru="GRUCell", simple="SimpleCell"
)
_KERAS = {
    "keras-lstm": partial(_keras, "LSTM"),
    "keras-gru": partial(_keras, "GRU"),
    "keras-gru-reset_before": partial(_keras, "GRU", reset_after=False),
    "keras-simple": partial(_keras, "SimpleRNN"),
}
CELLS = {
    **_with_and_without_lengths(
        {
            **{f"linen-{name}": partial(_linen_rnn, cell) for name, cell in _FLAX.items()},
            "linen-mgu": partial(_linen_rnn, "MGUCell"),  # NNX has none.
            "linen-bidirectional": _linen_bidirectional,
            **{f"nnx-{name}": partial(_nnx_rnn, cell) for name, cell in _FLAX.items()},
            "nnx-bidirectional": _nnx_bidirectional,
        }
    ),
    "linen-resets": _policy,
    "linen-resets-seeds": partial(_policy, SEEDS),
    "equinox-lstm": partial(_equinox, "LSTMCell"),
    "equinox-gru": partial(_equinox, "GRUCell"),
    "haiku-lstm": partial(_haiku, "LSTM"),
    "haiku-gru": partial(_haiku, "GRU"),
    **_KERAS,
    **{f"{name}-mask": partial(build, masked=True) for name, build in _KERAS.items()},
    # On a GPU, "keras-lstm" calls `jax.experimental.rnn` and holds no scan. This one always does.
    "keras-lstm-no_cudnn": partial(_keras, "LSTM", use_cudnn=False),
    "fori_loop-filter": _filter,
}
