"""Recurrent networks: ragged rows, resets, dropout, long sequences, and what each pass keeps."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracles
from support.harness import (
    TOLERANCES,
    assert_close,
    launches,
    lower_for_cuda,
    normal,
    on_both_backends,
    on_gpu,
    targets,
    wide,
    with_native,
)
from support.rows.recurrent import run

import jax_cudnn_ops as jco
from jax_cudnn_ops.ops.recurrent import cudnn as recurrent_cudnn

pytestmark = pytest.mark.usefixtures("without_tf32")
KINDS = ["lstm", "gru", "tanh", "relu"]


def problem(kind, batch, steps, features=4, hidden=5, dtype="float32", **sizes):
    """Returns `x`, the weights, `h` and `c`."""
    cell = kind if kind in ("lstm", "gru") else "rnn"
    like = jax.eval_shape(lambda: jco.init_rnn(jax.random.key(0), cell, features, hidden, **sizes))
    leaves, structure = jax.tree.flatten(like)
    weights = [
        (normal(w.shape, seed=i) / (2 * hidden**0.5)).astype(dtype) for i, w in enumerate(leaves)
    ]
    depth = sizes.get("num_layers", 1) * (1 + sizes.get("bidirectional", False))
    h = normal((depth, batch, sizes.get("proj_size", hidden)), dtype, 1)
    return (
        normal((batch, steps, features), dtype),
        structure.unflatten(weights),
        h,
        normal((depth, batch, hidden), dtype, 2),
    )


@partial(jax.jit, static_argnames=["kind", "implementation", "precision", "reverse", "dtype"])
def results_and_gradients(kind, inputs, **options):
    results, pullback = jax.vjp(partial(run, kind, **options), *inputs)
    return results, pullback(tuple(jnp.asarray(normal(y.shape, y.dtype, 3)) for y in results))


def check_against_the_oracle_and_the_scan(kind, inputs, lengths, precision="highest", repeats=1):
    x = inputs[0]
    # TF32 has the digits of float16.
    tolerance = 4 * TOLERANCES[x.dtype.name if precision == "highest" else "float16"]
    values = oracles.recurrent(kind, *jax.tree.map(wide, inputs), np.clip(lengths, 0, x.shape[1]))
    with jax.default_device(jax.devices("cpu")[0]):
        widened = jax.tree.map(lambda x: x.astype("float32"), inputs)
        _, gradients = results_and_gradients(kind, widened, lengths=lengths, implementation="xla")
    f = partial(results_and_gradients, kind, lengths=lengths, precision=precision)
    for _ in range(repeats - 1):  # Later calls are replayed.
        jax.block_until_ready(f(jax.tree.map(np.negative, inputs)))
    actual = f(inputs)
    assert_close(actual[0], values, tolerance)
    assert_close(jax.tree.leaves(actual[1]), jax.tree.leaves(gradients), tolerance)


@pytest.mark.costly
@with_native
@pytest.mark.parametrize("kind", KINDS)
def test_empty_rows_pass_their_state_through(kind, implementation):
    inputs = _, _, h, c = problem(kind, 2, 3)
    for lengths, empty in [([3, 0], slice(1, 2)), ([0, 0], slice(2))]:
        (y, *last), (dx, dw, dh, dc) = results_and_gradients(
            kind, inputs, lengths=np.array(lengths)
        )
        assert not y[empty].any()
        assert not dx[empty].any()
        for actual, expected in zip(
            [*last, dh, dc], [h, c, *[normal(h.shape, seed=3)] * 2], strict=True
        ):
            np.testing.assert_array_equal(actual[:, empty], expected[:, empty])
    assert not any(w.any() for w in jax.tree.leaves(dw))


@with_native
@pytest.mark.parametrize("kind", ["lstm", "relu"])
def test_padding_holds_anything(kind, implementation):
    """These weights would drive a relu to infinity in the padding."""
    x, (w,), h, c = problem(kind, 2, 80)
    weights = [w._replace(w_hh=4 * np.abs(w.w_hh), b_hh=np.ones_like(w.b_hh))]
    lengths = np.array([3, 1], np.uint8)
    x[0, 3:], x[1, 1:] = np.nan, np.inf
    (y, *last), (dx, *rest) = results_and_gradients(kind, (x, weights, h, c), lengths=lengths)
    assert_close(
        [y, *last], oracles.recurrent(kind, wide(x), weights, wide(h), wide(c), lengths), 4e-5
    )
    assert not dx[:, 3:].any()
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves((dx, rest)))


@on_both_backends
@pytest.mark.usefixtures("implementation")
@settings(max_examples=4)
@given(st.sampled_from(KINDS), st.tuples(*[st.integers(1, 9)] * 4), st.booleans(), st.data())
def test_any_sizes_and_lengths(kind, sizes, bidirectional, data):
    lengths = data.draw(st.lists(st.integers(-2, 12), min_size=sizes[0], max_size=sizes[0]))
    inputs = problem(kind, *sizes, bidirectional=bidirectional)
    check_against_the_oracle_and_the_scan(kind, inputs, np.array(lengths))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "hidden", "steps", "dtype", "precision"),
    [
        ("lstm", 128, 12, "float32", "high"),
        ("lstm", 128, 12, "float16", "highest"),
        ("lstm", 256, 12, "bfloat16", "highest"),
        ("lstm", 256, 12, "float32", "highest"),
        ("gru", 96, 12, "float32", "high"),
        ("gru", 136, 12, "bfloat16", "highest"),
        ("tanh", 32, 12, "float32", "high"),
        ("lstm", 16, 600, "float32", "high"),
    ],
)
def test_the_fast_kernels_when_replayed(kind, hidden, steps, dtype, precision, cudnn):
    inputs = problem(kind, 8, steps, 64, hidden, dtype, bidirectional=True)
    check_against_the_oracle_and_the_scan(kind, inputs, np.arange(8) * steps // 6, precision, 8)


@pytest.mark.parametrize(
    ("kind", "batch", "hidden", "dtype", "precision"),
    [
        ("lstm", 3, 128, "bfloat16", "highest"),
        ("gru", 2, 77, "float16", "highest"),
        ("lstm", 3, 131, "bfloat16", "highest"),
        ("gru", 1, 100, "float32", "high"),
        ("lstm", 2, 97, "float32", "highest"),
        on_gpu("lstm", 32, 256, "bfloat16", "highest"),
        on_gpu("lstm", 17, 256, "float32", "high"),
        on_gpu("gru", 67, 255, "float16", "highest"),
        on_gpu("gru", 35, 256, "float32", "highest"),
        on_gpu("lstm", 21, 512, "bfloat16", "highest"),
        on_gpu("lstm", 19, 777, "bfloat16", "highest"),
        on_gpu("gru", 40, 500, "float32", "high"),
        on_gpu("gru", 9, 333, "bfloat16", "highest"),
        on_gpu("tanh", 700, 300, "float32", "high"),
        on_gpu("relu", 1001, 30, "float32", "highest"),
    ],
)
def test_our_kernel_in_one_block_and_in_clusters(kind, batch, hidden, dtype, precision, native):
    steps = 3 if jax.default_backend() == "cpu" else 15
    inputs = problem(kind, batch, steps, 24, hidden, dtype, bidirectional=True)
    lengths = steps - np.arange(batch) % (steps + 1)
    check_against_the_oracle_and_the_scan(kind, inputs, lengths, precision)


@pytest.mark.parametrize("precision", ["high", "highest"])
def test_eight_rows_to_a_block(precision, native, monkeypatch):
    monkeypatch.setattr("jax_cudnn_ops.runtime.device.Device.clustered_multiprocessors", 1)
    inputs = problem("lstm", 11, 3, 2, 9)
    check_against_the_oracle_and_the_scan("lstm", inputs, np.arange(11) % 4, precision)


def test_nan_stays_in_its_row(native):
    inputs = x, *_ = problem("lstm", 2, 3, dtype="bfloat16")
    clean = results_and_gradients("lstm", inputs)
    x[1, 1] = np.nan
    (y, *_), (dx, *_) = results_and_gradients("lstm", inputs)
    np.testing.assert_array_equal([y[0, :, :4], dx[0]], [clean[0][0][0, :, :4], clean[1][0][0]])
    assert np.isnan(wide(y[1, 1:])).all()


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_long_memory_in_bfloat16(kind, native):
    """Each step keeps 0.999 of the state, which bfloat16 would round to all of it."""
    bias = np.array([-50, 6.90625, 0, 0][: 4 if kind == "lstm" else 3], "bfloat16")
    weights = [jco.RNNWeights(*np.zeros((2, len(bias), 1), "bfloat16"), bias)]
    x, one = np.zeros((1, 300, 1), "bfloat16"), np.ones((1, 1, 1), "bfloat16")
    found = jax.value_and_grad(lambda s: run(kind, x, weights, s, s)[1 + (kind == "lstm")].sum())(
        one
    )
    assert_close([a.ravel() for a in found], [[(1 + np.exp(-6.90625)) ** -300]] * 2, 4e-3)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_resets_on_our_kernel(kind, native):
    inputs = problem(kind, 3, 6, num_layers=2)
    options = dict(resets=normal((3, 6)) > 0.3, lengths=np.array([6, 4, 1]))
    actual, expected = (
        results_and_gradients(kind, inputs, implementation=name, **options)
        for name in ("native", "xla")
    )
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), 4e-5)


@pytest.mark.parametrize("steps", [11, 36, 37])
def test_long_sequences_run_in_chunks(steps, cudnn, monkeypatch):
    monkeypatch.setattr(recurrent_cudnn, "_STEPS", 4)
    check_against_the_oracle_and_the_scan("lstm", problem("lstm", 3, steps), np.array([40, 5, 0]))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "steps"), [(65_536, 2), (1, 66_000)])
@on_both_backends
def test_past_cudnns_limits(batch, steps, implementation):
    f = jax.jit(partial(run, "gru"), static_argnames="implementation")
    inputs = problem("gru", batch, steps)
    assert_close(f(*inputs), f(*inputs, implementation="xla"), 4e-5)


@with_native
def test_no_steps_or_no_rows(implementation):
    for batch, steps in [(2, 0), (0, 3)]:
        inputs = problem("lstm", batch, steps, bidirectional=True)
        (y, *last), _ = results_and_gradients("lstm", inputs, lengths=np.ones(batch, int))
        assert y.shape == (batch, steps, 10)
        assert_close(last, inputs[2:])


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_reset_starts_a_fresh_run(kind):
    inputs = x, weights, h, c = problem(kind, 2, 6, 3, num_layers=2)
    resets = np.arange(12).reshape(2, 6) == 3
    f = jax.jit(partial(run, kind, resets=resets))
    assert_close(
        f(*inputs), oracles.recurrent(kind, *jax.tree.map(wide, inputs), [6, 6], resets=resets)
    )
    assert_close(
        f(*inputs)[0][0, 3:], oracles.recurrent(kind, x[:1, 3:], weights, 0 * h, 0 * c, [3])[0][0]
    )
    dx, dh = jax.grad(lambda *inputs: f(*inputs)[0][0, 3:].sum(), (0, 2))(*inputs)
    assert dx[0, 3:].all()
    assert not dx[0, :3].any()
    assert not dh.any()
    with pytest.raises(jco.UnsupportedError, match="cannot reset"):
        run(kind, *inputs, resets=resets, implementation="cudnn")


@on_both_backends
def test_layouts_and_default_state(implementation):
    x, weights, h, _ = problem("lstm", 3, 4, bidirectional=True)
    lengths = [4, 2, 3]
    y, h, c = oracles.recurrent("lstm", x, weights, 0 * wide(h), 0 * wide(h), lengths)
    f = jax.jit(
        lambda x, n, **options: jco.lstm(x, weights, lengths=n, **options),
        static_argnames="time_major",
    )
    assert_close(f(x.swapaxes(0, 1), lengths, time_major=True), (y.swapaxes(0, 1), (h, c)), 4e-5)
    assert_close(f(x[1], 2), (y[1], (h[:, 1], c[:, 1])), 4e-5)


def backwards(array, lengths):
    """Each row reversed within its length."""
    rows = zip(array, lengths, strict=True)
    return np.stack([np.concatenate([row[:n][::-1], row[n:]]) for row, n in rows])


def reversed_oracle(kind, inputs, lengths, resets=None):
    x, *rest = jax.tree.map(wide, inputs)
    resets = None if resets is None else backwards(resets, lengths)
    y, h, c = oracles.recurrent(kind, backwards(x, lengths), *rest, lengths, resets=resets)
    return backwards(y, lengths), h, c


@with_native
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_reverse_starts_at_each_rows_last_step(kind, implementation):
    inputs = x, *_ = problem(kind, 3, 5, num_layers=2)
    lengths, direction = np.array([5, 3, 0]), jax.tree.map(lambda a: normal(a.shape), inputs)
    resets = None if implementation == "cudnn" else np.eye(3, 5, 1, bool)
    x[1, 3:] = np.nan
    results, gradients = results_and_gradients(
        kind, inputs, lengths=lengths, resets=resets, reverse=True
    )
    assert_close(results, reversed_oracle(kind, inputs, lengths, resets), 4e-5)

    def loss(step):
        moved = jax.tree.map(lambda a, d: wide(a) + step * wide(d), inputs, direction)
        found = reversed_oracle(kind, moved, lengths, resets)
        return sum(np.vdot(y, normal(y.shape, seed=3)) for y in found)

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3)


@pytest.mark.cpu
def test_reverse_in_other_layouts():
    inputs = x, weights, h, _ = problem("gru", 2, 4)
    resets = np.eye(2, 4, 1, bool)
    y, last, _ = reversed_oracle("gru", inputs, [4, 4], resets)
    f = partial(jco.gru, reverse=True)
    found = f(x.swapaxes(0, 1), weights, h, resets=resets.T, time_major=True)
    assert_close(found, (y.swapaxes(0, 1), last))
    y, last, _ = reversed_oracle("gru", inputs, [4, 3])
    assert_close(f(x[1], weights, h[:, 1], lengths=3), (y[1], last[:, 1]))


@with_native
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_float32_weights_run_in_a_given_dtype(kind, implementation):
    inputs, lengths = problem(kind, 2, 3), np.array([3, 0])
    with jax.numpy_dtype_promotion("strict"):
        results, gradients = results_and_gradients(kind, inputs, lengths=lengths, dtype="bfloat16")
    assert [y.dtype for y in results] == ["bfloat16", "float32", "float32"]
    expected = oracles.recurrent(kind, *jax.tree.map(wide, inputs), lengths)
    assert_close(results, expected, TOLERANCES["bfloat16"])
    for last, first in zip(results[1:], inputs[2:], strict=True):
        np.testing.assert_array_equal(last[:, 1], first[:, 1], "an empty row is not rounded")
    _, exact = results_and_gradients(kind, inputs, lengths=lengths, implementation="xla")
    assert_close(*map(jax.tree.leaves, (gradients, exact)), 4 * TOLERANCES["bfloat16"])


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("h", "c", "dtype", "expected"),
    [
        (None, None, "float16", ["float16", "float16", "float32"]),
        ("float16", "bfloat16", "float32", ["float32", "float16", "bfloat16"]),
        ("int32", "int32", "bfloat16", ["bfloat16", "bfloat16", "float32"]),
        ("bfloat16", "bfloat16", None, ["float32", "float32", "bfloat16"]),
    ],
)
def test_the_dtypes_of_an_lstms_results(h, c, dtype, expected):
    x, weights, like, _ = problem("lstm", 2, 3)
    state = h and jco.LSTMState(like.astype(h), like.astype(c))
    results = jax.eval_shape(partial(jco.lstm, dtype=dtype), x, weights, state)
    assert [y.dtype for y in jax.tree.leaves(results)] == expected


def test_dtype_decides_whether_the_weights_fit_our_kernel(native):
    x, weights, _, _ = problem("lstm", 2, 3, hidden=128)
    with jco.options(compute_capability=(8, 0)):
        assert targets(lower_for_cuda(partial(jco.lstm, dtype="bfloat16"), x, weights))
        with pytest.raises(jco.UnsupportedError, match="in float32"):
            lower_for_cuda(jco.lstm, x, weights)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(reverse=True), ValueError, "reverse must go with one direction"),
        (dict(reverse="no"), TypeError, "reverse must be a static bool"),
        *(
            (dict(dtype=dtype), TypeError, "dtype must be one of bfloat16")
            for dtype in ("int32", "complex64", jnp.float8_e4m3fn, "half precision")
        ),
    ],
)
def test_a_wrong_reverse_or_dtype_is_refused(options, error, message):
    x, weights, _, _ = problem("gru", 2, 3, bidirectional=True)
    with pytest.raises(error, match=f"gru: {message}"):
        jco.gru(x, weights, **options)


def test_dropout_is_the_same_on_every_implementation(cudnn):
    x, weights, _, _ = problem("gru", 6, 20, num_layers=2)
    # The second layer passes on the tanh of its input.
    zeros = np.zeros((15, 5), "f")
    weights[1] = jco.RNNWeights(
        np.eye(15, 5, -10, "f"), zeros, np.full(15, -50, "f") * (np.arange(15) < 10)
    )
    f = jax.jit(partial(jco.gru, x, weights, dropout_rate=0.25), static_argnames="implementation")
    y, _ = f(key=jax.random.key(0))
    assert_close(y, f(key=jax.random.PRNGKey(0), implementation="xla")[0], 4e-5)
    is_kept = np.abs(y) > 1e-6
    assert_close(y, is_kept * np.tanh(jco.gru(x, weights[:1])[0] / 0.75), 4e-5)
    assert 0.68 < is_kept.mean() < 0.82
    assert (is_kept != (np.abs(f(key=jax.random.key(1))[0]) > 1e-6)).any()


def test_gradient_of_a_gradient(cudnn):
    x, weights, _, _ = problem("lstm", 2, 3)

    def penalty(weights, implementation):
        dx = jax.grad(lambda x: jco.lstm(x, weights, implementation=implementation)[0].sum())(x)
        return (dx**2).sum()

    actual, expected = (
        jax.jit(jax.grad(penalty), static_argnums=1)(weights, i) for i in ("cudnn", "xla")
    )
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), 4e-5)


def test_dtypes_promote():
    x, weights, h, _ = problem("tanh", 2, 3, dtype="bfloat16")
    for arguments, dtype in [
        ((x, weights), "bfloat16"),
        ((x, weights, h.astype("f")), "float32"),
        ((x > 0, weights), "bfloat16"),
    ]:
        assert {y.dtype.name for y in jax.eval_shape(jco.rnn, *arguments)} == {dtype}


def passes(f, *args):
    with jco.options(implementation="cudnn"):
        return re.findall(r"pass\\22:\\22(\w+)", lower_for_cuda(f, *args))


def test_only_training_keeps_a_reserve():
    x, weights, _, _ = problem("lstm", 2, 3)

    def loss(x, weights):
        return (jco.lstm(x, weights)[0] ** 2).sum()

    assert passes(loss, x, weights) == ["inference"]
    assert passes(lambda x: jax.vjp(loss, x, weights)[0], x) == ["inference"]
    assert passes(jax.grad(loss), x, weights) == ["training", "data_gradient"]
    assert passes(jax.value_and_grad(jax.checkpoint(loss), 1), x, weights) == [
        "inference",
        "training",
        "data_gradient",
        "weight_gradient",
    ]


def test_vmap_joins_the_batch(cudnn):
    x, weights, _, _ = problem("lstm", 7, 3, bidirectional=True)
    mapped = jax.vmap(lambda x, n: jco.lstm(x, weights, lengths=n)[0])
    text = lower_for_cuda(jax.grad(lambda x: mapped(x, np.arange(7)).sum()), x)
    assert re.findall(r"batch\\22:(\d+)", text) == ["7", "7"]
    assert "while" not in text, "nothing waits for the lengths"


@pytest.mark.parametrize(
    ("ambient", "given", "tf32"),
    [
        (None, None, "true"),
        ("float32", None, "false"),
        ("highest", "high", "true"),
        (None, jax.lax.Precision.HIGHEST, "false"),
        ("F32_F32_F32", None, "false"),
    ],
)
def test_precision_decides_on_tf32(ambient, given, tf32, cudnn):
    x, weights, _, _ = problem("gru", 2, 3, hidden=32)
    with jax.default_matmul_precision(ambient):
        text = lower_for_cuda(partial(jco.gru, precision=given), x, weights)
    assert re.findall(r"tf32\\22:(\w+)", text) == [tf32]
    with jax.default_matmul_precision(ambient):
        text = lower_for_cuda(
            partial(jco.gru, precision=given, implementation="native"), x, weights
        )
    (launch,) = launches(text)
    (is_exact,) = re.findall(r"(\d)> stage\d+;", launch["source"])  # A stage's last parameter.
    assert (is_exact == "1") == ("HIGHEST" in text) == (tf32 == "false")


def test_auto_passes_cudnns_limits_to_the_reference():
    x, weights, _, _ = problem("lstm", 2, 3, proj_size=7)
    (decision,) = jco.explain(jco.lstm, x, weights)
    assert (decision.implementation, "smaller size" in decision.reason) == ("xla", True)
    assert not targets(lower_for_cuda(jax.grad(lambda x: jco.lstm(x, weights)[0].sum()), x))


@pytest.mark.cpu
def test_init_rnn():
    weights = jco.init_rnn(
        jax.random.key(0),
        "lstm",
        3,
        16,
        num_layers=2,
        bidirectional=True,
        proj_size=4,
        use_bias=False,
        dtype=jnp.bfloat16,
    )
    shapes = jax.tree.map(lambda w: str(w.shape), weights)
    assert shapes[1][1] == ("(64, 8)", "(64, 4)", None, None, "(4, 16)")
    leaves = jax.tree.leaves(weights)
    assert all(w.dtype == jnp.bfloat16 and 0.2 < np.abs(w).max() <= 0.25 for w in leaves)
    assert len({np.asarray(w).tobytes()[:32] for w in leaves}) == len(leaves)
