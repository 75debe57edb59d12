"""Dropout's mask."""

from functools import partial

import jax
import numpy as np
from support.harness import (
    assert_close,
    normal,
    skip_auto,
)

import jax_cudnn_ops as jco


@skip_auto
def test_dropout_keeps_what_bernoulli_draws(implementation, dtype):
    key, x = jax.random.key(3), np.full((7, 9), np.nan, dtype)
    kept = jax.random.bernoulli(key, 0.7, x.shape)
    assert_close(jco.dropout(jax.random.PRNGKey(3), x, 0.3), np.where(kept, np.nan, 0))
    kept = jax.random.bernoulli(key, 1 - np.float32(0.3), x.shape)
    assert_close(jco.dropout(key, x, np.float32(0.3)), np.where(kept, np.nan, 0))
    assert not jco.dropout(key, x, 1).any()
    assert np.isnan(np.asarray(jco.dropout(key, x, 0), "f")).all()


def test_dropout_under_vmap_and_with_a_traced_rate(cudnn):
    keys, x = jax.random.split(jax.random.key(0), 3), normal((4, 8))
    expected = np.stack([2 * x * jax.random.bernoulli(key, 0.5, x.shape) for key in keys])
    assert_close(jax.vmap(partial(jco.dropout, x=x, rate=0.5))(keys), expected)
    traced = jax.jit(partial(jco.dropout, implementation="auto"))
    assert_close(traced(keys[0], x, 0.5), expected[0])
    assert not traced(keys[0], x, 1).any()
