"""The Flax NNX and Equinox layers, against Flax's own and against the functions."""

import inspect
import re
import types
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax import lax
from support import emulator
from support.harness import (
    TOLERANCES,
    assert_close,
    lower_for_cuda,
    normal,
    on_gpu,
    run_python,
    steps,
    targets,
)

import jax_cudnn_ops as jco

pytestmark = pytest.mark.usefixtures("without_tf32", "emulated")
IMAGES, SIGNALS = (4, 5, 6, 8), (4, 7, 8)
MASK = np.arange(4 * 7 * 8).reshape(SIGNALS) % 3 > 0
BFLOAT16 = dict(dtype=jnp.bfloat16)


def halved(*args, **kwargs):
    return lax.conv_general_dilated(*args, **kwargs) / 2


def case(name, shape, *args, on_ops=True, call=None, **options):
    label = "-".join(map(str, [name, *args[1:], *options, *(call or ())])).replace(" ", "")
    return pytest.param(name, shape, args, options, call or {}, on_ops, id=label)


CASES = [
    case("Conv", IMAGES, 8, 16, (3, 2), 2),
    case("Conv", IMAGES, 8, 8, (3, 3), None, padding=[1, (2, 0)], kernel_dilation=2, **BFLOAT16),
    case("Conv", (7, 8), 8, 4, 3, feature_group_count=2, use_bias=False, padding="VALID"),
    case("Conv", IMAGES, 8, 4, 3, mask=np.arange(96.0).reshape(3, 8, 4) % 2),
    case("Conv", SIGNALS, 8, 8, 3, padding="CAUSAL", feature_group_count=8),
    case("Conv", SIGNALS, 8, 4, 3, padding=1, input_dilation=2),
    case("Conv", IMAGES, 8, 4, (3, 3), padding="CIRCULAR"),
    case("Conv", SIGNALS, 8, 4, 2, conv_general_dilated=halved),
    case("Conv", SIGNALS, 8, 4, 2, param_dtype=jnp.complex64, on_ops=False),
    case("ConvTranspose", IMAGES, 8, 4, (3, 4), (2, 2)),
    case("ConvTranspose", SIGNALS, 8, 4, 3, 2, padding="CIRCULAR", transpose_kernel=True),
    case("ConvTranspose", (7, 8), 8, 8, 2, 3, padding="VALID", **BFLOAT16),
    case("ConvTranspose", SIGNALS, 8, 4, 3),
    case("BatchNorm", IMAGES, 8, momentum=0.5),
    case("BatchNorm", IMAGES, 8, use_scale=False, use_bias=False, **BFLOAT16),
    case("BatchNorm", IMAGES, 8, call=dict(use_running_average=True), on_ops=False),
    case("BatchNorm", IMAGES, 5, axis=1, epsilon=0.5, on_ops=False),
    case("BatchNorm", SIGNALS, 8, call=dict(mask=MASK), on_ops=False),
    case("BatchNorm", SIGNALS, 8, call=dict(mask=MASK[..., :1])),
    case("LayerNorm", SIGNALS, 8, epsilon=0.5),
    case("LayerNorm", SIGNALS, 8, use_bias=False, on_ops=False, **BFLOAT16),
    case("LayerNorm", SIGNALS, 8, reduction_axes=(1, 2), on_ops=False),
    case("LayerNorm", SIGNALS, 8, call=dict(mask=MASK), on_ops=False),
    case("GroupNorm", IMAGES, 8, 2),
    case("GroupNorm", SIGNALS, 8, None, 2, use_scale=False, **BFLOAT16),
    case("GroupNorm", SIGNALS, 8, 2, call=dict(mask=MASK), on_ops=False),
]


def build(library, name, *args, **options):
    """With variables unlike the initial ones, and positive for the variance's sake."""
    layer = getattr(library, name)(*args, rngs=nnx.Rngs(0), **options)
    for seed, (_, variable) in enumerate(nnx.to_flat_state(nnx.state(layer, nnx.Variable))):
        variable[...] += np.abs(normal(variable.shape, seed=seed)) / 4
    return layer


def training_step(layer, x, **call):
    """The result, the gradients and the next statistics."""
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)

    def loss(parameters, x):
        copy = nnx.merge(graph, parameters, rest, copy=True)
        y = copy(x, **call)
        return jnp.vdot(y.real.astype("f"), normal(y.shape)), (y, nnx.state(copy, nnx.BatchStat))

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(parameters, x)


def assert_same_trees(actual, expected, tolerance=4e-5):
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    actual, expected = ([x.real for x in jax.tree.leaves(tree)] for tree in (actual, expected))
    assert_close(actual, expected, tolerance)


