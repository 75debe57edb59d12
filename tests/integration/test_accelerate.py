"""`accelerate`: what it replaces, where it reaches, and what it leaves alone."""

import linecache
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulator
from support.harness import (
    assert_close,
    check_accelerated,
    lower_for_cuda,
    normal,
    on_both_backends,
    replaced,
    run_python,
    targets,
    value_and_pullback,
)

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("emulated")
LAST = "NWC", "WIO", "NWC"
X, W = normal((4, 6, 8)), normal((3, 8, 8), seed=1) / 4


def conv(x, w, stride=1, **options):
    options = dict(dimension_numbers=LAST, precision="highest") | options
    return lax.conv_general_dilated(x, w, (stride,), [(1, 2)], **options)


def window(x, combine=lax.max, shape=(1, 2, 1), strides=(1, 2, 1), padding="VALID", **options):
    start = -np.inf if combine is lax.max else np.inf if combine is lax.min else 0
    return lax.reduce_window(
        x, np.array(start).astype(x.dtype), combine, shape, strides, padding, **options
    )


def block(x, w):
    """Keeps the shape of `x`."""
    return window(jnp.tanh(conv(x, w, lhs_dilation=(2,))))


BLOCK = ["conv_transpose", "max_pool"]


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    def layout(shape):
        spec = draw(st.permutations(range(rank + 2)))
        return tuple(spec), tuple(np.array(shape)[np.argsort(spec)].tolist())

    is_depthwise = groups > 1 and draw(st.booleans())
    per_group = 1 if is_depthwise else draw(st.integers(1, 3))
    lhs_spec, lhs = layout((2, groups * per_group, *per_axis(3, 5)))
    rhs_spec, rhs = layout((groups * draw(st.integers(1, 2)), per_group, *per_axis(1, 3)))
    f = partial(
        lax.conv_general_dilated,
        window_strides=per_axis(1, 1 + is_depthwise),
        padding=list(zip(per_axis(-1, 4), per_axis(0, 4), strict=True)),
        lhs_dilation=None if is_depthwise else (draw(st.integers(2, 3)), *per_axis(1, 2)[1:]),
        rhs_dilation=per_axis(1, 2),
        dimension_numbers=lax.ConvDimensionNumbers(lhs_spec, rhs_spec, layout(lhs)[0]),
        feature_group_count=groups,
        precision="highest",
    )
    inputs = normal(lhs), normal(rhs, seed=1)
    assume(jax.eval_shape(f, *inputs).size)
    return f, inputs, "conv" if is_depthwise else "conv_transpose"


@settings(max_examples=20)
@given(convolutions())
def test_convolutions_in_any_order(case):
    f, inputs, op = case
    check_accelerated(f, inputs, [op])


@settings(max_examples=10)
@given(st.data())
def test_windows_in_any_order(data):
    shape = data.draw(st.lists(st.integers(3, 4), min_size=1, max_size=5))
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=3))
    small = partial(st.integers, 0)
    walk = st.tuples(st.integers(2, 3), st.integers(1, 3), st.tuples(small(1), small(1)))
    walks = [data.draw(walk) if axis in axes else (1, 1, (0, 0)) for axis in range(len(shape))]
    combine, op = data.draw(st.sampled_from([(lax.max, "max_pool"), (lax.add, "avg_pool")]))
    check_accelerated(
        lambda x: window(x, combine, *zip(*walks, strict=True)), [normal(shape)], [op]
    )


def test_a_dilated_kernel():
    check_accelerated(partial(conv, rhs_dilation=(2,)), [X, W], ["conv"])


def padded(x, w, value=0.0):
    x = jnp.pad(x, [(0, 0), (2, 0), (0, 0)], constant_values=value)
    options = dict(dimension_numbers=LAST, feature_group_count=8, precision="highest")
    return lax.conv_general_dilated(x, w[:, :1], (1,), "VALID", **options)


@pytest.mark.parametrize(
    ("f", "fused", "left"),
    [
        (lambda x, w: jax.nn.silu(padded(x, w) + w[0, 0] + x), ["pad", "add", "exponential"], []),
        (lambda x, w: jax.vmap(jnp.tanh, 2)(w[0, 0] + padded(x, w)), ["add", "tanh"], []),
        (lambda x, w: jnp.tanh(padded(x, w, 1.0) + w[0, :6, :1]), [], ["pad", "add", "tanh"]),
        (lambda x, w: jnp.tanh(y := padded(x, w) + x) * y, ["add"], ["tanh"]),
    ],
    ids=["all", "transposed", "others", "read"],
)
def test_a_convolution_takes_its_padding_bias_residual_and_activation(f, fused, left):
    check_accelerated(f, [X, W], ["conv"])
    found, plain = (lower_for_cuda(g, X, W) for g in (jco.accelerate(f), f))
    assert [op for op in fused + left if f"stablehlo.{op} " in plain] == fused + left
    assert [op for op in fused + left if f"stablehlo.{op} " in found] == left


