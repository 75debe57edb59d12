"""What a recurrent layer adds up over its steps keeps its digits, in one call or in many."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import assert_close, normal, on_gpu

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("emulated")
STEPS = 600
memories = pytest.mark.parametrize("cell", ["lstm", "gru"])
defaults = pytest.mark.parametrize("implementation", ["xla", "auto"], indirect=True)


def memory(state):
    return getattr(state, "c", state)


def slow_layer(cell, size, dtype):
    """An LSTM's `c` gains 1/512 a step, and a GRU's `h` 1/1097 of its distance from 1."""
    biases = [30, 30, 1 / 512, 30] if cell == "lstm" else [0, 7, 30]
    zeros = np.zeros((len(biases) * size, size), dtype)
    expected = STEPS / 512 if cell == "lstm" else 1 - (1 + np.exp(-7)) ** -STEPS
    return [jco.RNNWeights(zeros[:, :4], zeros, np.repeat(biases, size).astype(dtype))], expected


@memories
@defaults
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [4, on_gpu(1024), on_gpu(2048)])
def test_small_changes_add_up(cell, implementation, dtype, size):
    (weights, expected), run = slow_layer(cell, size, dtype), getattr(jco, cell)
    x = np.zeros((1, STEPS, 4), dtype)

    @jax.jit
    def by_steps():
        first = run(x[:, :1], weights)[1]
        return jax.lax.fori_loop(1, STEPS, lambda _, s: run(x[:, :1], weights, s)[1], first)

    y, whole = jax.jit(run)(x, weights)
    assert (y.dtype, memory(whole).dtype) == (dtype, "float32")
    np.testing.assert_allclose([memory(whole), memory(by_steps())], expected, 2e-3)


@memories
def test_auto_never_rounds_the_memory(cell):
    weights = jax.eval_shape(partial(jco.init_rnn, jax.random.key(0), cell, 8, 2048, dtype="e"))
    (entry,) = jco.explain(getattr(jco, cell), np.zeros((2, 3, 8), "e"), weights)
    assert (entry.implementation, "at every step" in entry.reason) == ("xla", True)


@memories
@pytest.mark.parametrize("passed", ["bfloat16", "float16", "float32"])
def test_a_state_comes_back_in_its_own_dtype(cell, passed):
    weights = jco.init_rnn(jax.random.key(0), cell, 3, 4, dtype="bfloat16")
    x, state = jnp.ones((2, 5, 3), "bfloat16"), jnp.ones((1, 2, 4), passed)
    state = jco.LSTMState(state.astype(x.dtype), state) if cell == "lstm" else state
    with jax.numpy_dtype_promotion("strict"):
        y, last = jax.eval_shape(getattr(jco, cell), x, weights, state)
    assert y.dtype == x.dtype
    assert jax.tree.map(lambda s: s.dtype, last) == jax.tree.map(lambda s: s.dtype, state)


@defaults
def test_a_weights_gradient_adds_up(implementation):
    """Each step adds 1 to it, and bfloat16 cannot count past 256."""
    weights = jco.RNNWeights(None, jnp.zeros((1, 1), "bfloat16"))
    x = jnp.ones((STEPS + 1, 1), "bfloat16")
    gradient = jax.jit(jax.grad(lambda w: jco.rnn(x, w, activation="relu")[0].sum()))(weights)
    assert gradient.w_hh == STEPS


@partial(jax.jit, static_argnums=0)
def piece(cell, x, weights, state, lengths, resets):
    return getattr(jco, cell)(x, weights, state, lengths=lengths, resets=resets)


@defaults
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@settings(max_examples=6)
@given(st.lists(st.integers(0, 12), min_size=3, max_size=3), st.integers(0, 99))
def test_pieces_give_what_the_whole_gives(cell, implementation, lengths, seed):
    weights = jco.init_rnn(jax.random.key(seed), cell, 3, 4, num_layers=2, dtype="bfloat16")
    x, resets = normal((3, 12, 3), "bfloat16", seed), normal((3, 12), seed=seed) > 1
    y, last = piece(cell, x, weights, None, np.array(lengths), resets)
    state, parts = jax.tree.map(jnp.zeros_like, last), []
    for start in range(0, 12, 4):
        steps, left = slice(start, start + 4), np.array(lengths) - start
        part, state = piece(cell, x[:, steps], weights, state, left, resets[:, steps])
        parts.append(part)
    assert_close([np.concatenate(parts, 1), *jax.tree.leaves(state)], [y, *jax.tree.leaves(last)])
