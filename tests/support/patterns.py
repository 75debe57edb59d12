"""Checks of what `accelerate` makes of a function."""

import jax
import numpy as np

import jax_cudnn_ops as jco
from support.harness import assert_close, lower_for_cuda, normal, replaced, targets, wide


@jax.default_matmul_precision("highest")
def check_taken(f, inputs, ops):
    """`ops` run on custom calls, and all results and gradients are those of `f`."""
    assert replaced(f, *inputs) == ops
    assert targets(lower_for_cuda(jco.accelerate(f), *inputs))
    results = jax.tree.leaves(jax.eval_shape(f, *inputs))
    cotangents = [normal(y.shape, y.dtype, seed=7) for y in results]

    def step(g, *inputs):
        y, pullback = jax.vjp(lambda *xs: jax.tree.leaves(g(*xs)), *inputs)
        sharded_alike = [0 * a + da for a, da in zip(y, cotangents, strict=True)]
        return y, pullback(sharded_alike)

    found, expected = (jax.jit(step, static_argnums=0)(g, *inputs) for g in (jco.accelerate(f), f))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    is_half = any(x.dtype.itemsize == 2 for x in jax.tree.leaves(found))
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        if is_half:  # The plain function rounds after each step, so single elements are far off.
            assert np.linalg.norm(wide(x) - wide(y)) <= 3e-2 * np.linalg.norm(wide(y))
        else:
            assert_close(x, y, 1e-4)


def check_left_alone(f, inputs, words=None):
    """The program stays as it is. `explain` gives a reason with these words, or lists nothing."""
    found, expected = (
        lower_for_cuda(lambda *xs, g=g: g(*xs), *inputs) for g in (jco.accelerate(f), f)
    )
    assert found == expected
    reasons = [entry.reason for entry in jco.explain(jco.accelerate(f), *inputs)]
    assert any(words in reason for reason in reasons) if words else not reasons, reasons