def test_windows_far_apart():
    f = partial(window, shape=(2, 1, 1, 2, 1), strides=(1,) * 5)
    check_accelerated(f, [normal((3, 2, 4, 5, 2))], ["max_pool"])


@pytest.mark.parametrize(
    ("f", "w", "ops"),
    [
        (block, W, [*BLOCK, "max_pool", "conv_transpose", "conv"]),
        (
            partial(conv, stride=2, feature_group_count=8),
            W[:, :1],
            ["conv"] * 2 + ["conv_transpose"],
        ),
        (
            partial(conv, lhs_dilation=(3,), feature_group_count=2),
            W[:, :4],
            [*["conv_transpose"] * 2, "conv"],
        ),
        (partial(conv, rhs_dilation=(2,)), W[:2], ["conv"] * 3),
        (partial(conv, rhs_dilation=(2,), feature_group_count=2), W[:2, :4], ["conv"] * 3),
        (partial(conv, stride=2), W, ["conv", "conv_transpose"]),
    ],
    ids=["block", "depthwise", "grouped", "dilated", "dilated groups", "strided"],
)
def test_gradients_inside_are_replaced_too(f, w, ops):
    step = partial(value_and_pullback, f, (X, w), normal(jax.eval_shape(f, X, w).shape))
    assert sorted(replaced(step)) == sorted(ops)
    assert_close(jax.jit(jco.accelerate(step))(), step())


def test_a_sum_is_exact_and_a_mean_is_one_op():
    x = (np.arange(192).reshape(X.shape) % 7).astype("bfloat16")
    sums = partial(window, combine=lax.add, shape=(1, 3, 1))
    np.testing.assert_array_equal(jax.jit(jco.accelerate(sums))(x), sums(x))
    for f, divides in [
        (lambda x: sums(x) / 3, False),
        (lambda x: sums(x) / 2, True),
        (lambda x: 3 / sums(x), True),
        (lambda x: (y := sums(x)) / 3 + y, True),
    ]:
        check_accelerated(f, [abs(X)], ["avg_pool"])
        assert ("divide" in lower_for_cuda(jco.accelerate(f), X)) == divides


@pytest.mark.every_case
@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.div(window(x.astype(int), lax.add), 2),
        lambda x: window(jnp.where(x > 0, 1.0, 2.0)),
        lambda x: window(jnp.where(x > 0, 1.0, 2.0), lax.add) / 2,
        lambda x: window(jnp.where(x > 1, jnp.nan, jnp.where(x < 0, -jnp.inf, x))),
        lambda x: window(jnp.where(x > 1, jnp.inf, x), lax.add) / 2,
        lambda x: jax.grad(lambda x: window(x, shape=(1, 3, 1), padding="SAME").sum())(x // 9),
        lambda x: conv(x, W, lhs_dilation=(2,), precision=("highest", "default")),
    ],
    ids=["integers", "weak", "weak mean", "NaN", "infinite", "ties", "two precisions"],
)
def test_a_replacement_keeps_the_type_and_special_values(f):
    found, expected = jax.jit(jco.accelerate(f))(3 * X), jax.jit(f)(3 * X)
    assert jax.typeof(found) == jax.typeof(expected)
    assert_close(found, expected, 1e-2)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: conv(x, w, 2, lhs_dilation=(2,)),
        lambda x, w: conv(x.astype(int), w.astype(int), lhs_dilation=(2,)),
        lambda x, w: conv(x + 0j, w + 0j, lhs_dilation=(2,)),
        lambda x, w: conv(
            *(a.astype("bfloat16") for a in (x, w)), lhs_dilation=(2,), preferred_element_type="f"
        ),
        lambda x, w: conv(x[:0], w, lhs_dilation=(2,)),
        lambda x, w: window(x, lax.min),
        lambda x, w: window(x.astype(int), lax.add),
        lambda x, w: lax.div(window(x.astype(int), lax.add), 2),
        lambda x, w: window(x + 0j, lax.add) / 2,
        lambda x, w: window(x, window_dilation=(1, 2, 1)),
        lambda x, w: window(x, base_dilation=(1, 2, 1)),
        lambda x, w: window(x, padding=[(0, 0), (-1, 0), (0, 0)]),
        lambda x, w: window(x.reshape(4, 6, 4, 2), lax.add, (2,) * 4, (1,) * 4),
        lambda x, w: window(jnp.tile(x, (1, 50, 1)), lax.add, (1, 300, 1)),
        lambda x, w: window(jnp.ones_like(x), lax.add),
        lambda x, w: jax.jit(jax.nn.relu)(x),
    ],
)
def test_the_rest_stays_exactly_as_it_was(f):
    assert replaced(f, X, W) == []
    assert lower_for_cuda(jco.accelerate(f), X, W) == lower_for_cuda(f, X, W)


