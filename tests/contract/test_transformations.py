"""Each op under each JAX transformation, on the primitives and their kernels."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import assert_close, normal, value_and_pullback
from support.rows import TRANSFORMED

pytestmark = [pytest.mark.by_family, pytest.mark.usefixtures("backend")]


@pytest.fixture(params=TRANSFORMED, ids=str)
def row(request):
    return request.param


def check_pullback(row, transformation):
    inputs = row.inputs()
    expected = row.value(*inputs)
    cotangent = normal(expected.shape)
    y, gradients = transformation(inputs, cotangent)
    assert_close(y, expected)
    assert_close(gradients, row.gradients(inputs, cotangent))


def test_eager_with_pullback_called_twice(row):
    def twice(inputs, cotangent):
        y, pullback = jax.vjp(row.call, *inputs)
        pullback(-cotangent)
        return y, pullback(cotangent)

    check_pullback(row, twice)


@pytest.mark.costly
def test_jit_disabled(row):
    with jax.disable_jit():
        assert_close(row.call(*row.inputs()), row.value(*row.inputs()))


def test_checkpoint(row):
    check_pullback(row, jax.jit(partial(value_and_pullback, jax.checkpoint(row.call))))


def test_scan(row):
    def scanned(x, *rest):
        return jax.lax.scan(lambda _, x: (None, row.call(x, *rest)), None, jnp.stack([-x, x]))[1][1]

    check_pullback(row, jax.jit(partial(value_and_pullback, scanned)))


def test_jacrev(row):
    def by_jacobian(inputs, cotangent):
        jacobians = jax.jit(jax.jacrev(row.call, range(len(inputs))))(*inputs)
        gradients = [np.tensordot(cotangent, np.asarray(j), cotangent.ndim) for j in jacobians]
        return row.value(*inputs), gradients

    check_pullback(row, by_jacobian)


@pytest.mark.parametrize("row", [row for row in TRANSFORMED if row.linear], ids=str)
def test_linear_transpose(row):
    def transposed(inputs, cotangent):
        return row.call(*inputs), jax.linear_transpose(row.call, *inputs)(cotangent)

    check_pullback(row, jax.jit(transposed))


def test_jvp_in_each_operand(row):
    inputs, tangents = row.inputs(), row.inputs(seed=1)
    for i in range(len(inputs)):

        def alone(x, i=i):
            return row.call(*inputs[:i], x, *inputs[i + 1 :])

        _, actual = jax.jit(partial(jax.jvp, alone))([inputs[i]], [tangents[i]])
        assert_close(actual, row.tangent(inputs, [t * (i == j) for j, t in enumerate(tangents)]))


def vmap_cases():
    for row in TRANSFORMED:
        rest = len(row.shapes) - 1
        choices = [(1, *[None] * rest), (None, *[0] * rest), (0, *[-1] * rest)]
        for in_axes in choices if rest else choices[:1]:
            yield pytest.param(row, in_axes, id=f"{row}-{in_axes}")


@pytest.mark.parametrize(("row", "in_axes"), list(vmap_cases()))
def test_vmap_equals_a_loop(row, in_axes):
    shared = row.inputs()

    def item(sign):
        return [x if axis is None else sign * x for x, axis in zip(shared, in_axes, strict=True)]

    def gather(values, axis, *, unmapped):
        return unmapped(values) if axis is None else np.stack(values, axis)

    items = [item(1), item(-1)]
    expected = np.stack([row.value(*inputs) for inputs in items])
    cotangent = normal(expected.shape)
    looped = itertools.starmap(row.gradients, zip(items, cotangent, strict=True))
    inputs = list(
        map(partial(gather, unmapped=lambda xs: xs[0]), zip(*items, strict=True), in_axes)
    )

    y, gradients = jax.jit(partial(value_and_pullback, jax.vmap(row.call, in_axes)))(
        inputs, cotangent
    )
    assert_close(y, expected)
    assert_close(gradients, map(partial(gather, unmapped=sum), zip(*looped, strict=True), in_axes))
