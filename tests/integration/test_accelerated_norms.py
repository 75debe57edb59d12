"""`accelerate` on norms as the frameworks and their users write them, and on near misses."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.harness import assert_close, launches, lower_for_cuda, normal, replaced
from support.patterns import check_left_alone, check_taken

import jax_cudnn_ops as jco

pytestmark = pytest.mark.real_rules
KEY = jax.random.key(0)
X, G, B = normal((4, 3, 4, 8)) + 1, normal(8, seed=1), normal(8, seed=2)
PIXELS, ALL = (1, 2), (0, 1, 2)


def of_linen(layer):
    def f(x, g, b):
        variables = jax.eval_shape(layer.init, KEY, x)
        state = jax.tree.map(lambda a: jnp.ones(a.shape), variables)
        params = {name: dict(scale=g, bias=b)[name] for name in variables["params"]}
        return layer.apply(state | {"params": params}, x, mutable=["batch_stats"])

    return f


def of_nnx(x, g, b):
    layer = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = g, b
    return nnx.relu(layer(x))


def of_haiku(make, *arguments):
    def f(x, g, b):
        hk = pytest.importorskip("haiku")
        model = hk.transform_with_state(lambda x: make(hk)(x, *arguments))
        params, state = jax.eval_shape(model.init, KEY, x)
        state = jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), state)
        params = hk.data_structures.map(
            lambda _, name, a: (g if name == "scale" else b).reshape(a.shape), params
        )
        y, state = model.apply(params, state, None, x)
        return y, [a for a in jax.tree.leaves(state) if a.ndim]

    return f


def of_equinox(layer):
    def f(x, g, b):
        filled = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (g, b))
        if isinstance(layer, eqx.nn.GroupNorm):
            return jax.vmap(filled)(x.transpose(0, 3, 1, 2))
        return jax.vmap(jax.vmap(jax.vmap(filled)))(x)

    return f


def equinox_batch_norm(x, g, b, wrap=lambda f: f):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), layer, (g, b))
    mapped = jax.vmap(wrap(layer), (0, None), (0, None), axis_name="batch")
    y, state = mapped(x.transpose(0, 3, 1, 2), state)
    return y, [a for a in jax.tree.leaves(state) if a.ndim]


def standard(x, axes, **options):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(
        x.var(axes, keepdims=True, **options) + 1e-3
    )


def folded(x, g, b):
    mean = x.mean(ALL)
    inverse = g * ((x**2).mean(ALL) - mean**2 + 1e-3) ** -0.5
    return x * inverse + (b - mean * inverse)


def in_groups(x):
    return standard(x.reshape(4, 12, 2, 4), (1, 3)).reshape(x.shape)


FORMS = {
    "linen batch": (of_linen(linen.BatchNorm(False)), "batch_norm"),
    "linen two passes": (of_linen(linen.BatchNorm(False, use_fast_variance=False)), "batch_norm"),
    "linen group": (of_linen(linen.GroupNorm(2)), "group_norm"),
    "linen one group": (of_linen(linen.GroupNorm(1)), "group_norm"),
    "linen instance": (of_linen(linen.InstanceNorm()), "instance_norm"),
    "linen layer": (of_linen(linen.LayerNorm()), "layer_norm"),
    "linen rms": (of_linen(linen.RMSNorm()), "rms_norm"),
    "nnx batch": (of_nnx, "batch_norm"),
    "haiku batch": (of_haiku(lambda hk: hk.BatchNorm(True, True, 0.9), True), "batch_norm"),
    "haiku group": (of_haiku(lambda hk: hk.GroupNorm(2)), "group_norm"),
    "haiku layer": (of_haiku(lambda hk: hk.LayerNorm(-1, True, True)), "layer_norm"),
    "haiku rms": (of_haiku(lambda hk: hk.RMSNorm(-1)), "rms_norm"),
    "equinox batch": (equinox_batch_norm, "batch_norm"),
    "equinox group": (of_equinox(eqx.nn.GroupNorm(2, 8)), "group_norm"),
    "equinox layer": (of_equinox(eqx.nn.LayerNorm(8)), "layer_norm"),
    "folded": (folded, "batch_norm"),
    "scaled first": (
        lambda x, g, b: g * (x - x.mean(ALL)) / jnp.sqrt(x.var(ALL) + 1e-3) + b,
        "batch_norm",
    ),
    "one plus scale": (
        lambda x, g, b: x * lax.rsqrt((x * x).mean(-1)[..., None] + 1e-3) * (1 + g),
        "rms_norm",
    ),
    "of a difference": (lambda x, g, b: standard(x - b, -1) + x, "layer_norm"),
    "for each item": (
        lambda x, g, b: jax.nn.silu(in_groups(x) * (1 + x[:, :1, :1] * g) + b),
        "group_norm",
    ),
    "another axis": (lambda x, g, b: standard(x, (0, 2, 3)) * g[:3, None, None], "batch_norm"),
    "mapped weights": (
        lambda x, g, b: jax.vmap(folded, (0, 0, None))(
            x.reshape(2, 2, 3, 4, 8), jnp.stack([g, b]), b
        ),
        "instance_norm",
    ),
}


@pytest.mark.parametrize(("f", "op"), FORMS.values(), ids=FORMS)
def test_each_form_is_recognised(f, op, cudnn):
    assert replaced(f, X, G, B) == [op]


@pytest.mark.costly
@pytest.mark.parametrize(("f", "op"), FORMS.values(), ids=FORMS)
def test_each_form_keeps_its_results_state_and_gradients(f, op, cudnn):
    check_taken(f, [X, G, B], [op])


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("BatchNormalization", "batch_norm"),
        ("GroupNormalization", "group_norm"),
        ("LayerNormalization", "layer_norm"),
        ("RMSNormalization", "rms_norm"),
    ],
)
def test_keras(name, op, keras, cudnn):
    layer = getattr(keras.layers, name)(*[2] * name.startswith("Group"))
    layer.build(X.shape)
    state = [variable.value for variable in layer.non_trainable_variables]
    mode = dict(training=True) if state else {}

    def f(x, *weights):
        return layer.stateless_call(weights, state, x, **mode)

    check_taken(f, [X, G, B][: 1 + len(layer.trainable_variables)], [op])


def test_inside_a_named_vmap(native):
    inside = partial(equinox_batch_norm, wrap=jco.accelerate)
    assert [entry.implementation for entry in jco.explain(inside, X, G, B)] == ["native"]
    assert_close(*(jax.jit(f)(X, G, B) for f in (inside, equinox_batch_norm)), 1e-4)


steep = jax.custom_jvp(jax.nn.relu)
steep.defjvps(lambda dx, _, x: 3 * dx)


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: standard(x, ALL, ddof=1), "not the biased one"),
        (lambda x: (x - x.mean(ALL)) / (x.std(ALL) + 1e-3), "does not divide by the root"),
        (lambda x: (x - x.mean(0)) * lax.rsqrt(x.var(ALL) + 1e-3), "does not divide by the root"),
        (lambda x: x / jnp.sqrt(x.var(ALL) + 1e-3), "does not divide by the root"),
        (lambda x: (x - lax.stop_gradient(x.mean(ALL))) / x.std(ALL), "does not divide"),
        (
            lambda x: (x - x.mean(-1)[:, :, :, None]) / x.std(-1)[..., None].swapaxes(0, 2),
            "not divide",
        ),
        (lambda x: ((d := x - x.mean(ALL)) / x.std(ALL), d), "something else reads"),
        (
            lambda x: (x - (mean := x.mean(ALL))) / x.std(ALL) + jnp.sin(x * mean),
            "something else reads",
        ),
        (lambda x: (x - x.mean(ALL).astype("float16")) / x.std(ALL), "is in float16"),
        (lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True)), None),
        (lambda x: (x - x.mean(ALL)) / x.var(ALL) ** 2.0, None),
        (lambda x: (x - (mean := x.mean(ALL))) / x.std(ALL) + jnp.sin(mean), "else reads"),
        (jax.grad(lambda x: (standard(x, ALL) ** 3).sum()), "grad(accelerate(f))"),
    ],
    ids=[
        "unbiased",
        "outside",
        "mean",
        "uncentred",
        "stopped",
        "transposed",
        "read",
        "used",
        "rounded",
        "unit",
        "squared",
        "renormalised",
        "late",
    ],
)
def test_near_misses(f, words, cudnn):
    check_left_alone(f, [X], words)


def unused_operand(x):
    deviation = x - x.mean(ALL)
    return jax.jit(lambda y, _: jnp.sin(y))(deviation / x.std(ALL), deviation)


def two_results(x):
    mean = x.mean(ALL)
    average, shortcut = jax.jit(lambda mean, x: (mean / 10, jnp.sin(x)))(mean, x)
    return jax.nn.relu((x - mean) / x.std(ALL) + shortcut), average


def norm_of_the_means(x):
    means = x.mean(0)
    inverse, y = 1 / x.std(0), jnp.sin(means)
    mean = y.mean(0)
    return jnp.cos(mean), (y - mean) / y.std(0), (x - means) * inverse


@pytest.mark.parametrize(
    ("f", "count"), [(unused_operand, 1), (two_results, 1), (norm_of_the_means, 2)]
)
def test_what_reads_its_values_finds_them(f, count, cudnn):
    assert replaced(f, X) == ["batch_norm"] * count
    assert_close(jax.jit(jco.accelerate(f))(X), jax.jit(f)(X), 1e-4)


def test_a_small_term_is_not_taken_for_rounding(cudnn):
    def f(x):
        return standard(x, -1) + 1e-7 * x

    assert_close(jax.jit(jco.accelerate(f))(1e7 * X), f(1e7 * X), 1e-4)


def test_an_activation_whose_rule_raises(cudnn):
    forward_only = jax.custom_jvp(jax.nn.relu)
    forward_only.defjvp(lambda *_: 1 / 0)
    assert replaced(lambda x: forward_only(standard(x, ALL)), X) == ["batch_norm"]


def test_strict_promotion(cudnn):
    with jax.numpy_dtype_promotion("strict"):
        assert replaced(lambda x: standard(x.astype("f"), -1), X.astype("e")) == ["layer_norm"]


@pytest.mark.cpu
def test_with_and_without_check_vma(cudnn):
    def loss(x, check_vma):
        def g(x):
            centre, square = lax.pmean([x.mean(ALL), (x * x).mean(ALL)], "data")
            return (x - centre) * lax.rsqrt(square - centre**2)

        mapped = jax.shard_map(g, in_specs=P(), out_specs=P(), check_vma=check_vma)
        return jco.accelerate(mapped)(x).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))):
        for check_vma in (True, False):
            assert jax.eval_shape(jax.grad(partial(loss, check_vma=check_vma)), X).shape == X.shape


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_on_a_mesh(kind, is_mapped, cudnn):
    def f(x, g, b):
        moments = [x.mean(ALL), (x * x).mean(ALL)]
        mean, square = lax.pmean(moments, "data") if is_mapped else moments
        return jax.nn.relu((x - mean) * lax.rsqrt(square - mean**2 + 1e-3) * g + b), mean

    mesh, specs = jax.make_mesh((2,), ("data",), axis_types=(kind,)), (P("data"), P(), P())
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(f, in_specs=specs, out_specs=specs[:2]) if is_mapped else f
        check_taken(mapped, jax.device_put((X, G, B), specs), ["batch_norm"])


def across(name, **options):
    layer = linen.BatchNorm(False, axis_name=name, **options)

    def f(x, g, b):
        variables = dict(params=dict(scale=g, bias=b), batch_stats=dict(mean=0 * b, var=0 * g))
        return layer.apply(variables, x, mutable=["batch_stats"])

    return f


@pytest.mark.cpu
@pytest.mark.parametrize("use_fast_variance", [True, False])
def test_flaxs_batch_norm_across_devices(use_fast_variance, native):
    f, specs = across("data", use_fast_variance=use_fast_variance), (P("data"), P(), P())
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        mapped = jax.shard_map(f, in_specs=specs, out_specs=specs[:2])
        check_taken(mapped, jax.device_put((X, G, B), specs), ["batch_norm"])


@pytest.mark.parametrize("is_inside", [True, False])
def test_flaxs_batch_norm_across_a_mapped_axis(is_inside, native):
    def mapped(f):
        return jax.vmap(f, (0, None, None), (0, None), axis_name="data")

    f = (
        mapped(jco.accelerate(across("data")))
        if is_inside
        else jco.accelerate(mapped(across("data")))
    )
    assert_close(*(jax.tree.leaves(jax.jit(g)(X, G, B)) for g in (f, mapped(across("data")))), 1e-4)
    if is_inside or jax.__version_info__ >= (0, 12):  # Before, `vmap` transposed the stack.
        assert len(launches(lower_for_cuda(f, X, G, B))) == 2


def test_a_second_derivative_across_a_mapped_axis(native):
    """JAX traces the inner rule's own derivative when the name is no longer bound."""

    def penalty_gradient(f):
        def loss(x):
            y, state = f(x, G, B)
            return (y**3).sum() + sum((a**3).sum() for a in jax.tree.leaves(state))

        step = jax.jit(jax.vmap(jax.grad(loss), axis_name="data"))
        return jax.grad(lambda x: (step(x) ** 2).sum())(X)

    f = across("data", momentum=0.1)
    mapped = jax.vmap(jco.accelerate(f), (0, None, None), axis_name="data")
    assert launches(lower_for_cuda(mapped, X, G, B))
    assert_close(penalty_gradient(jco.accelerate(f)), penalty_gradient(f), 1e-4)


