"""Every row against NumPy, in every dtype and on every implementation."""

from functools import partial

import jax
import pytest
from jax.test_util import check_grads
from support.harness import TOLERANCES, assert_close, normal, targets, value_and_pullback
from support.rows import NATIVE, ON_EACH_BACKEND, ROWS

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import sharding

every_row = pytest.mark.parametrize("row", ON_EACH_BACKEND, ids=str)


def check_row(row, dtype):
    inputs = row.inputs(dtype)
    expected = row.value(*inputs)
    cotangent = normal(expected.shape, dtype)
    y, gradients = jax.jit(partial(value_and_pullback, row.call))(inputs, cotangent)
    assert [x.dtype for x in (y, *gradients)] == [dtype] * (1 + len(inputs))
    tolerance = row.slack * TOLERANCES[y.dtype.name]
    assert_close(y, expected, tolerance)
    differencing_error = 1e-8
    assert_close(gradients, row.gradients(inputs, cotangent), max(tolerance, differencing_error))


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_value_and_gradient(row, dtype, implementation):
    if implementation == "cudnn" and dtype == "float64" and not row.float64:
        with pytest.raises(jco.UnsupportedError, match="no float64"):
            row.call(*row.inputs(dtype))
    else:
        check_row(row, dtype)


@pytest.mark.parametrize("row", NATIVE, ids=str)
def test_value_and_gradient_on_our_kernels(row, dtype, backend):
    check_row(row, dtype)


@pytest.mark.by_family
@every_row
def test_in_groups(row, backend, monkeypatch):
    """One device may hold several groups, and the handler then loops."""
    monkeypatch.setattr(sharding, "partitions", lambda axis_context: 2)
    check_row(row, "bfloat16")


def with_tangent(f, *inputs):
    return jax.jvp(f, inputs, tuple(x * x for x in inputs))


def with_cotangents(f, *inputs):
    y, pullback = jax.vjp(f, *inputs)
    return y, pullback(y + normal(y.shape, y.dtype))


@pytest.mark.by_family
@pytest.mark.parametrize("inner", [with_tangent, with_cotangents])
@pytest.mark.parametrize("row", [row for row in ON_EACH_BACKEND if row.second_order], ids=str)
def test_derivatives_to_second_order(row, inner, backend):
    """The inner derivative's direction depends on the inputs, and is differentiated too."""
    with jax.enable_x64(), jco.options(implementation=row.backend if row.float64 else "auto"):
        check_grads(jax.jit(partial(inner, row.call)), row.inputs("float64"), order=1, eps=1e-6)


@every_row
@pytest.mark.gpu
def test_executable_holds_the_kernels(row, backend):
    text = jax.jit(row.call).lower(*row.inputs()).compile().as_text()
    assert len(targets(text)) == row.calls[0]
    assert row.backend in " ".join(targets(text)) or not row.calls[0]