@on_both_backends
def test_a_depthwise_step_in_two_dimensions_is_replaced(implementation):
    x, w = X.reshape(4, 3, 2, 8), W[:, :2, None]
    f = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=8,
        precision="highest",
    )
    step = partial(value_and_pullback, f, (x, w), x)
    assert replaced(step) == ["conv"] * 3
    assert_close(jax.jit(jco.accelerate(step))(), step())


def test_options_apply():
    f = jco.accelerate(jax.jit(block))
    for implementation, expected in [
        ("auto", ["cudnn_graph_v1", "native_kernel_v1"]),
        ("xla", []),
        ("cudnn", ["cudnn_graph_v1", "cudnn_tensor_v1"]),
    ]:
        with jco.options(implementation=implementation):
            assert sorted(targets(lower_for_cuda(f, X, W))) == expected


def test_what_the_gpu_refuses_stays(monkeypatch):
    monkeypatch.setattr("jax_cudnn_ops.runtime.library.refusal", lambda program: "no engine")
    assert replaced(block, X[:3, :5], W) == []
    check_accelerated(block, (X[:3, :5], W), [])
    assert "jax_cudnn_ops_max_pool" not in str(jax.make_jaxpr(jco.accelerate(block))(X[:3, :5], W))


def test_symbolic_shapes_stay():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6, 8"), "f")
    exported = jax.export.export(jax.jit(jco.accelerate(block)))(x, W)
    assert_close(exported.call(X, W), block(X, W))


@pytest.mark.parametrize(
    "f",
    [
        jax.jit(block),
        jax.checkpoint(block),
        lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
        lambda x, w: lax.cond(x[0, 0, 0] > 0, block, lambda x, w: -x, x, w),
        lambda x, w: jax.vmap(block, (0, None))(x[:, None], w),
        lambda x, w: jax.jit(lambda: lax.map(jax.checkpoint(partial(block, w=w)), x[None]))(),
    ],
    ids=["jit", "checkpoint", "scan", "cond", "vmap", "nested"],
)
def test_it_reaches_inside(f):
    check_accelerated(f, [X, W], BLOCK)


def test_it_reaches_inside_a_while_loop():
    def f(x, w):
        def goes_on(carry):
            return carry[0] < window(jnp.full_like(x, 2.0) + 0 * x, lax.add).max()

        return lax.while_loop(goes_on, lambda c: (c[0] + 2, block(c[1], w)), (0, x))[1]

    assert sorted(replaced(f, X, W)) == ["avg_pool", *BLOCK]
    assert_close(*(jax.jvp(g, (X, W), (X, W)) for g in (jax.jit(jco.accelerate(f)), f)), 1e-4)


@pytest.mark.parametrize("custom", [jax.custom_jvp, jax.custom_vjp])
def test_custom_derivatives_are_kept(custom):
    f = custom(lambda x: block(x, W))
    if custom is jax.custom_jvp:
        f.defjvp(lambda primals, tangents: (f(*primals), 7 * tangents[0]))
    else:
        f.defvjp(lambda x: (f(x), None), lambda _, dy: (7 * dy,))
    assert replaced(f, X) == BLOCK
    y, (dx,) = value_and_pullback(jco.accelerate(f), [X], X)
    assert_close([y, dx], [block(X, W), 7 * X])


def test_a_custom_derivative_is_rewritten_too():
    f = jax.custom_vjp(lambda x: block(x, W))
    f.defvjp(lambda x: (block(x, W), x), lambda x, dy: jax.vjp(partial(block, w=W), x)[1](dy))
    gradients = [jax.grad(lambda x, g=g: (g(x) ** 2).sum()) for g in (jco.accelerate(f), f)]
    assert not re.search("stablehlo.(convolution|reduce_window)", lower_for_cuda(gradients[0], X))
    assert_close(*(jax.jit(g)(X) for g in gradients), 1e-4)