def test_moments_from_the_wrong_rows_of_a_stack(cudnn):
    def f(x):
        moments = jnp.stack([x.mean(ALL), (x * x).mean(ALL), 2 * x.mean(ALL)])
        pooled = lax.pmean(moments, "data")
        return (x - pooled[2]) * lax.rsqrt(pooled[1] - pooled[0] ** 2)

    (entry,) = jco.explain(jax.vmap(jco.accelerate(f), axis_name="data"), X[:, None])
    assert "does not divide" in entry.reason


def test_wider_statistics_stay(cudnn):
    with jax.enable_x64():
        check_left_alone(lambda x: standard(x.astype("d"), ALL).astype("f"), [X], "in float64")


class Block(linen.Module):
    activation: object = linen.relu

    @linen.compact
    def __call__(self, x):
        def layer(x):
            x = linen.Conv(64, (1, 1), use_bias=False, dtype="bfloat16")(x)
            return linen.BatchNorm(False, dtype="bfloat16")(x)

        return self.activation(layer(linen.relu(layer(x))) + layer(x))


def step_of(model):
    x = jax.ShapeDtypeStruct((64, 32, 32, 64), "bfloat16")

    def loss(variables, x):
        y, state = jco.accelerate(model).apply(variables, x, mutable=["batch_stats"])
        return y.astype("f").sum(), state

    return jax.value_and_grad(loss, has_aux=True), jax.eval_shape(model.init, KEY, x), x