@pytest.mark.costly
@pytest.mark.parametrize(("name", "shape", "args", "options", "call", "on_ops"), CASES)
def test_a_layer_is_its_namesake(name, shape, args, options, call, on_ops):
    ours, flax = (build(library, name, *args, **options) for library in (jco.nnx, nnx))
    x = normal(shape, seed=9) + 1
    tolerance = 4 * TOLERANCES["bfloat16" if "dtype" in options else "float32"]
    assert_same_trees(training_step(ours, x, **call), training_step(flax, x, **call), tolerance)


@pytest.mark.every_case
@pytest.mark.parametrize(("name", "shape", "args", "options", "call", "on_ops"), CASES)
def test_a_layer_reaches_a_kernel(name, shape, args, options, call, on_ops):
    layer = getattr(jco.nnx, name)(*args, rngs=nnx.Rngs(0), **options)
    text = lower_for_cuda(lambda layer, x: layer(x, **call), layer, normal(shape))
    assert bool(targets(text)) == on_ops


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "shape", "args", "options", "call", "on_ops"), CASES)
def test_result_dtypes(name, shape, args, options, call, on_ops):
    def dtypes(library):
        layer = getattr(library, name)(*args, rngs=nnx.Rngs(0), **options)
        inputs = (jax.ShapeDtypeStruct(shape, dtype) for dtype in ("bfloat16", "float16", "int8"))
        return [jax.eval_shape(lambda f, x: f(x, **call), layer, x).dtype for x in inputs]

    assert dtypes(jco.nnx) == dtypes(nnx)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "BatchNorm", "LayerNorm", "GroupNorm"])
def test_constructors_are_flaxs(name):
    assert inspect.signature(getattr(jco.nnx, name).__init__) == inspect.signature(
        getattr(nnx, name).__init__
    )


@pytest.mark.parametrize(
    ("name", "shape", "args", "options", "call", "on_ops"),
    [
        case("Conv", IMAGES, 8, 8, (3, 3), **BFLOAT16),
        case("Conv", SIGNALS, 8, 8, 3, on_ops=False),
        case("Conv", SIGNALS, 8, 8, 3, padding="REFLECT", on_ops=False),
        case("BatchNorm", SIGNALS, 8),
        case("BatchNorm", SIGNALS, 8, **BFLOAT16),
        case("BatchNorm", SIGNALS, 8, use_running_average=True, on_ops=False),
        case("BatchNorm", SIGNALS, 8, call=dict(mask=MASK[..., :1])),
        case("GroupNorm", SIGNALS, 8, 2),
        case("GroupNorm", SIGNALS, 8, 2, call=dict(mask=MASK), on_ops=False),
    ],
)
def test_the_fused_forms(name, shape, args, options, call, on_ops):
    """`on_ops` is about the residual and the activation. Exact float32 `Conv` fuses neither."""
    ours, flax = (build(library, name, *args, **options) for library in (jco.nnx, nnx))
    x, residual = normal((2, *shape), options.get("dtype", "float32"))
    after = dict(activation="relu") | ({} if name == "GroupNorm" else dict(residual=residual))
    expected = jax.nn.relu(flax(x, **call) + after.get("residual", 0))
    assert_close(ours(x, **after, **call), expected, 4 * TOLERANCES[x.dtype.name])

    def work(**keywords):
        """Our calls, and the sums and relus left to XLA."""
        text = lower_for_cuda(lambda layer, x: layer(x, **keywords, **call), ours, x)
        return targets(text), re.findall(r"stablehlo\.(add|maximum|select)", text)

    assert (work(**after) == work()) == on_ops
    if "residual" in after:
        message = f"residual must have the .*shape.*{re.escape(str(shape))}"
        with pytest.raises(ValueError, match=message):
            ours(x, residual=x[0], **call)


@pytest.mark.cpu
def test_a_causal_layer_fuses_its_activation():
    layer = build(jco.nnx, "Conv", 8, 8, 4, padding="CAUSAL", feature_group_count=8)
    with jco.options(implementation="native"):
        text = lower_for_cuda(lambda layer, x: layer(x, activation="silu"), layer, normal(SIGNALS))
    assert "Activation::kSilu;" in text


def model(library, seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        library.Conv(8, 8, 3, use_bias=False, rngs=rngs),
        library.BatchNorm(8, momentum=0.5, rngs=rngs),
        library.ConvTranspose(8, 8, 2, 2, rngs=rngs),
        library.GroupNorm(8, 2, rngs=rngs),
        library.LayerNorm(8, rngs=rngs),
    )


