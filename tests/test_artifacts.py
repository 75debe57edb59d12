"""What an earlier release exported still loads and runs."""

import artifacts
import jax
import pytest
from harness import TOLERANCES, assert_close, programs

from jax_cudnn_ops.core import native

each_target = pytest.mark.parametrize("target", native.TARGETS)


@each_target
def test_a_stored_export_compiles(target):
    """On a CPU too, the handler then parses each program."""
    exported, inputs, _ = artifacts.load(target)
    assert f'"{target}"' in jax.jit(exported.call).lower(*inputs).compile().as_text()
    assert programs(exported.mlir_module())


@pytest.mark.gpu
@each_target
def test_a_stored_export_gives_its_results(target):
    exported, inputs, expected = artifacts.load(target)
    for actual, wanted in zip(jax.jit(exported.call)(*inputs), expected, strict=True):
        assert_close(actual, wanted, 8 * TOLERANCES[actual.dtype.name])
