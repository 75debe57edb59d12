"""A pullback that was made on the CPU holds residuals that the GPU's backward pass can read."""

from functools import partial

import jax
import numpy as np
import pytest
from ops import test_attention as attention
from support import emulator
from support.harness import assert_close, lower_for_cuda, normal, targets
from support.rows import BY_NAME

import jax_cudnn_ops as jco

ROWS = ["lstm-ragged", "lstm-clipped", "lstm-projected", "gru-stacked", "rnn-tanh", "rnn-relu"]
ROWS += ["max_pool", "group_norm", "layer_norm", "batch_norm-residual-relu"]


def check_moved(f, inputs, tolerance):
    cpu, gpu = jax.devices("cpu")[0], jax.devices()[0]  # With no GPU, the second is emulated.
    y, pullback = jax.jit(partial(jax.vjp, f))(*jax.device_put(inputs, cpu))
    dy, apply = normal(y.shape, y.dtype), jax.jit(lambda pullback, dy: pullback(dy))
    expected, moved = apply(pullback, dy), jax.device_put(pullback, gpu)
    assert targets(lower_for_cuda(apply, moved, dy))
    with emulator.mode("emulate"):
        assert_close(apply(moved, dy), expected, tolerance)


@pytest.mark.every_case
@pytest.mark.parametrize("name", ROWS)
def test_a_pullback_moves_to_the_gpu(name):
    check_moved(BY_NAME[name].call, BY_NAME[name].inputs(), 1e-4)


def test_resets_move():
    weights = jco.init_rnn(jax.random.key(0), "lstm", 3, 4)
    f = partial(jco.lstm, resets=np.eye(2, 5, 2), lengths=[5, 4], precision="highest")
    check_moved(lambda x: f(x, weights)[0], [normal((2, 5, 3))], 1e-4)


def test_a_large_padded_window_moves(attach):
    attach(multiprocessors=1)  # Which the few windows then fill.
    f = partial(jco.max_pool, window_shape=(17, 16), strides=(2, 1), padding="SAME")
    check_moved(f, [normal((2, 20, 20, 8))], 1e-5)


@pytest.mark.parametrize("name", ["plain", "ragged", "everything"])
def test_attention_moves(name):
    f = partial(jco.dot_product_attention, **attention.OPTIONS[name])
    check_moved(f, attention.problem("float16"), 5e-2)


@pytest.mark.gpu
def test_one_program_runs_cudnns_forward_pass_once():
    row = BY_NAME["lstm-projected"]
    step = jax.jit(jax.grad(lambda *inputs: row.call(*inputs).sum()))
    text = step.lower(*row.inputs()).compile().as_text()
    assert (len(targets(text)), "conditional(" in text) == (2, False)