@pytest.mark.parametrize(("writer", "reader"), [(nnx, jco.nnx), (jco.nnx, nnx)], ids=["in", "out"])
def test_checkpoints_and_modes(writer, reader, tmp_path):
    x, apply = normal(SIGNALS) + 1, nnx.jit(lambda model, x: model(x))
    saved, restored = model(writer), model(reader, seed=1)
    in_training = apply(saved, x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved))
        nnx.update(restored, checkpointer.restore(tmp_path / "model", nnx.state(restored)))

    for mode in ("eval", "train"):
        for each in (saved, restored):
            getattr(each, mode)()
        y = apply(restored, x)
        assert_close(y, apply(saved, x), 1e-4)
        assert np.allclose(y, in_training, atol=1e-3) == (mode == "train")
        assert_same_trees(nnx.state(restored), nnx.state(saved))
        ours = restored if reader is jco.nnx else saved
        calls = targets(lower_for_cuda(lambda model: model(x), ours))
        assert len(calls) == dict(eval=5, train=7)[mode]


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.vmap(f)(x[None])]
)
@pytest.mark.usefixtures("young_heap")
def test_layers_can_be_closed_over(transform):
    def apply(library):
        layers = model(library)
        layers.layers.append(library.Conv(8, 8, 3, padding="REFLECT", rngs=nnx.Rngs(0)))
        layers.eval()
        with jax.checking_leaks(), emulator.mode(None):
            return jax.jit(transform(lambda x: layers(x)))(x)

    x = normal(SIGNALS)
    assert_close(apply(jco.nnx), apply(nnx), 1e-4)


def test_running_statistics_have_no_gradient():
    def mean_after(x):
        (layer := jco.nnx.BatchNorm(8, rngs=nnx.Rngs(0)))(x)
        return layer.mean[...].sum()

    assert not jax.jit(jax.grad(mean_after))(normal(SIGNALS)).any()


def test_a_layer_undoes_no_other_threads_update():
    layer = jco.nnx.ConvTranspose(8, 8, 2, 2, rngs=nnx.Rngs(0))
    promote, ones = layer.promote_dtype, jnp.ones(8)

    def update_meanwhile(*args, **kwargs):
        with ThreadPoolExecutor() as threads:
            threads.submit(layer.bias.set_value, ones).result()
        return promote(*args, **kwargs)

    layer.promote_dtype = update_meanwhile
    layer(normal(SIGNALS))
    assert layer.bias[...].all()


@pytest.mark.parametrize("patched", ["name", "code"])
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_a_patch_of_lax_acts_as_on_flax_and_is_not_kept(name, patched, monkeypatch):
    """Qwix swaps the function's code, which reaches the default that Flax's layer has bound."""
    original = lax.conv_general_dilated
    unpatched = types.FunctionType(
        original.__code__, original.__globals__, "f", original.__defaults__
    )

    def negated(*args, **kwargs):
        return -_unpatched(*args, **kwargs)  # noqa: F821

    width = 3 + 2 * (patched == "code")  # One that no cache has seen.
    ours, flax = (build(library, name, 8, width, 3, 2) for library in (jco.nnx, nnx))
    x = normal(SIGNALS)
    with emulator.mode(None):  # It calls the patched function itself.
        before = flax(x)
        with monkeypatch.context() as patch:
            if patched == "name":
                patch.setattr(lax, "conv_general_dilated", lambda *a, **k: -unpatched(*a, **k))
            else:
                patch.setitem(original.__globals__, "_unpatched", unpatched)
                patch.setattr(original, "__code__", negated.__code__)
            assert np.allclose(flax(x), before) == (patched == "name")
            assert_close(ours(x), flax(x), 4e-5)
            jco.conv(x, flax.kernel[...], flax.bias[...], strides=2)  # Fills the caches.
        assert_close(ours(x), before, 4e-5)


def test_batch_norm_across_a_named_axis():
    def apply(library):
        layer = build(library, "BatchNorm", 8, axis_name="i")
        mapped = nnx.vmap(lambda f, x: f(x), in_axes=(None, 0), axis_name="i")
        return mapped(layer, normal(SIGNALS)), nnx.state(layer)

    assert_same_trees(apply(jco.nnx), apply(nnx))


