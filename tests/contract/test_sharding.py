"""Each op on a mesh of CPUs: values by emulation, partitioning on real custom calls."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulator
from support.harness import assert_close, normal, targets, value_and_pullback
from support.rows import BY_NAME, TRANSFORMED

import jax_cudnn_ops as jco

pytestmark = [pytest.mark.by_family, pytest.mark.cpu, pytest.mark.usefixtures("cudnn")]
mesh_kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))


def batch_specs(row):
    return tuple(P("data") if shape[:1] == row.shapes[0][:1] else P() for shape in row.shapes)


def check_sharded(row, f, mesh, *, placed=True):
    inputs = row.inputs()
    expected = row.value(*inputs)
    arguments = (inputs, normal(expected.shape))
    batch = NamedSharding(mesh, P("data"))
    shardings = ([NamedSharding(mesh, spec) for spec in batch_specs(row)], batch)
    step = jax.jit(partial(value_and_pullback, f), in_shardings=shardings)
    given = jax.device_put(arguments, shardings) if placed else arguments

    y, gradients = step(*given)
    assert_close(y, expected)
    assert_close(gradients, row.gradients(*arguments))
    with emulator.mode("compile"):
        compiled = step.lower(*given).compile()
    text = compiled.as_text()
    assert len(targets(text)) >= row.calls[0]
    assert "all-gather" not in text
    assert ("all-reduce" in text) == (P() in batch_specs(row))
    assert compiled.output_shardings[0].is_equivalent_to(batch, y.ndim)


@mesh_kinds
@pytest.mark.parametrize("row", TRANSFORMED, ids=str)
def test_sharded_jit(row, kind, backend):
    check_sharded(row, row.call, make_mesh(kind))


# A batch norm without axis_name is another function on each shard.
@pytest.mark.parametrize("row", [r for r in TRANSFORMED if "batch_norm" not in r.name], ids=str)
def test_shard_map(row, backend):
    mesh = make_mesh(AxisType.Explicit)
    f = jax.shard_map(row.call, mesh=mesh, in_specs=batch_specs(row), out_specs=P("data"))
    check_sharded(row, f, mesh)


def test_shard_map_over_some_axes():
    row, mesh = BY_NAME["band_bias-relu"], make_mesh(AxisType.Auto)
    specs = dict(in_specs=batch_specs(row), out_specs=P("data"), axis_names={"data"})
    check_sharded(row, jax.shard_map(row.call, mesh=mesh, **specs), mesh)


def test_traced_scalars_on_an_explicit_mesh():
    def f(x, c):
        with jco.options(implementation="auto"):
            x = jco.layer_norm(jco.dropout(jax.random.key(0), x, c), epsilon=c)
            return jco.divisive_norm(jco.local_response_norm(x, 3, alpha=c), 2, k=c)

    inputs = normal((4, 3, 8)), np.float32(0.25)
    expected = jax.jit(f)(*inputs)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        actual = jax.jit(f)(*jax.device_put(inputs, (P("data"), P())))
    assert_close(actual, expected)


@pytest.mark.costly
@pytest.mark.parametrize("row", TRANSFORMED, ids=str)
def test_unplaced_inputs(row, backend):
    """The mesh then shows only when the program is lowered."""
    check_sharded(row, row.call, make_mesh(AxisType.Auto), placed=False)


@mesh_kinds
@pytest.mark.parametrize("name", ["band_bias-relu", "band_concat", "band_mean"])
def test_under_set_mesh(name, kind):
    with jax.set_mesh(mesh := make_mesh(kind)):
        check_sharded(BY_NAME[name], BY_NAME[name].call, mesh)


@mesh_kinds
def test_vmap_over_the_sharded_axis(kind):
    row = BY_NAME["band_bias-relu"]
    check_sharded(row, jax.vmap(row.call, (0, None)), make_mesh(kind))


@mesh_kinds
def test_vmap_of_an_unbatched_layer(kind):
    row = BY_NAME["gru"]
    f = jax.vmap(lambda x, weights, state: row.call(x[None], weights, state[None])[0], (0, None, 0))
    check_sharded(row, f, make_mesh(kind))


@mesh_kinds
@pytest.mark.parametrize("implementation", ["xla", "auto", "cudnn"], indirect=True)
@pytest.mark.parametrize(
    ("batch", "spec"), [(7, P()), (6, P("data")), (8, P(("data", "model"))), (8, P(None, "model"))]
)
def test_other_shardings(batch, spec, kind, implementation):
    x, bias = normal((batch, 4, 8)), normal(8)
    mesh = make_mesh(kind)
    placed = jax.device_put((x, bias), (NamedSharding(mesh, spec), NamedSharding(mesh, P())))

    def loss(x, bias):
        return jco.reduce(jco.square(jco.band_bias(x, bias)), "sum")

    for f in (jax.value_and_grad(loss, (0, 1)), jax.jit(jax.value_and_grad(loss, (0, 1)))):
        with jax.set_mesh(mesh):
            value, gradients = f(*placed)
        assert_close(value, np.sum((x + bias) ** 2))
        assert_close(gradients, [2 * (x + bias), 2 * np.sum(x + bias, (0, 1))])
