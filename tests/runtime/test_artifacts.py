"""What an earlier release stored still loads and runs."""

import pickle

import jax
import numpy as np
import pytest
from support import artifacts
from support.harness import ROOT, TOLERANCES, assert_close, programs

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import library

each_export = pytest.mark.parametrize("name", artifacts.CONTENTS)


def test_each_target_has_a_stored_export():
    assert set(library.TARGETS) <= set(artifacts.CONTENTS)


@each_export
def test_a_stored_export_compiles(name):
    """On a CPU too, the handler then parses each program."""
    exported, inputs, _ = artifacts.load(name)
    target, *_ = name.split("-")
    assert f'"{target}"' in jax.jit(exported.call).lower(*inputs).compile().as_text()
    assert programs(exported.mlir_module())


@pytest.mark.gpu
@each_export
def test_a_stored_export_gives_its_results(name):
    exported, inputs, expected = artifacts.load(name)
    for actual, wanted in zip(jax.jit(exported.call)(*inputs), expected, strict=True):
        assert_close(actual, wanted, 8 * TOLERANCES[actual.dtype.name])


def test_pickled_weight_trees_load():
    def arrays(count):
        return [np.full(2, i, np.float32) for i in range(count)]

    trees = pickle.loads((ROOT / "tests" / "stored" / "weight_trees.pickle").read_bytes())
    expected = dict(
        attention=jco.AttentionWeights(*arrays(5)),
        rnn=[(jco.RNNWeights(*arrays(4)), jco.RNNWeights(*arrays(5)))],
        state=jco.LSTMState(*arrays(2)),
    )
    assert jax.tree.structure(trees) == jax.tree.structure(expected)
    np.testing.assert_array_equal(jax.tree.leaves(trees), jax.tree.leaves(expected))