def test_a_residual_block_takes_the_kernels_with_its_statistics():
    """The shortcut comes after the running averages of the norm that it is added to."""
    entries = [e for e in jco.explain(*step_of(Block())) if e.op == "batch_norm"]
    assert [entry.implementation for entry in entries] == ["native", "native", "xla"]
    assert re.fullmatch(rf"{__file__}:\d+", entries[0].source)
    text = lower_for_cuda(*step_of(Block()))
    assert len(launches(text)) == 8
    large_sums = re.findall(r"stablehlo.reduce\(.*\(tensor<64x32x32x64xf32>", text)
    assert len(large_sums) == 6  # Of the loss, and of the shortcut in both passes.


@pytest.mark.parametrize("activation", [lambda x: jnp.maximum(x, 0), steep], ids=["tie", "custom"])
def test_a_relu_with_another_gradient_is_not_fused(activation):
    entries = [e for e in jco.explain(*step_of(Block(activation))) if e.op == "batch_norm"]
    assert [entry.implementation for entry in entries] == ["native", "xla", "xla"]


def test_a_norm_that_xla_fuses_with_its_operand_stays():
    def f(x):
        return jax.nn.silu(standard(jnp.sin(x), PIXELS))

    check_left_alone(f, [jax.ShapeDtypeStruct((64, 32, 32, 64), "f")], "makes its operand")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
def test_on_our_kernels(dtype, native):
    batch = of_linen(linen.BatchNorm(False, dtype=dtype))
    group = of_linen(linen.GroupNorm(2, dtype=dtype))

    def f(x, g, b):
        y, state = batch(x, g, b)
        return jax.nn.relu(y + x[::-1]), state, jax.nn.silu(group(x, g, b)[0])

    check_taken(f, [X.astype(dtype), G, B], ["batch_norm", "group_norm"])
    assert "stablehlo.exponential" not in lower_for_cuda(jco.accelerate(f), X.astype(dtype), G, B)
