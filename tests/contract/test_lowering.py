"""Which custom calls a CUDA lowering holds, and what survives export. Needs no GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import emulator
from support.harness import (
    assert_close,
    attend,
    lower_for_cuda,
    normal,
    targets,
    value_and_pullback,
)
from support.rows import ON_EACH_BACKEND, TRANSFORMED
from support.rows.band import join

import jax_cudnn_ops as jco


def count_calls(f, inputs):
    """Custom calls in the forward pass, and in a program that returns only the gradients."""
    y = jax.eval_shape(f, *inputs)
    backward = lower_for_cuda(lambda xs, dy: value_and_pullback(f, xs, dy)[1], inputs, y)
    return len(targets(lower_for_cuda(f, *inputs))), len(targets(backward))


@pytest.mark.cpu
@pytest.mark.parametrize("row", ON_EACH_BACKEND, ids=str)
def test_custom_calls(row):
    with jco.options(implementation=row.backend):
        assert count_calls(row.call, row.inputs()) == row.calls
    with jco.options(implementation="xla"):
        assert count_calls(row.call, row.inputs()) == (0, 0)
        assert "jax_cudnn_ops" not in str(jax.make_jaxpr(row.call)(*row.inputs()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(2, 8), (1, 3, 24), (3, 7, 7, 16), (64, 56, 56, 256)])
def test_band_ops_on_cudnn(shape, dtype, cudnn):
    x, bias = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], dtype)
    assert count_calls(jco.band_bias, [x, bias]) == (1, 1)
    assert count_calls(partial(jco.band_bias, activation="gelu"), [x, bias]) == (1, 2)
    assert count_calls(jco.item_mean, [x]) == (1, 0)
    assert count_calls(jco.band_mean, [x]) == (len(shape) > 2, 0)
    assert count_calls(join, [x, x]) == (1, 2)
    assert count_calls(partial(jco.band_select, start=1, stop=6), [x]) == (1, 1)


def test_float64_takes_the_legacy_routines():
    with jax.enable_x64(), jco.options(implementation="cudnn"):
        x = jax.ShapeDtypeStruct((2, 3, 8), "float64")
        text = lower_for_cuda(lambda x: jco.band_mean(join(x, jco.square(x))), x)
    assert targets(text) == ["cudnn_tensor_v1"] * 3


@pytest.mark.parametrize(
    ("dtype", "options", "workspace"),
    [("bfloat16", {}, 0), ("float32", {}, 2**25 + 256), ("float32", {"workspace_limit": 2**25}, 0)],
)
def test_workspace_is_capped(dtype, options, workspace, attach, cudnn):
    attach()
    with jco.options(**options):
        text = lower_for_cuda(
            lambda x: jco.band_mean(x), jax.ShapeDtypeStruct((64, 56, 56, 256), dtype)
        )
    assert int(text.split("xui8>")[0].rsplit("x", 1)[1]) == workspace


@pytest.mark.by_family
@pytest.mark.parametrize("row", TRANSFORMED, ids=str)
def test_export_round_trip(row):
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    inputs = row.inputs()
    export = partial(jax.export.export, jax.jit(row.call), disabled_checks=jco.EXPORT_CHECKS)
    with jco.options(implementation=row.backend):
        for_gpu = export(platforms=["cuda"])(*inputs)
    assert len(targets(for_gpu.mlir_module())) == row.calls[0]
    exported = for_gpu if platform == "cuda" else export(platforms=["cpu", "cuda"])(*inputs)
    assert_close(jax.jit(exported.call)(*inputs), row.value(*inputs))


def test_export_serialises_with_its_gradient():
    pytest.importorskip("flatbuffers")
    row = TRANSFORMED[0]
    export = jax.export.export(
        jax.jit(row.call), platforms=["cpu", "cuda"], disabled_checks=jco.EXPORT_CHECKS
    )
    restored = jax.export.deserialize(export(*row.inputs()).serialize(vjp_order=1))
    cotangent = row.inputs(seed=1)[0]
    _, gradients = value_and_pullback(restored.call, row.inputs(), cotangent)
    assert_close(gradients, row.gradients(row.inputs(), cotangent))


@pytest.mark.cpu
@pytest.mark.by_family
@pytest.mark.parametrize("row", [row for row in TRANSFORMED if row.backend == "cudnn"], ids=str)
def test_symbolic_batch_takes_the_reference(row):
    (batch,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct((batch, *shape[1:]) if shape[:1] == (4,) else shape, "float32")
        for shape in row.shapes
    ]
    exported = jax.export.export(jax.jit(row.call), platforms=["cpu", "cuda"])(*types)
    assert not targets(exported.mlir_module())
    assert_close(jax.jit(exported.call)(*row.inputs()), row.value(*row.inputs()))


@pytest.mark.cpu
@pytest.mark.by_family
@pytest.mark.parametrize("row", TRANSFORMED, ids=str)
def test_a_mapped_axis_may_be_symbolic(row):
    inputs, (count,) = row.inputs(), jax.export.symbolic_shape("count")
    # JAX refuses a symbolic number of groups, which a mapped float kernel would make.
    shared = 1 if row.name.startswith("conv") else None
    axes = tuple(None if i == shared else 0 for i in range(len(inputs)))
    pairs = list(zip(inputs, axes, strict=True))
    types = [x if a is None else jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x, a in pairs]
    batch = [x if a is None else np.stack([x, x]) for x, a in pairs]
    mapped = jax.vmap(row.call, axes)

    def step(*inputs):
        return value_and_pullback(mapped, inputs, mapped(*inputs))

    exported = jax.export.export(jax.jit(step), platforms=["cpu", "cuda"])(*types)
    y, gradients = jax.jit(exported.call)(*batch)
    assert_close(y[1], row.value(*inputs))
    assert_close(gradients, jax.jit(step)(*batch)[1])


@pytest.mark.cpu
def test_symbolic_image_sizes():
    def f(x):
        y = jco.max_pool(jco.conv(x, np.ones((3, 3, 2, 2), "f"), strides=2), (2, 2), 2, "SAME")
        y = jco.grid_sample(y, jco.affine_grid(np.eye(2, 3, dtype="f")[None] / 2, x.shape[1:3]))
        return jco.avg_pool(y, (3, 3), 2, "SAME", False), jco.avg_pool(x, x.shape[1:3])

    shape, x = jax.export.symbolic_shape("1, h, w, 2"), normal((1, 7, 10, 2))
    exported = jax.export.export(jax.jit(f))(jax.ShapeDtypeStruct(shape, "f"))
    assert_close(jax.jit(exported.call)(x), jax.jit(f)(x))


def test_cudnn_refuses_other_platforms():
    traced = jax.jit(partial(jco.square, implementation="cudnn")).trace(jnp.ones(8))
    with emulator.mode(None), pytest.raises(jco.UnsupportedError, match="NVIDIA GPU, not cpu"):
        traced.lower(lowering_platforms=("cpu",))


def test_auto_falls_back_where_cudnn_has_no_plan(monkeypatch):
    monkeypatch.setattr("jax_cudnn_ops.runtime.library.refusal", lambda program: "no engine")
    x = jnp.ones((2, 3, 8))
    assert not targets(lower_for_cuda(lambda x: attend(x), x))
    (decision,) = jco.explain(attend, x)
    assert (decision.implementation, "no engine" in decision.reason) == ("xla", True)
    with pytest.raises(jco.UnsupportedError, match="no engine"):
        lower_for_cuda(partial(jco.band_mean, implementation="cudnn"), x)


def test_past_the_size_limit():
    divisible = jax.ShapeDtypeStruct((2**16, 2**8, 2**8), "bfloat16")
    prime = jax.ShapeDtypeStruct((536870923, 8), "bfloat16")
    select = partial(jco.band_select, start=0, stop=4)
    assert len(targets(lower_for_cuda(partial(select, implementation="cudnn"), divisible))) == 1
    assert not targets(lower_for_cuda(select, prime))
    with pytest.raises(jco.UnsupportedError, match=r"under 2\^31 elements"):
        jax.eval_shape(partial(select, implementation="cudnn"), prime)
