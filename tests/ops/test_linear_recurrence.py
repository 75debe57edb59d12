from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.bodies import check
from support.harness import assert_close, kernels, normal

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("native")


def by_halves(a, b, initial, axis=1, reverse=False):
    def join(early, late):
        return early[0] * late[0], late[0] * early[1] + late[1]

    pair = jnp.broadcast_arrays(a, b)
    slopes, offsets = jax.lax.associative_scan(join, pair, reverse, axis % b.ndim)
    return slopes * jnp.expand_dims(initial, axis) + offsets


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("a", "b", "options", "count"),
    [
        ((2, 37, 3), (2, 37, 3), {}, 2),
        ((37,), (2, 3, 37), dict(axis=-1, reverse=True), 2),
        ((2, 1024, 1), (2, 1024, 3), {}, 6),
        ((3,), (1031, 3), dict(axis=0, reverse=True), 8),
    ],
    ids=["plain", "last-axis", "chunks", "chunks-and-a-rest"],
)
def test_values_and_gradients(a, b, options, count):
    a, b = 1 - np.abs(normal(a)) / 16, normal(b, seed=1)
    initial = b.sum(options.get("axis", 1))
    ours, plain = (partial(f, **options) for f in (jco.linear_recurrence, by_halves))
    check(ours, plain, [a, b, initial], 1e-4, count)


def test_complex_poles_in_chunks():
    def spiral(f, angle, b):
        h = f(0.99 * jnp.exp(1j * angle), b[0] + 1j * b[1], jnp.ones((2, 3)))
        return h.real, h.imag

    inputs = [normal((3,)), normal((2, 2, 1024, 3))]
    check(partial(spiral, jco.linear_recurrence), partial(spiral, by_halves), inputs, 2e-4, 6)


def test_a_gate_of_zero():
    f = partial(jco.linear_recurrence, b=[1, 1, 1], initial=2, axis=0)
    h, pullback = jax.vjp(f, jnp.array([0.5, 0, 0.5]))
    assert_close([h, *pullback(jnp.ones(3))], [[2, 1, 1.5], [2, 3, 1]])


def test_a_chunk_that_overflows_leaves_a_state_of_zero_alone():
    b = np.zeros((1, 1024), "f")
    b[0, -2] = 1
    assert len(kernels(partial(jco.linear_recurrence, 1e3), b)) == 3
    assert_close(jco.linear_recurrence(1e3, b)[0, -3:], [0, 1, 1e3])


def test_a_16_bit_state_adds_up():
    """bfloat16 cannot count past 256."""
    h = jco.linear_recurrence(1, jnp.ones((1, 512), "bfloat16"))
    assert (h.dtype, h[0, -1]) == ("bfloat16", 512)


def test_no_steps():
    assert jco.linear_recurrence(0.5, np.ones((2, 0, 3))).shape == (2, 0, 3)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (np.ones(4), {}, r"a must broadcast to \(2, 4, 3\)"),
        (np.ones((5, 2, 4, 3)), {}, "a must broadcast"),
        (1, dict(initial=np.ones((2, 4))), r"initial must broadcast to \(2, 3\)"),
        (1, dict(axis=3), "axis must be an axis"),
    ],
)
def test_a_wrong_shape_is_refused(a, options, message):
    with pytest.raises(ValueError, match=f"linear_recurrence: {message}"):
        jco.linear_recurrence(a, np.ones((2, 4, 3)), **options)