@pytest.mark.parametrize("axis", [1, 2])
def test_band_bias(axis):
    layer = build(jco.nnx, "BandBias", SIGNALS[axis], axis=axis, activation="relu", **BFLOAT16)
    x, bias = normal(SIGNALS), layer.bias[...]
    assert (layer(x).dtype, bias.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(layer(x), np.maximum(x + (bias[:, None] if axis == 1 else bias), 0))
    with jco.options(implementation="cudnn"):
        assert len(targets(lower_for_cuda(lambda layer: layer(x), layer))) == 1


@pytest.mark.parametrize("name", [on_gpu("LSTM"), "GRU"])
def test_nnx_recurrent_layers(name):
    sizes = dict(num_layers=2, bidirectional=True)
    layer = getattr(jco.nnx, name)(8, 6, dropout_rate=0.5, rngs=nnx.Rngs(0), **sizes)
    weights = jco.init_rnn(jax.random.key(1), name.lower(), 8, 6, **sizes)
    layer.load_weights(weights)
    x, lengths = normal(SIGNALS), np.array([7, 3, 0, 5])
    apply = nnx.jit(lambda layer: layer(x, lengths=lengths))
    assert not np.allclose(apply(layer)[0], apply(layer)[0])

    layer.eval()
    expected = getattr(jco, name.lower())(x, weights, lengths=lengths, implementation="xla")
    assert_same_trees(apply(layer), expected)
    assert targets(lower_for_cuda(lambda layer: layer(x), layer))


@pytest.mark.cpu
@pytest.mark.every_case
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_state_that_accumulates_is_not_rounded(name, monkeypatch):
    monkeypatch.setattr(jco, name.lower(), lambda *arrays, **_: arrays)
    layer, h = getattr(jco.nnx, name)(8, 6, rngs=nnx.Rngs(0), **BFLOAT16), jnp.ones((1, 4, 6))
    *rounded, last = jax.tree.leaves(
        layer(normal(SIGNALS), h if name == "GRU" else jco.LSTMState(h, h))
    )
    assert ({x.dtype.name for x in rounded}, last.dtype) == ({"bfloat16"}, jnp.float32)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_loads_a_flax_cell(name):
    """Those have one bias where PyTorch has two."""
    cell, x = build(nnx, f"{name}Cell", 8, 6), normal(SIGNALS)
    layer = getattr(jco.nnx, name)(8, 6, rngs=nnx.Rngs(1))
    layer.load_weights([jco.convert.rnn_from_flax(cell)])
    assert_close(layer(x)[0], nnx.RNN(cell)(x), 4e-5)
    assert steps(lower_for_cuda(lambda layer: layer(x), layer)) == ["kernel"]


@pytest.mark.cpu
def test_the_recurrent_layers_variables_keep_their_names():
    """Checkpoints hold them."""
    layer = jco.nnx.LSTM(3, 4, proj_size=2, dropout_rate=0.1, rngs=nnx.Rngs(0), **BFLOAT16)
    assert {path: v.shape for path, v in nnx.to_flat_state(nnx.state(layer))} == {
        ("layers", 0, 0, "w_ih"): (16, 3),
        ("layers", 0, 0, "w_hh"): (16, 2),
        ("layers", 0, 0, "b_ih"): (16,),
        ("layers", 0, 0, "b_hh"): (16,),
        ("layers", 0, 0, "w_hr"): (2, 4),
        ("rngs", "count"): (),
        ("rngs", "key"): (),
    }
    gradients = nnx.jit(nnx.grad(lambda layer: layer(normal((5, 3)))[0].sum()))(layer)
    assert all(g.any() and g.dtype == jnp.float32 for g in jax.tree.leaves(gradients))
    assert nnx.eval_shape(lambda f: f(normal((5, 3)))[0], layer).dtype == jnp.bfloat16
    assert nnx.view(layer, deterministic=True).deterministic
    with pytest.raises(ValueError, match=r"must have the layer's shapes .*\(16, 2\)"):
        layer.load_weights(jco.init_rnn(jax.random.key(0), "lstm", 3, 4))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_equinox_layers_are_scans_of_its_cells(name):
    cell, x = getattr(eqx.nn, f"{name}Cell")(8, 6, key=jax.random.key(0)), normal(SIGNALS)
    layer = getattr(jco.equinox, name)(8, 6, key=jax.random.key(1))
    layer = eqx.tree_at(lambda layer: layer.weights, layer, [jco.convert.rnn_from_equinox(cell)])

    def scan(x):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        return lax.scan(step, jnp.zeros(6) if name == "GRU" else (jnp.zeros(6),) * 2, x)[1]

    assert_close(eqx.filter_jit(eqx.filter_vmap(layer))(x)[0], jax.vmap(scan)(x), 4e-5)
    gradient = jax.grad(lambda layer: jax.vmap(layer)(x)[0].sum())
    assert len(targets(lower_for_cuda(gradient, layer))) == 2
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        layer(x)


@pytest.mark.cpu
def test_equinox_dropout_lengths_and_files(tmp_path):
    layer, other = (
        jco.equinox.GRU(8, 6, num_layers=2, dropout_rate=0.5, key=jax.random.key(i)) for i in (0, 1)
    )
    x = normal((7, 8))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", layer)
    restored = eqx.nn.inference_mode(eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", other))
    expected = jco.gru(x, layer.weights, lengths=4)
    assert_close(restored(x, length=4), expected)
    assert not np.allclose(layer(x, length=4, key=jax.random.key(0))[0], expected[0])


@pytest.mark.cpu
def test_the_frameworks_load_on_first_use(tmp_path):
    code = """
        import sys, jax_cudnn_ops as jco
        print("flax" in sys.modules, "equinox" in sys.modules, jco.equinox.GRU.__name__)
    """
    assert run_python(code, tmp_path).split() == ["False", "False", "GRU"]
