"""Softmax at infinities and real sizes."""

from functools import partial

import jax
import numpy as np
import pytest
from support.harness import (
    assert_close,
    check_against_the_reference,
    normal,
    skip_auto,
    value_and_pullback,
)

import jax_cudnn_ops as jco

inf, nan = np.inf, np.nan
both = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@skip_auto
@both
def test_special_values_are_jaxs(name, implementation):
    x = np.array(
        [[-inf] * 3, [0, -inf, 1], [inf, 0, 1], [nan, 0, 1], [-1e4] * 3, [0, -200, 90]], "f"
    )
    actual, expected = (
        value_and_pullback(getattr(module, name), [x], normal(x.shape)) for module in (jco, jax.nn)
    )
    assert_close(actual, expected)


@skip_auto
@pytest.mark.parametrize("axis", [0, (0, 1), [], None], ids=str)
def test_any_axes(axis, implementation):
    x = normal((3, 4, 5))
    assert_close(jco.softmax(x, axis), jax.nn.softmax(x, () if axis == [] else axis))
    assert jco.softmax(x[:0], axis).shape == (0, 4, 5)


@pytest.mark.gpu
@both
@pytest.mark.parametrize(
    "shape", [(70_000, 3), (3, 70_000), (70_000, 2, 3), (2, 3, 70_000)], ids=str
)
def test_long_axes(name, shape, cudnn):
    check_against_the_reference(partial(getattr(jco, name), axis=1), [normal(shape)], 1e-4)
