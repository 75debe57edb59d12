"""`accelerate` on the CTC loss, resizing, sampling and associative scans, and on near misses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.scipy.ndimage import map_coordinates
from support.harness import assert_close, lower_for_cuda, normal, on_gpu, replaced, targets
from support.patterns import check_left_alone, check_taken

import jax_cudnn_ops as jco
from jax_cudnn_ops.rewrite.graph import inner_jaxpr

pytestmark = pytest.mark.real_rules

LOGITS, LABELS = normal((3, 7, 5)), np.int32([[1, 1, 2], [3, 4, 0], [2, 0, 0]])
FRAMES, PADDINGS = (
    np.float32(jco.lengths_to_paddings(*a)) for a in [([7, 5, 6], 7), ([3, 2, 1], 3)]
)


def of_logits(loss=optax.ctc_loss, **options):
    return lambda x: loss(x, *map(jnp.asarray, (FRAMES, LABELS, PADDINGS)), **options)


def test_optax(emulated):
    check_taken(of_logits(), [LOGITS], ["ctc_loss"])


@pytest.mark.parametrize(
    ("types", "blank"),
    [("bfloat16 float32 int32 float32", 4), ("float32 bool uint8 bool", 0), ("f i i i", 0)],
)
def test_optax_with_other_types(types, blank):
    inputs = map(np.ndarray.astype, (LOGITS, FRAMES, LABELS, PADDINGS), types.split())
    assert replaced(partial(optax.ctc_loss, blank_id=blank), *inputs) == ["ctc_loss"]


@pytest.mark.parametrize(
    ("f", "op"),
    [(of_logits(), "ctc_loss"), (lambda x: jax.image.resize(x, (3, 9, 5), "linear"), "resize")],
)
def test_a_function_is_known_under_each_setting_of_jax(f, op, native):
    assert replaced(f, LOGITS) == [op]
    with jax.default_matmul_precision("highest"), jax.enable_x64():
        assert replaced(f, LOGITS) == [op]


def test_optax_with_constant_paddings(emulated):
    def f(x):
        return optax.ctc_loss(x, jnp.zeros((3, 7)), jnp.asarray(LABELS[:, :1]), jnp.zeros((3, 1)))

    assert replaced(f, LOGITS) == ["ctc_loss"]
    assert_close(jax.jit(jco.accelerate(f))(LOGITS), jax.jit(f)(LOGITS), 1e-4)


def test_rows_that_ours_would_treat_otherwise_keep_their_plain_results(emulated):
    def total(*operands):
        losses = optax.ctc_loss(*operands)
        return losses.sum(), losses

    steps = [jax.jit(jax.grad(f, has_aux=True)) for f in (jco.accelerate(total), total)]
    for operands in [
        (FRAMES, LABELS, 0 * PADDINGS),  # A blank counts as a label.
        (FRAMES, LABELS + 2, PADDINGS),  # One is no class.
        (np.float32(np.arange(7) >= [[3], [5], [6]]), LABELS, PADDINGS),  # No alignment fits.
        (FRAMES, LABELS + (LABELS == 0), PADDINGS[:, ::-1]),
        (FRAMES / 2, LABELS, PADDINGS),
    ]:
        assert_close(*(step(LOGITS, *operands) for step in steps), 1e-4)


def test_keras_with_its_trailing_blanks(keras, emulated):
    f = partial(keras.losses.ctc, LABELS)
    check_taken(f, [LOGITS], ["ctc_loss"])
    traced = jax.make_jaxpr(jco.accelerate(f))(LOGITS)
    (call,) = (eqn for eqn in traced.eqns if eqn.params.get("name") == "accelerated")
    body = inner_jaxpr(call.params["jaxpr"])
    (choice,) = (eqn.invars[0] for eqn in body.eqns if eqn.primitive is lax.cond_p)
    operands = LOGITS, 0 * FRAMES, LABELS, 0 * PADDINGS
    assert jax.core.eval_jaxpr(body.replace(outvars=[choice]), [], *operands) == [1]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (of_logits(log_epsilon=-9.0), "not the usual"),
        (of_logits(optax.ctc_loss_with_forward_probs), "else reads"),
        (jax.grad(lambda x: of_logits()(x)[0]), "grad(accelerate"),
    ],
    ids=["epsilon", "read", "late"],
)
def test_near_misses_of_the_ctc_loss(f, words):
    entries = [e for e in jco.explain(jco.accelerate(f), LOGITS) if e.op == "ctc_loss"]
    assert {e.implementation for e in entries} == {"xla"}
    assert words in entries[0].reason


IMAGES = normal((2, 6, 8, 3))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.image.resize(x, (2, 9, 16, 3), "bilinear"),
        jax.vmap(lambda x: jax.image.resize(x, (4, 3, 3), "cubic"), 3, 1),
        jax.vmap(lambda x: jax.image.resize(x, (6, 5, 7), "nearest")),
        on_gpu(lambda x: jax.image.resize(x, (2, 3, 3, 3), "linear", antialias=False)),
        on_gpu(lambda x: jax.image.resize(x, (4, 6, 3, 3), "cubic", antialias=False)),
    ],
)
def test_resize(f, native):
    check_taken(f, [IMAGES], ["resize"])


def test_the_default_takes_a_large_resize():
    def f(x):
        return jax.image.resize(x, (8, 128, 128, 64), "linear").sum()

    x = jax.ShapeDtypeStruct((8, 64, 64, 64), "f")
    assert "dot_general" not in lower_for_cuda(jco.accelerate(f), x)
    assert targets(lower_for_cuda(jax.grad(lambda x: jco.accelerate(f)(x) ** 2), x))


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: jax.image.resize(x, (2, 9, 9, 3), "lanczos3"), "nearest, linear or cubic"),
        (lambda x: jax.image.resize(x, (3, 6, 8, 4), "linear"), "adjacent axes"),
        (lambda x: jax.image.resize(x, (2, 9, 9, 3), "linear"), "elements"),
        (lambda x: jax.jit(_resize)(x), None),
    ],
    ids=["lanczos", "apart", "small", "name"],
)
def test_near_misses_of_resize(f, words):
    check_left_alone(f, [IMAGES], words)


def _resize(x):
    return x.repeat(2, 1)


def _map_coordinates(x, places, outside):
    return x[places[0].astype(int), places[1].astype(int)] + outside


def warp(x, places, order=1, **options):
    each_band = partial(map_coordinates, order=order, **options)
    return jax.vmap(jax.vmap(each_band, (-1, None), -1))(x, places)


# Some lie on pixels, on edges, halfway and outside.
PLACES = np.float32(np.random.default_rng(0).integers(-6, 36, (2, 3, 4, 5)) / 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, p: warp(x, p[:, :2], mode="nearest"),
        lambda x, p: warp(x, p[:, :2], 0),
        lambda x, p: map_coordinates(x[0], list(p[0]), 1),
        on_gpu(lambda x, p: warp(x, p[:, :2], 0, mode="nearest")),
        on_gpu(lambda x, p: jax.vmap(lambda x: map_coordinates(x, p[0, :, 0], 1))(x)),
        on_gpu(
            lambda x, p: jax.vmap(lambda a: map_coordinates(x[0, 0], [a, p[0, 1, 0]], 1))(p[1, 0])
        ),
    ],
)
def test_map_coordinates(f, emulated):
    check_taken(f, [IMAGES, PLACES], ["grid_sample"])


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (partial(warp, mode="wrap"), "zeros outside"),
        (partial(warp, cval=1.0), "zeros outside"),
        (lambda x, p: warp(x.astype(int), p), "takes floats"),
        (lambda x, p: warp(x, p.astype("bfloat16")), "32 bits"),
        (lambda x, p: warp(x, p.astype(int), 0), "32 bits"),
        (lambda x, p: jax.jit(_map_coordinates)(x, p, 0.0), None),
        (jax.grad(lambda x, p: warp(x, p).sum(), 1), "grad(accelerate"),
    ],
    ids=["wrap", "filled", "integers", "coarse", "whole", "name", "late"],
)
def test_near_misses_of_map_coordinates(f, words):
    check_left_alone(f, [IMAGES, PLACES[:, :2]], words)


def dilated(x):
    return lax.conv_general_dilated(x, x[:2, :, :2], (1,), "SAME", rhs_dilation=(2,))


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_an_activation_after_a_convolution_of_other_numbers(dtype, cudnn):
    relu = jax.nn.relu if dtype == "int32" else jnp.tanh
    check_left_alone(lambda x: relu(dilated(x)), [np.ones((2, 2, 8), dtype)], "a kernel takes")


def test_a_convolution_keeps_the_rounding_of_its_addend(cudnn):
    check_left_alone(lambda x: dilated(x) + x.astype("e").astype("f"), [A[:, :2]], "in float16")


def test_a_convolution_before_a_reshape_that_has_no_layout(cudnn):
    x = normal((3, 2, 4))
    assert replaced(lambda x: dilated(x).swapaxes(0, 1).reshape(3, 2, 4), x) == ["conv"]


def combine(first, second):
    return second[0] * first[0], second[0] * first[1] + second[1]


def recur(a, b, combine=combine, **options):
    return lax.associative_scan(combine, (a, b), **options)[1]


A, DRIVE = np.tanh(normal((2, 19, 4), seed=1)), normal((2, 19, 4))


def s5(a, b):
    a = a[0, 0] * jnp.exp(1j * a[1, 0]) * jnp.ones((19, 4))
    return jax.vmap(lambda b: recur(a, b + 0j, jax.vmap(combine), reverse=True).real)(b)


@pytest.mark.parametrize(
    "f",
    [
        partial(recur, axis=1),
        s5,
        lambda _, b: recur(jnp.full(b.shape, 0.9), b, axis=1),
        on_gpu(lambda a, b: jax.vmap(recur, (None, 1))(a[0, :16, 0], b[0, :16])),
        on_gpu(lambda a, b: recur(a[..., :1], b, axis=1, reverse=True)),
    ],
)
def test_a_linear_associative_scan(f, emulated):
    check_taken(f, [A, DRIVE], ["linear_recurrence"])


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (partial(recur, combine=lambda p, q: (p[0] * q[0], p[0] * q[1] + p[1])), None),
        (partial(recur, combine=lambda p, q: (p[0] + q[0], q[0] * p[1] + q[1])), None),
        (partial(recur, combine=lambda p, q: (p[0] * q[0], q[0] * p[1][:, ::-1] + q[1])), None),
        (lambda a, b: lax.associative_scan(combine, (a, b)), "something else reads"),
        (lambda a, b: recur(a[:8], b[:8]), "under 16 steps"),
    ],
    ids=["backwards", "sum", "mixed", "read", "short"],
)
def test_near_misses_of_an_associative_scan(f, words):
    check_left_alone(f, [A[0], DRIVE[0]], words)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_ignores_its_first_factor(reverse):
    a = A[0].copy()
    a[-reverse] = np.nan
    f = partial(recur, reverse=reverse)
    assert replaced(f, a, DRIVE[0]) == ["linear_recurrence"]
    assert_close(*(jax.jit(g)(a, DRIVE[0]) for g in (jco.accelerate(f), f)))
