"""Weights from PyTorch, Flax and Equinox give those libraries' results."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support.harness import assert_close, normal, run_python

import jax_cudnn_ops as jco
from jax_cudnn_ops import convert

pytestmark = pytest.mark.usefixtures("without_tf32", "cudnn")
X = normal((2, 6, 3))
FLAX_CELLS = [
    ("LSTMCell", jco.lstm),
    ("OptimizedLSTMCell", jco.lstm),
    ("GRUCell", jco.gru),
    ("SimpleCell", jco.rnn),
]


def randomised(tree):
    """Flax starts its biases at zero, which would hide their order."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jnp.asarray(normal(w.shape, seed=i) / 2) for i, w in enumerate(leaves)
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", dict(num_layers=2, bidirectional=True)),
        ("LSTM", dict(proj_size=8, bias=False)),
        ("GRU", dict(num_layers=2)),
        ("RNN", dict(bidirectional=True)),
    ],
    ids=str,
)
def test_pytorchs_packed_results_and_gradients(name, options, torch):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {"rnn": getattr(torch.nn, name)(32, 12, batch_first=True, **options)}
    )
    x, lengths, packing = normal((4, 16, 32)), [16, 12, 8, 4], torch.nn.utils.rnn
    packed, state = model["rnn"](packing.pack_padded_sequence(torch.from_numpy(x), lengths, True))
    expected = [
        packing.pad_packed_sequence(packed, True)[0],
        *(state if name == "LSTM" else [state]),
    ]
    sum((y**2).sum() for y in expected).backward()

    def loss(weights):
        results = jax.tree.leaves(getattr(jco, name.lower())(x, weights, lengths=lengths))
        return sum((y**2).sum() for y in results), results

    weights = convert.rnn_from_torch(model.state_dict(), "rnn.")
    gradients, results = jax.jit(jax.grad(loss, has_aux=True))(weights)
    assert_close(results, [y.detach().numpy() for y in expected], 4e-5)
    gradients = convert.rnn_to_torch(gradients)
    assert list(gradients) == list(model["rnn"].state_dict())
    assert_close(list(gradients.values()), [w.grad.numpy() for w in model.parameters()], 4e-5)


def test_to_pytorch_fills_in_what_is_missing(torch):
    (layer,) = jco.init_rnn(jax.random.key(0), "gru", 3, 3, dtype=jnp.bfloat16)
    weights, module = [layer._replace(w_ih=None, b_ih=None)], torch.nn.GRU(3, 3, batch_first=True)
    module.load_state_dict(
        {k: torch.from_numpy(v) for k, v in convert.rnn_to_torch(weights).items()}
    )
    assert_close(jco.gru(X, weights)[0], module(torch.from_numpy(X))[0].detach().numpy(), 4e-5)
    (back,) = convert.rnn_from_torch(module.bfloat16().state_dict())
    np.testing.assert_array_equal(back.w_hh, layer.w_hh, strict=True)


@pytest.mark.parametrize(("name", "op"), FLAX_CELLS)
def test_flax_nnx(name, op):
    cell = getattr(nnx, name)(3, 5, rngs=nnx.Rngs(0))
    nnx.update(cell, randomised(nnx.state(cell, nnx.Param)))
    assert_close(op(X, [convert.rnn_from_flax(cell)])[0], nnx.RNN(cell)(X), 4e-5)


@pytest.mark.parametrize(("name", "op"), FLAX_CELLS)
def test_flax_linen(name, op):
    cell = getattr(linen, name)(5)
    variables = randomised(jax.eval_shape(linen.RNN(cell).init, jax.random.key(0), X))
    parameters = variables["params"]["cell"]
    weights = convert.rnn_from_flax(parameters)
    assert_close(op(X, weights)[0], linen.RNN(cell).apply(variables, X), 4e-5)
    bound = convert.rnn_from_flax(cell.bind({"params": parameters}))
    assert_close(jax.tree.leaves(bound), jax.tree.leaves(weights))


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_equinox(name, use_bias):
    cell = getattr(eqx.nn, name)(3, 5, use_bias, key=jax.random.key(0))
    op, state = (jco.lstm, (jnp.zeros(5),) * 2) if name == "LSTMCell" else (jco.gru, jnp.zeros(5))
    state, _ = jax.lax.scan(lambda state, x: (cell(x, state), None), state, X[0])
    _, last = op(X[0], [convert.rnn_from_equinox(cell)])
    assert_close([s[0] for s in jax.tree.leaves(last)], jax.tree.leaves(state), 4e-5)


def saved(**changes):
    weights = jco.init_rnn(jax.random.key(0), "lstm", 3, 5, num_layers=2, bidirectional=True)
    entries = convert.rnn_to_torch(weights) | changes
    return {f"a.{name}": value for name, value in entries.items() if value is not None}


DENSE = {"kernel": np.ones((3, 3))}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert.rnn_from_torch(saved()), r"'weight_ih_l0'.*\['a\.'\]"),
        (
            lambda: convert.rnn_from_torch(saved(bias_hh_l1_reverse=None), "a."),
            "'a.bias_hh_l1_reverse'",
        ),
        (
            lambda: convert.rnn_from_torch(saved(weight_ih_l1=np.ones((20, 5))), "a"),
            r"'a.weight_ih_l1' must have shape \(20, 10\), got \(20, 5\)",
        ),
        (lambda: convert.rnn_from_torch(saved(weight_hh_l0=np.ones(5)), "a."), "'a.weight_hh_l0'"),
        (
            lambda: convert.rnn_from_flax(dict.fromkeys(["ir", "iz", "in", "hr", "hz"], DENSE)),
            "hn.kernel",
        ),
        (
            lambda: convert.rnn_from_flax({"i": DENSE | {"bias": np.ones(2)}, "h": DENSE}),
            r"i.bias must have shape \(3,\)",
        ),
        (
            lambda: convert.rnn_from_flax(nnx.SimpleCell(3, 3, residual=True, rngs=nnx.Rngs(0))),
            "residual",
        ),
        (
            lambda: convert.rnn_from_flax(nnx.GRUCell(3, 3, gate_fn=jnp.sin, rngs=nnx.Rngs(0))),
            "gate_fn",
        ),
        (lambda: convert.rnn_from_equinox(eqx.nn.Identity()), "weight_ih"),
        (
            lambda: convert.rnn_from_equinox(
                dict(weight_ih=np.ones((9, 2)), weight_hh=np.ones((9, 3)), bias=np.ones(3))
            ),
            r"bias must have shape \(9,\)",
        ),
    ],
)
def test_a_missing_or_misshapen_entry_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_no_framework_is_imported(tmp_path):
    code = "import sys, jax_cudnn_ops.convert; print({'torch', 'flax', 'equinox'} & {*sys.modules})"
    assert run_python(code, tmp_path) == "set()\n"