@pytest.mark.parametrize(
    ("policy", "calls"), [("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 4)]
)
def test_a_policy_saves_a_replacement_if_it_saves_the_original(policy, calls):
    f = jax.checkpoint(
        lambda x, w: jnp.sin(conv(x, w, lhs_dilation=(2,))).sum(),
        policy=getattr(jax.checkpoint_policies, policy),
    )
    step = jax.value_and_grad(f, (0, 1)), jax.value_and_grad(jco.accelerate(f), (0, 1))
    assert lower_for_cuda(step[0], X, W).count("stablehlo.convolution") == calls
    assert len(targets(lower_for_cuda(step[1], X, W))) == calls


def test_explain_says_where_jax_hides_a_function(tmp_path):
    script = """
        import jax, jax_cudnn_ops as jco
        jax.config.update("jax_remat3", True)
        print(jco.explain(jco.accelerate(jax.checkpoint(jax.numpy.sin)), jax.numpy.ones(2)))
    """
    assert "jax_remat3" in run_python(script, tmp_path)


def test_effects_keep_their_order():
    def f(x, w):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = block(x, w)
        jax.debug.callback(lambda _: seen.append("after"), y, ordered=True)

    seen = []
    jax.jit(jco.accelerate(f))(X, W)
    jax.effects_barrier()
    assert seen == ["before", "after"]


def test_under_vmap_and_second_derivatives():
    def curvature(f):
        along = partial(jax.jvp, jax.grad(lambda w: (f(X, w) ** 2).sum()))
        return jax.jit(jax.vmap(lambda w: along((w,), (w,))[1]))(np.stack([W, -W]))

    assert_close(curvature(jco.accelerate(block)), curvature(block), 1e-4)


def test_arguments_and_results_of_any_kind():
    def f(tree, flag, *, mode="none"):
        """Text."""
        y = block(**tree) if flag and mode == "up" else tree["x"]
        return {"y": y, "others": (mode, None, 3, len)}

    fast = jco.accelerate(f)
    found = fast(dict(x=X, w=W), np.array(True), mode="up")
    assert (found["others"], fast.__name__, fast.__doc__) == (("up", None, 3, len), "f", "Text.")
    assert_close(found["y"], block(X, W))
    assert fast(dict(x=X), False)["y"] is X
    with pytest.raises(TypeError, match="f must be callable"):
        jco.accelerate(X)


def test_a_second_eager_call_compiles_nothing(caplog):
    inner = jax.jit(block)
    f = jco.accelerate(lambda x, w: block(inner(x, w), w))
    f(X, W)
    with jax.log_compiles():
        f(-X, W)
    assert "Compiling" not in caplog.text


def test_explain_gives_shapes_each_time():
    f = jco.accelerate(jax.jit(block))
    f(X, W)
    for _ in range(2):
        assert [(e.op, e.shapes, e.implementation) for e in jco.explain(f, X, W)] == [
            ("conv_transpose", (X.shape, W.shape), "cudnn"),
            ("max_pool", ((4, 12, 8),), "native"),
        ]
    lines = [entry.source.rpartition(":") for entry in jco.explain(jco.accelerate(block), X, W)]
    for (file, _, number), words in zip(lines, ["conv_general", "reduce_window"], strict=True):
        assert file == __file__
        assert words in "".join(linecache.getline(file, int(number) + i) for i in range(2))


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("manual", [(), ("data",), ("data", "model")], ids=str)
def test_on_a_mesh(kind, manual):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    specs = P("data"), P()
    mapped = jax.shard_map(
        jax.jit(block),
        mesh=mesh,
        in_specs=specs,
        out_specs=P("data"),
        axis_names=set(manual or ["data"]),
    )
    step = jax.jit(
        lambda x, w: value_and_pullback(jco.accelerate(mapped if manual else block), (x, w), x)
    )
    placed = jax.device_put((X, W), tuple(NamedSharding(mesh, spec) for spec in specs))
    # The simulator is a callback, which JAX refuses where only some axes are manual.
    with emulator.mode(None if manual == ("data",) else "emulate"):
        assert_close(step(*placed), value_and_pullback(block, (X, W), X))
    with emulator.mode("compile"):
        text = step.lower(*placed).compile().as_text()
    assert (len(targets(text)), "all-gather" in text) == (5, False)


@pytest.mark.cpu
def test_arrays_sharded_inside_shard_map_stay():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    f = jax.shard_map(
        window, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    assert replaced(f, jax.device_put(X, NamedSharding(mesh, P("data", None, "model")))) == []
