"""The norms over a neighbourhood, against PyTorch and NumPy."""

import numpy as np
import pytest
from support import oracles
from support.harness import (
    assert_close,
    normal,
    skip_auto,
    wide,
)

import jax_cudnn_ops as jco


@pytest.mark.cpu
@pytest.mark.parametrize("size", [1, 4, 5, 20])
def test_lrn_is_pytorchs(size, torch):
    x = 40 * normal((2, 9, 3))
    expected = torch.nn.functional.local_response_norm(torch.from_numpy(x), size)
    assert_close(jco.local_response_norm(x, size, axis=1), expected.numpy())


@skip_auto
@pytest.mark.parametrize("size", [2, 3])
def test_divisive_norm_without_means(size, implementation):
    x = normal((2, 3, 4, 5))
    y = jco.divisive_norm(x.transpose(0, 3, 1, 2), size, alpha=1, channels_first=True)
    assert_close(y.transpose(0, 2, 3, 1), oracles.divisive_norm(x, 0 * x, size, 1, 0.75, 1))


@pytest.mark.parametrize("size", [4, 5, 6, 9])
def test_a_window_that_overhangs_both_ends(size):
    x, means = normal((2, 3, 2, 3)), normal((2, 3, 2, 3), seed=1)
    y = jco.local_response_norm(x, size, alpha=9.0)
    assert_close(y, oracles.local_response_norm(wide(x), size, 9, 0.75, 1))
    y = jco.divisive_norm(x, size, means=means, alpha=9.0)
    assert_close(y, oracles.divisive_norm(wide(x), means, size, 9, 0.75, 1))


def test_a_window_far_larger_than_the_input_holds_all_of_it():
    x, size = normal((1, 3, 3, 1)), 40_000
    y = jco.divisive_norm(x, size, means=1.0, alpha=size**2, beta=1)
    assert_close(y, x / (1 + ((x - 1) ** 2).sum()))


@skip_auto
def test_a_huge_channel_spoils_no_other(implementation):
    x = normal((3, 12))
    x[0, 0], x[1, 0] = 1e5, np.nan
    y = jco.local_response_norm(x, 3, alpha=1.0)
    assert_close(y[:, 2:], oracles.local_response_norm(wide(x), 3, 1, 0.75, 1)[:, 2:])
