"""A policy of `jax.checkpoint` saves a kernel's results by name."""

from functools import partial

import jax
import pytest
from support.harness import (
    TOLERANCES,
    assert_close,
    normal,
    targets,
    training_step,
    value_and_pullback,
)
from support.rows import BY_NAME

import jax_cudnn_ops as jco

NAMES = {
    "conv": "conv",
    "conv-residual-relu": "conv",
    "conv_transpose-3d": "conv_transpose",
    "ctc_loss-blank_0": "ctc_loss",
    "layer_norm": "layer_norm",
    "lstm-ragged": "lstm",
    "lstm-ragged-native": "lstm",
    "batch_norm-residual-relu-native": "batch_norm",
    "group_norm-native": "group_norm",
    "max_pool-native": "max_pool",
    "scan-cell-native": "scan",
    "avg_pool-native": "avg_pool",
    "grid_sample-native": "grid_sample",
}


def saving(f, op):
    policy = jax.checkpoint_policies.save_only_these_names(f"jax_cudnn_ops.{op}")
    return jax.checkpoint(f, policy=policy)


def check_calls(f, op, inputs):
    def calls(g):
        return len(targets(training_step(g, *inputs)))

    def squared(*xs):  # Its gradient needs the op's result.
        return f(*xs) ** 2

    assert calls(saving(squared, op)) == calls(squared) < calls(saving(squared, "another_op"))


@pytest.mark.every_case
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_forward_pass_runs_once(name):
    row = BY_NAME[name]
    with jco.options(implementation=row.backend):
        check_calls(row.call, NAMES[name], row.inputs())


def test_saved_attention_runs_once(cudnn):
    f = partial(jco.dot_product_attention, is_causal=True)
    check_calls(f, "dot_product_attention", list(normal((3, 2, 8, 2, 8), "float16")))


@pytest.mark.parametrize("name", ["batch_norm-residual-relu-native", "max_pool-native"])
def test_gradients_from_saved_results(name, native):
    row = BY_NAME[name]
    inputs = row.inputs()
    dy = normal(row.value(*inputs).shape)
    _, found = jax.jit(partial(value_and_pullback, saving(row.call, NAMES[name])))(inputs, dy)
    assert_close(found, row.gradients(inputs, dy), row.slack * TOLERANCES["float32"])


@pytest.mark.parametrize("implementation", ["auto", "cudnn"], indirect=True)
def test_a_named_result_of_a_linear_op_can_be_transposed(implementation):
    x, gradient = normal((2, 3, 8)), jax.grad(lambda x: (jco.band_mean(x) ** 2).sum())
    assert_close(jax.jit(jax.linear_transpose(gradient, x))(x)[0], gradient(x))
