"""Weights as people save them: each entry is read, or refused by name."""

import re
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import assert_close, normal

import jax_cudnn_ops as jco
import jax_cudnn_ops.equinox
import jax_cudnn_ops.nnx
from jax_cudnn_ops import convert

# The subject is the weights, so the ops stay on the reference, with one set of sizes.
pytestmark = [
    pytest.mark.every_case,
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore:Sharding info not provided"),  # Orbax, with no target.
]
X, KEY = normal((2, 6, 3)), jax.random.key(0)


@pytest.fixture
def reference():
    with jco.options(implementation="xla"), jax.default_matmul_precision("highest"):
        yield


def filled(tree):
    """Random NumPy arrays in place of the floats, or of their shapes."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        normal(w.shape, seed=i) / 2 if w.dtype == "float32" else w for i, w in enumerate(leaves)
    )


def drawn(cell="gru", **options):
    return filled(jax.eval_shape(lambda: jco.init_rnn(KEY, cell, 3, 5, **options)))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def refused(*names, error=ValueError):
    """The message has the form of all our errors, and the names are in what it received."""
    received = "".join(f"(?=.*{re.escape(name)})" for name in names)
    return pytest.raises(error, match=rf"^\w+: .+, got {received}.+\. [A-Z].+\.$")


@pytest.fixture
def orbax(tmp_path_factory):
    def restore(tree):
        path = tmp_path_factory.mktemp("orbax") / "checkpoint"
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
            return checkpointer.restore(path)

    return restore


def msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


# PyTorch


def assert_as_torch(torch, module, weights):
    with torch.no_grad():
        expected = module.eval()(torch.from_numpy(X))[0].numpy()
    assert_close(jco.lstm(X, weights)[0], expected, 4e-5)


def torch_lstm(torch):
    torch.manual_seed(0)
    return torch.nn.LSTM(3, 5, num_layers=2, batch_first=True)


MATRICES = ["weight_ih_l1", "weight_hh_l1"]
TOP_LAYER = [*MATRICES, "bias_ih_l1", "bias_hh_l1"]


def prune(utils, module, name):
    utils.prune.l1_unstructured(module, name, 0.4)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("change", "names"),
    [
        (prune, TOP_LAYER),
        (lambda u, m, name: u.weight_norm(m, name), TOP_LAYER),
        (lambda u, m, name: u.weight_norm(m, name, dim=1), MATRICES),
        (lambda u, m, name: u.parametrizations.weight_norm(m, name), TOP_LAYER),
        (lambda u, m, name: u.parametrizations.weight_norm(m, name, dim=None), TOP_LAYER),
        (lambda u, m, name: u.spectral_norm(m, name), MATRICES),
        (lambda u, m, name: u.parametrizations.spectral_norm(m, name, dim=1), MATRICES),
        (lambda u, m, name: prune(u, u.weight_norm(m, name), f"{name}_g"), MATRICES),
    ],
)
def test_pytorchs_effective_weights(change, names, torch):
    import torch.nn.utils.prune

    module = torch_lstm(torch)
    for name in names:
        change(torch.nn.utils, module, name)
    with torch.no_grad():  # As training would, so that `g` is no longer the norm of `v`.
        for parameter in module.parameters():
            parameter += 0.1 * torch.rand_like(parameter)
    module(torch.from_numpy(X))  # Each hook lags one call behind a hook that it reads from.
    state = torch.nn.ModuleDict({"rnn": module}).state_dict()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        weights = convert.rnn_from_torch(state, "rnn")
    assert_as_torch(torch, module, weights)


def test_a_folded_weight_keeps_its_dtype_and_takes_any_mask():
    v, g = normal((15, 5), jnp.bfloat16), normal((15, 1), jnp.bfloat16, seed=1)
    w, mask = normal((15, 3), "float16"), normal((15, 3), seed=1) > 0
    state = dict(weight_hh_v=v, weight_hh_g=g, weight_ih_orig=w, weight_ih_mask=mask)
    (weights,) = convert.rnn_from_torch(state)
    np.testing.assert_array_equal(weights.w_ih, w * mask, strict=True)
    assert weights.w_hh.dtype == jnp.bfloat16
    v, g = v.astype(float), g.astype(float)
    assert_close(weights.w_hh, g * v / np.linalg.norm(v, axis=1, keepdims=True), 2**-8)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda u, m: u.parametrizations.orthogonal(m, "weight_hh_l0"), "weight_hh_l0.original"),
        (lambda u, m: u.spectral_norm(m, "weight_hh_l0", dim=1), "weight_hh_l0_u"),
        (
            lambda u, m: u.parametrizations.spectral_norm(
                u.parametrizations.weight_norm(m, "weight_ih_l0"), "weight_ih_l0"
            ),
            "weight_ih_l0.1._u",
        ),
    ],
    ids=["a function that is not saved", "square, so its dim is unknown", "stacked"],
)
def test_other_parametrizations_are_refused_until_removed(change, name, torch):
    module = torch.nn.RNN(3, 5, batch_first=True).eval()
    change(torch.nn.utils, module)
    with refused(name):
        convert.rnn_from_torch(module.state_dict())
    expected = module(torch.from_numpy(X))[0].detach().numpy()
    names = torch.nn.RNN(3, 5).state_dict()
    weights = convert.rnn_from_torch({name: getattr(module, name) for name in names})
    assert_close(jco.rnn(X, weights)[0], expected, 4e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name"), [("LSTM", "0._all_weight_values"), ("GRUCell", "0._packed_weight_ih")]
)
def test_pytorchs_quantised_modules_are_refused(kind, name, torch):
    model = torch.nn.Sequential(getattr(torch.nn, kind)(3, 5))
    with refused(name):
        convert.rnn_from_torch(torch.ao.quantization.quantize_dynamic(model).state_dict(), "0")


@pytest.mark.filterwarnings("ignore")
def test_quantised_tensors_are_refused(torch):
    state = torch_lstm(torch).state_dict()
    state["weight_ih_l0"] = torch.quantize_per_tensor(state["weight_ih_l0"], 0.1, 0, torch.qint8)
    state["weight_hh_l1"] = state["weight_hh_l1"].to(torch.float8_e4m3fn)
    with refused("'weight_ih_l0' of torch.qint8", "'weight_hh_l1' of torch.float8"):
        convert.rnn_from_torch(state)


def test_pytorchs_wrappers(torch):
    module = torch_lstm(torch)
    model = torch.nn.ModuleDict(
        {"rnn": torch.nn.DataParallel(module), "head": torch.nn.Linear(5, 2)}
    )
    # The same keys as `torch.compile` gives, which takes seconds to import.
    state = torch.nn.DataParallel(model).state_dict(prefix="_orig_mod.")
    assert "_orig_mod.module.rnn.module.weight_ih_l0" in state
    assert_as_torch(torch, module.cpu(), convert.rnn_from_torch(state, "rnn."))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
def test_pytorchs_cells(name, bias, torch):
    cell, state = getattr(torch.nn, f"{name}Cell")(3, 5, bias), None
    for x in torch.from_numpy(X).unbind(1):
        state = cell(x, state)
    y, _ = getattr(jco, name.lower())(X, convert.rnn_from_torch(cell.state_dict()))
    assert_close(y[:, -1], (state[0] if name == "LSTM" else state).detach().numpy(), 4e-5)


def state_dict(path=""):
    arrays = convert.rnn_to_torch(drawn(num_layers=2))
    return {path + key: value for key, value in arrays.items()}


@pytest.mark.parametrize(
    ("path", "prefix", "others"),
    [
        ("", "", ["head.weight", "norm.num_batches_tracked", "decoder.weight_ih_l0"]),
        ("", "", ["module.weight_ih_l0"]),
        ("rnn.", "rnn", ["h0", "rnn2.weight_ih_l0", "rnn_norm.weight"]),
        ("rnn_", "rnn_", ["rnn_norm.weight"]),
        ("rnn/", "rnn/", ["head/weight"]),
        ("module.", "", ["module.head.weight"]),
        ("module.", "module", ["n_averaged"]),
        ("_orig_mod.a.module.rnn._orig_mod.", "a.rnn", ["_orig_mod.a.module.scale"]),
        ("a.rnn.", "module.a.rnn.", ["a.submodule.rnn.weight_ih_l0"]),
    ],
)
def test_other_modules_are_left_alone(path, prefix, others):
    state = state_dict(path) | dict.fromkeys(others, np.ones(3, int))
    assert_same(convert.rnn_from_torch(state, prefix), drawn(num_layers=2))


@pytest.mark.parametrize(
    ("path", "prefix", "key"),
    [
        ("", "", "h0"),
        ("", "", "weight_hh_l1_raw"),
        ("", "", "weight_hh_l1.scale"),
        ("", "", "weight_hh_l01"),
        ("", "", "weight_hh_l1000000000"),
        ("", "", "weight_hh"),
        ("", "", "weight_hh_l1_mask"),
        ("", "", "parametrizations.weight_hh_l2.original"),
        ("rnn.", "rnn", "rnn.norm.weight"),
        ("rnn.module.", "rnn", "rnn.gain"),
    ],
)
def test_an_unknown_entry_of_the_module_is_refused(path, prefix, key):
    with refused(repr(key)):
        convert.rnn_from_torch(state_dict(path) | {key: np.ones((15, 5))}, prefix)


def test_a_cell_with_a_norm_is_refused():
    cell = {k.removesuffix("_l0"): v for k, v in convert.rnn_to_torch(drawn()).items()}
    with refused("'norm.weight'"):
        convert.rnn_from_torch(cell | {"norm.weight": np.ones(5)})


def test_a_prefix_that_fits_two_modules_is_refused():
    with refused("['module.', '_orig_mod.']"):
        convert.rnn_from_torch(state_dict("module.") | state_dict("_orig_mod."))


def test_a_whole_training_checkpoint_is_refused():
    with refused("'model'"):
        convert.rnn_from_torch({"model": state_dict(), "epoch": 3})


# Flax and Equinox


def linen_variables(cell):
    return filled(jax.eval_shape(cell.init, KEY, np.ones((2, 5), "f"), X[:, 0]))


def assert_as_linen(cell, variables, saved):
    expected, _ = cell.apply(variables, np.zeros((2, 5), "f"), X[:, 0])
    expected, _ = cell.apply(variables, expected, X[:, 1])
    assert_close(jco.gru(X, convert.rnn_from_flax(saved))[0][:, 1], expected, 4e-5)


@pytest.mark.parametrize("box", [linen.with_partitioning, linen.with_logical_partitioning])
def test_boxed_linen_weights(box, orbax):
    ones = linen.initializers.ones
    cell = linen.GRUCell(5, kernel_init=box(ones, (None, "a")), bias_init=box(ones, ("a",)))
    variables = linen_variables(cell)
    for saved in (variables, cell.bind(variables), msgpack(variables), orbax(variables["params"])):
        assert_as_linen(cell, variables, saved)


@pytest.mark.filterwarnings("ignore:keep_rngs")
def test_a_restored_nnx_cell(orbax):
    ones = nnx.initializers.ones
    cell = nnx.GRUCell(
        3, 5, kernel_init=ones, recurrent_kernel_init=ones, keep_rngs=True, rngs=nnx.Rngs(0)
    )
    nnx.update(cell, filled(nnx.state(cell, nnx.Param)))
    _, expected = cell(cell(jnp.zeros((2, 5)), X[:, 0])[0], X[:, 1])
    state, pure = nnx.state(cell), nnx.to_pure_dict(nnx.state(nnx.List([cell]), nnx.Param))
    for saved in (cell, state, orbax(state), orbax(cell), msgpack(pure)["0"]):
        assert_close(jco.gru(X, convert.rnn_from_flax(saved))[0][:, 1], expected, 4e-5)


def test_an_nnx_variable_gives_the_value_that_its_cell_uses():
    class Doubled(nnx.Param):
        def get_value(self, **keywords):
            return 2 * super().get_value(**keywords)

    cell = nnx.SimpleCell(3, 5, recurrent_kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    cell.dense_h.kernel = Doubled(jnp.ones((5, 5)))
    np.testing.assert_array_equal(convert.rnn_from_flax(cell).w_hh, 2)


@pytest.mark.parametrize("pytree", [True, False])
def test_an_nnx_cell_with_parameters_of_its_own_is_refused(pytree):
    class Cell(nnx.SimpleCell, pytree=pytree):
        pass

    cell = Cell(3, 5, recurrent_kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert_close(convert.rnn_from_flax(cell).w_ih, cell.dense_i.kernel[...].T)
    cell.norm = nnx.LayerNorm(5, rngs=nnx.Rngs(0))
    cell.dense_i.lora = nnx.LoRAParam(jnp.ones((3, 1)))
    with refused("'norm.scale'", "'dense_i.lora'"):
        convert.rnn_from_flax(cell)


def test_a_linen_cell_with_variables_of_its_own_is_refused():
    class Cell(linen.GRUCell):
        @linen.compact
        def __call__(self, carry, x):
            x = linen.BatchNorm(use_running_average=True, name="norm")(x)
            return super().__call__(carry, x)

    with refused("'params.norm.scale'", "'batch_stats.norm.mean'"):
        convert.rnn_from_flax(Cell(5).bind(linen_variables(Cell(5))))
    with refused("'params.in.kernel'"):
        convert.rnn_from_flax(linen_variables(linen.MGUCell(5)))


def test_equinox_cells_as_saved(orbax):
    cell = filled(jax.eval_shape(lambda: eqx.nn.GRUCell(3, 5, key=KEY)))
    expected = cell(X[0, 1], cell(X[0, 0], jnp.zeros(5)))
    for saved in (orbax(cell), vars(cell), types.SimpleNamespace(**vars(cell))):
        assert_close(jco.gru(X, convert.rnn_from_equinox(saved))[0][0, 1], expected, 4e-5)


def test_what_equinoxs_cells_lack_is_refused():
    class Cell(eqx.nn.LSTMCell):
        peephole: jax.Array

        def __init__(self):
            super().__init__(3, 5, key=KEY)
            self.peephole = jnp.ones(5)

    cell = filled(jax.eval_shape(Cell))
    with refused("'peephole'"):
        convert.rnn_from_equinox(cell)
    with pytest.raises(ValueError, match="bias_n"):
        convert.rnn_from_equinox(
            dict(weight_ih=cell.weight_ih, weight_hh=cell.weight_hh, bias_n=np.ones(5))
        )


# Our own weights


def without_nones(tree, empty=None):
    """As writers that have no None leave it: dropped, or as an empty container."""
    if not isinstance(tree, dict):
        return empty if tree is None else tree
    return {k: w for k, v in tree.items() if (w := without_nones(v, empty)) is not None}


def test_our_restored_weights(orbax):
    options = dict(num_layers=2, bidirectional=True, use_bias=False)
    weights, layer = drawn(**options), jco.nnx.GRU(3, 5, rngs=nnx.Rngs(0), **options)
    expected, packed = jco.gru(X, weights), msgpack(weights)
    for saved in (orbax(weights), packed, without_nones(packed), without_nones(packed, {})):
        assert_same(jco.gru(X, saved), expected)
        assert_same(convert.rnn_to_torch(saved), convert.rnn_to_torch(weights))
        layer.load_weights(jax.tree.map(np.zeros_like, weights))
        layer.load_weights(saved)
        assert_same(layer.weights, weights)


def test_restored_layers_keep_their_order_and_their_gaps():
    weights = drawn("rnn", num_layers=12)
    weights[1] = weights[1]._replace(w_ih=None)
    saved = dict(sorted(without_nones(msgpack(weights)).items()))  # "10" comes before "2".
    assert_same(convert.rnn_to_torch(saved), convert.rnn_to_torch(weights))
    assert_same(convert.rnn_to_torch(saved["0"]), convert.rnn_to_torch(weights[:1]))


def test_the_restored_state_of_our_layers(orbax):
    options = dict(num_layers=2, use_bias=False, dropout_rate=0.1)
    layer, other = (
        jco.nnx.GRU(3, 5, rngs=nnx.Rngs(0), **options),
        jco.equinox.GRU(3, 5, key=KEY, **options),
    )
    for saved in (nnx.state(layer), orbax(nnx.state(layer))):
        assert_same(convert.rnn_to_torch(saved), convert.rnn_to_torch(layer.weights))
    assert_same(convert.rnn_to_torch(orbax(other)), convert.rnn_to_torch(other.weights))


@pytest.mark.parametrize(
    ("change", "name", "error"),
    [
        (lambda w: {"0": w["0"], "2": w["1"]}, "'2'", TypeError),
        (lambda w: w | {"head": w["1"]}, "'head'", TypeError),
        (lambda w: w | {"2": {}}, "mapping", TypeError),
        (lambda w: {"layers": w, "head": w["1"]}, "'head'", TypeError),
        (lambda w: w | {"1": w["1"] | {"scale": 0.1}}, "'scale'", ValueError),
        (lambda w: w | {"1": w["1"] | {"w_hh": None}}, "'w_ih'", ValueError),
    ],
)
def test_restored_weights_with_a_gap_or_an_extra_are_refused(change, name, error):
    with refused(name, error=error):
        jco.gru(X, change(msgpack(drawn(num_layers=2))))


@pytest.mark.parametrize(
    ("sizes", "limit"),
    [
        (dict(num_layers=10**9), "at most 4096"),
        (dict(hidden_size=10**5), "at most 2..35"),
        (dict(hidden_size=10**400), "at most 2..35"),
        (dict(input_size=10**12), "at most 2..35"),
        (dict(proj_size=10**12), "at most 2..35"),
        (dict(hidden_size=2048, num_layers=512, bidirectional=True), "at most 2..35"),
    ],
)
def test_init_rnn_states_its_limits(sizes, limit):
    with pytest.raises(ValueError, match=limit):
        jax.eval_shape(
            lambda: jco.init_rnn(KEY, "lstm", **dict(input_size=3, hidden_size=5) | sizes)
        )


# Every converter


def nested(entries):
    tree = {}
    for key, value in entries.items():
        outer, _, inner = key.partition(".")
        tree[outer] = tree.get(outer, {}) | {inner: value}
    return tree


# For each converter: a call on flat entries, the shapes of a full set, and entries that it lacks.
SOURCES = {
    "torch": (
        lambda entries: convert.rnn_from_torch({f"a.{k}": v for k, v in entries.items()}, "a"),
        dict(weight_ih_l0=(15, 3), weight_hh_l0=(15, 5), bias_ih_l0=(15,), bias_hh_l0=(15,))
        | dict(weight_ih_l1_v=(15, 5), weight_ih_l1_g=(15, 1), bias_ih_l1=(15,))
        | dict(weight_hh_l1_orig=(15, 5), weight_hh_l1_u=(15,), weight_hh_l1_v=(5,))
        | dict(bias_hh_l1_orig=(15,), bias_hh_l1_mask=(15,)),
        ["weight_ih_l1", "weight_hh_l1_mask", "weight_hh_l2", "bias_ih_l0_reverse", "weight_hr_l0"],
    ),
    "flax": (
        lambda entries: convert.rnn_from_flax(nested(entries)),
        {f"{side}{gate}.kernel": (5, 5) for side in "ih" for gate in "rzn"}
        | {f"{dense}.bias": (5,) for dense in ("ir", "iz", "in", "hn")},
        ["hr.bias", "in_.kernel", "i.kernel", "ii.kernel", "rngs.gain", "hn.value"],
    ),
    "equinox": (
        convert.rnn_from_equinox,
        dict(weight_ih=(15, 3), weight_hh=(15, 5), bias=(15,), bias_n=(5,)),
        ["bias_ih", "bias_hh", "weight_hr"],
    ),
    "ours": (
        convert.rnn_to_torch,
        dict(w_ih=(15, 5), w_hh=(15, 5), b_ih=(15,), b_hh=(15,)),
        ["w_hr", "bias"],
    ),
}


@pytest.mark.parametrize("dtype", ["int8", "bool", jnp.float8_e4m3fn])
@pytest.mark.parametrize("source", SOURCES)
def test_a_quantised_weight_is_refused(source, dtype):
    call, shapes, _ = SOURCES[source]
    entries = {name: normal(shape) for name, shape in shapes.items()}
    name = next(iter(entries))
    entries[name] = entries[name].astype(dtype)
    with refused(f"{name.replace('w_ih', 'weight_ih_l0')}' of {np.dtype(dtype)}"):
        call(entries)


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=30)
@given(data=st.data())
def test_a_converter_uses_every_entry_or_refuses(source, data):
    call, shapes, lacking = SOURCES[source]
    known = st.sampled_from(list(shapes))
    ends = st.sampled_from(["_scale", "_orig", "_mask", "_g", "_v", "_reverse", "0", ".value"])
    names = st.sampled_from(lacking) | st.builds(str.__add__, known, ends)
    extra = data.draw(st.dictionaries(names, known.map(shapes.get), max_size=2))
    dropped = data.draw(st.sets(known, max_size=2))
    shapes = {name: shape for name, shape in shapes.items() if name not in dropped} | extra
    entries = {name: normal(shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    try:
        result = np.concatenate(jax.tree.leaves(call(entries)), axis=None)
    except (TypeError, ValueError) as error:
        message = str(error)
    else:
        for name, value in entries.items():
            changed = jax.tree.leaves(call(entries | {name: value + 1}))
            assert not np.array_equal(np.concatenate(changed, axis=None), result), name
        return
    assert extra or dropped
    assert re.match(r"rnn_\w+: .+\. [A-Z].+\.$", message)
