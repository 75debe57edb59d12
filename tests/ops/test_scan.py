"""`scan` against `lax.scan`. tests/contract has it under each transformation."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import random_bodies
from support.bodies import BODIES, check, clip_gradient, with_gradients
from support.harness import assert_close, kernels, launches, lower_for_cuda, normal, on_gpu

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.scan import operations


def both(name, *sizes, **named):
    (ours, inputs), (plain, _) = (BODIES[name](s, *sizes, **named) for s in (jco.scan, lax.scan))
    return ours, plain, inputs


def exchanges(f, inputs):
    found = launches(lower_for_cuda(partial(with_gradients, f), *inputs))
    return [name for each in found for name in re.findall(r"(\w+)<.*> stage\d+;", each["source"])]


@pytest.mark.parametrize("name", BODIES)
def test_a_body_matches_lax_scan(name, native):
    check(*both(name))


@pytest.mark.parametrize("seed", [0, 1, *map(on_gpu, range(2, 64))])
def test_a_random_body_matches_lax_scan(seed, native):
    (ours, inputs), (plain, _) = (random_bodies.draw(seed, s) for s in (jco.scan, lax.scan))
    check(ours, plain, inputs, 5e-4, count=None)


@pytest.mark.cpu
def test_the_random_bodies_have_every_operation():
    def names(jaxpr):
        inner = (n for each in jax.extend.core.subjaxprs(jaxpr) for n in names(each))
        return {*(eqn.primitive.name for eqn in jaxpr.eqns), *inner}

    draws = (random_bodies.draw(seed, lax.scan) for seed in range(0, 24, 2))
    found = set().union(*(names(jax.make_jaxpr(f)(*inputs).jaxpr) for f, inputs in draws))
    in_gradients = {
        "add_any",
        "fma",
        "fmuladd",
        "log2",
        "one_minus_square",
        "polynomial",
    }  # Of some JAX.
    assert {
        *operations.ELEMENTWISE,
        *operations.STRUCTURAL,
        *operations.REDUCTIONS,
    } - found <= in_gradients


EDGES = {
    "float32": [0.0, -0.0, 0.5, -1.5, 2.5, 3e9, -3e9, 200.0, np.inf, -np.inf, np.nan],
    "int32": [0, 1, -1, 7, -7, 31, 32, 2**31 - 1, -(2**31)],
    "int8": [0, 1, -1, 7, 8, 127, -128],
    "uint32": [0, 1, 7, 32, 2**32 - 1],
}


@pytest.mark.parametrize("name", EDGES)
def test_operations_at_their_edges(name, native):
    shared = [lax.max, lax.min, lax.div, lax.rem, lax.mul, lax.sub, lax.lt, lax.ne]
    unary = [
        lax.sign,
        lax.neg,
        *(partial(lax.convert_element_type, new_dtype=t) for t in ("int8", "uint32", bool)),
    ]
    if name == "float32":
        unary += [lax.round, jnp.round, lax.abs, lax.is_finite, lax.logistic, lax.tanh, lax.log]
        unary += [partial(lax.convert_element_type, new_dtype=t) for t in ("int32", "float16")]
    else:
        shared += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        unary += [lambda x: x**3, jnp.abs, jnp.invert]

    def step(a, b):
        return b, [*(f(a, b) for f in shared), *(f(a) for f in unary)]

    a, b = np.meshgrid(*[np.array(EDGES[name], name)] * 2)
    assert kernels(partial(jco.scan, step), a, b[None]) == ["scan_elementwise"]
    actual, expected = (scan(step, a, b[None])[1] for scan in (jco.scan, lax.scan))
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        tolerance = 2e-6 * (pair[0].dtype == "float32")
        np.testing.assert_allclose(
            *(np.asarray(y, "d") for y in pair), tolerance, err_msg=str(number)
        )


@pytest.mark.parametrize(
    ("name", "size", "batch", "exchange"),
    [
        ("two_stages", 100, 3, "Scatter"),
        on_gpu("exponential_gates", 256, 32, "Scatter"),
        on_gpu("heads", 200, 70, "Gather"),
        on_gpu("exponential_gates", 500, 45, "GridGather"),
        on_gpu("two_stages", 512, 7, "GridGather"),
    ],
)
def test_cells_of_several_blocks(name, size, batch, exchange, native):
    ours, plain, inputs = both(name, size, 3 if batch == 3 else 20, batch)
    assert exchange in exchanges(ours, inputs)
    check(ours, plain, inputs, 1e-4)
    if batch > 3:
        check(ours, plain, inputs, 3e-2, precision="default")


@pytest.mark.cpu
def test_weights_beyond_a_cluster_take_turns_with_the_rows(native, attach):
    attach(compute_capability=8.0, multiprocessors=8)
    ours, plain, inputs = both("exponential_gates", 120, 2, 19)
    assert exchanges(ours, inputs) == ["GridGather"] * 2
    check(ours, plain, inputs)


@pytest.mark.gpu
def test_whole_gpu_kernels_under_vmap_and_beside_one_another(native):
    ours, plain, inputs = both("exponential_gates", 512, 50, 8)
    mapped = [np.stack([x, -x, x / 2]) for x in inputs]
    check(jax.vmap(ours), jax.vmap(plain), mapped, 2e-4)
    f = jax.jit(ours)
    results = [f(np.where(i % 2, np.float32("nan"), inputs[0]), *inputs[1:]) for i in range(20)]
    assert all(np.isnan(y).all() for y in results[1::2])
    assert all(np.array_equal(y, results[0]) for y in results[::2])


@pytest.mark.parametrize(("steps", "size", "count"), [(17, 40, 4), on_gpu(64, 200, 2)])
def test_a_wide_state_is_saved_for_few_steps(steps, size, count, native):
    ours, plain, inputs = both("selective", size, steps)
    check(ours, plain, inputs, count=count)
    residuals = jax.tree.leaves(jax.eval_shape(lambda *xs: jax.vjp(ours, *xs)[1], *inputs))
    assert sum(x.size for x in residuals if x.shape[-2:] == (size, 8)) < steps * 3 * size * 8 / 3


@pytest.mark.parametrize("dtype", ["bfloat16", on_gpu("float16"), on_gpu("float64")], indirect=True)
@pytest.mark.parametrize("name", ["two_stages", on_gpu("selective"), on_gpu("biquad")])
def test_other_dtypes(name, dtype, native):
    ours, plain, inputs = both(name)
    tolerance = {"bfloat16": 0.15, "float16": 0.02, "float64": 1e-11}[dtype.name]
    check(ours, plain, [x.astype(dtype) for x in inputs], tolerance)


def test_a_maximum_is_compared_with_the_numbers_that_it_came_from(native):
    """The kernel's `exp` and XLA's differ in the last digit."""

    def f(scan, x):
        def step(wins, x):
            y = jnp.exp(jnp.tanh(x))
            return 0.5 * wins + (y == y.max(1, keepdims=True)), None

        return scan(step, 0 * x[0], x)[0]

    x = normal((6, 9, 131))
    assert_close(f(jco.scan, x), f(lax.scan, x))


def test_nan_stays_in_its_row(native):
    ours, _, (x, *rest) = both("two_stages")
    clean = ours(x, *rest)
    x[3, 1] = np.nan
    last, _ = ours(x, *rest)
    np.testing.assert_array_equal(last[::2], clean[0][::2])
    assert np.isnan(last[1]).any()


def test_no_steps_one_step_and_no_xs(native):
    def step(count, _):
        return (3 * count + 1) % 7, count > 2

    for length in (0, 1, 5):
        actual, expected = (scan(step, 2, None, length) for scan in (jco.scan, lax.scan))
        assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_buffer_that_is_written_at_a_counter(reverse, native):
    """Some places are written twice, some never, and some lie outside."""

    def f(scan, x, out):
        def step(carry, _):
            i, h, a, b = carry
            h = h / 2 + x[i % len(x)]
            a, b = a.at[i // 2 - 1].set(h), lax.dynamic_update_slice(b, h[:, None], (0, i))
            return (i + 2, h, a.at[:].get(), b), i

        return scan(step, (1, x[0], out, out.T), None, 9, reverse)

    check(partial(f, jco.scan), partial(f, lax.scan), [normal((5, 3)), normal((7, 3), seed=1)])


def logged_norm(scan, x, w):
    """The norm of zero has no gradient, but nothing asks for it."""

    def step(carry, x):
        h, _ = carry
        return (jnp.tanh(h * w + x), jnp.sqrt(h * w * w * h)), jnp.linalg.norm(h * w)

    return scan(step, (0 * w, w), x)[0][0]


def clipped_weight(scan, x, w):
    return scan(lambda h, x: (h / 2 + clip_gradient(w) * x, h), w, x)


def stacked_with_the_input(scan, x, w):
    def step(h, x):
        a, b = jnp.stack([h, x]) @ jnp.outer(w, jnp.sin(w))
        return jnp.tanh(a * b), 0.0

    return scan(step, w, x)


@pytest.mark.parametrize("f", [logged_norm, clipped_weight, stacked_with_the_input])
def test_gradients_that_need_care(f, native):
    check(partial(f, jco.scan), partial(f, lax.scan), [normal((6, 9)), normal(9, seed=1) / 2], 1e-4)


def test_a_weight_that_is_cast_down_has_a_wide_gradient(native):
    def loss(w):
        def step(h, _):
            return h / 2 + w.astype("float16") * np.float16(2**12), h

        return jco.scan(step, jnp.float16(0), None, 15)[1].sum(dtype="f")

    assert jax.grad(loss)(np.float32(1e-3)) == pytest.approx(2**13 * 13, 1e-3)


def test_a_carry_with_no_tangent_gets_no_zero(native):
    def f(scan, w):
        def step(carry, _):
            whole, _ = carry
            return (jnp.floor(whole * w), jnp.sqrt(whole) + w), None

        return scan(step, (0.0, w), None, 5)[0][1]

    assert jax.jvp(partial(f, jco.scan), [0.5], [1.0]) == (0.5, 1.0)


def test_an_effect_in_a_backward_rule_happens_in_every_step(emulated):
    seen, hook = [], jax.custom_vjp(lambda x: x)
    hook.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g), g)[1:])
    jax.grad(lambda h: jco.scan(lambda h, _: (hook(h) / 2, None), h, None, 6)[0])(1.0)
    jax.effects_barrier()
    assert len(seen) == 6


def test_a_linear_scan_can_be_transposed(native):
    def f(scan, x):
        return scan(lambda h, x: (h / 2 + x, h), np.zeros(3, "f"), x)[1]

    x = normal((5, 3))
    assert_close(*(jax.linear_transpose(partial(f, s), x)(x) for s in (jco.scan, lax.scan)))


@pytest.mark.cpu
def test_a_loop_that_saves_memory_still_does():
    def chunked(points, v):
        def step(total, chunk):
            return 0.9 * total + jnp.exp(-jnp.square(points[:, None] - chunk)) @ v, None

        return jco.scan(step, 0 * points, points.reshape(-1, len(v)))[0]

    (entry,) = jco.explain(chunked, *(jax.ShapeDtypeStruct((n,), "f") for n in (2**14, 2**9)))
    assert (entry.implementation, "too much memory" in entry.reason) == ("xla", True)

    def ages(start):
        return jco.scan(
            lambda carry, _: ((carry[0] + 1, carry[1] / 2 + carry[0]), None), start, None, 10**4
        )

    text = lower_for_cuda(ages, (np.zeros((512, 512), "i"), np.zeros((512, 512), "f")))
    assert launches(text)
    assert "10000x512x512" not in text


def test_forward_mode_runs_on_a_kernel_too(native):
    ours, plain, inputs = both("spiking")
    actual, expected = (jax.jit(partial(jax.jvp, f)) for f in (ours, plain))
    assert kernels(actual, inputs, inputs) == ["scan_elementwise"] * 2
    assert_close(*(jax.tree.leaves(f(inputs, inputs)) for f in (actual, expected)))


def test_an_unused_output_is_not_written(native):
    def step(h, x):
        return h / 2 + x, (h, jnp.sin(h))

    (launch,) = launches(lower_for_cuda(lambda x: jco.scan(step, x[0], x)[1][0], normal((5, 3))))
    assert "sin(v" not in launch["source"]


@pytest.mark.every_case
@pytest.mark.parametrize(
    "arguments",
    [
        (lambda c, x: (c, x), 0.0),
        (lambda c, x: (c, x), 0.0, [np.ones(2), np.ones(3)]),
        (lambda c, x: (c, x), 0.0, np.ones(2), 3),
        (lambda c, x: c, 0.0, np.ones(2)),
        (lambda c, x: (jnp.stack([c, c]), x), 0.0, np.ones(2)),
        (lambda c, x: (c, x), "text", np.ones(2)),
        (None, 0.0, np.ones(2)),
    ],
    ids=["no length", "two lengths", "wrong length", "no pair", "grows", "no array", "no function"],
)
def test_what_lax_scan_refuses(arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type, match=str(expected.value)[:12]):
        jco.scan(*arguments)


def printing(h, x):
    jax.debug.callback(lambda: None)
    return h + x


LEFT_ALONE = {
    "cumsum": lambda h, x: jnp.cumsum(h, 1) / 99 + x,
    "concatenate that mixes": lambda h, x: jnp.roll(h, 1, 1) + x,
    "reduce_sum that mixes": lambda h, x: h.mean(1, keepdims=True) + x,
    "not by a fixed real matrix": lambda h, x: h @ (x.T @ x) / 999 + x,
    "side effects": printing,
    "while": lambda h, x: h + lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x),
}


@pytest.mark.every_case
@pytest.mark.parametrize("words", LEFT_ALONE)
def test_a_body_that_does_not_qualify(words):
    def f(scan, x):
        return scan(lambda h, x: (LEFT_ALONE[words](h, x), None), x[0], x)[0]

    x = normal((5, 3, 131))
    (entry,) = jco.explain(partial(f, jco.scan), x)
    assert (entry.implementation, words in entry.reason) == ("xla", True), entry.reason
    assert str(jax.make_jaxpr(partial(f, jco.scan))(x)) == str(
        jax.make_jaxpr(partial(f, lax.scan))(x)
    )
    with pytest.raises(jco.UnsupportedError, match=f"scan: .*{words}"):
        f(partial(jco.scan, implementation="native"), x)


def test_a_gradient_that_does_not_qualify_stays_on_xla(emulated):
    @jax.custom_vjp
    def odd(x):
        return x

    odd.defvjp(lambda x: (x, None), lambda _, g: (jnp.sort(g),))

    def f(scan, x):
        return scan(lambda h, x: (odd(h) / 2 + x, h), x[0], x)[1]

    inputs = [normal((5, 3))]
    check(partial(f, jco.scan), partial(f, lax.scan), inputs, count=0)
    (entry,) = jco.explain(partial(with_gradients, partial(f, jco.scan)), *inputs)
    assert "in its gradient, the carry goes through sort" in entry.reason


@pytest.mark.cpu
def test_other_random_generators_keep_their_numbers():
    def step(h, key):
        return h / 2 + jax.random.normal(key, (3,)), None

    keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
    (entry,) = jco.explain(lambda keys: jco.scan(step, jnp.zeros(3), keys), keys)
    assert "key<rbg>" in entry.reason
