"""The handler on a GPU: threads, CUDA graphs, caches and failures."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import TOLERANCES, assert_close, normal, run_python, value_and_pullback
from support.rows import BY_NAME
from support.rows.band import join

import jax_cudnn_ops as jco
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.runtime import library, program
from jax_cudnn_ops.runtime.graph import Graph
from jax_cudnn_ops.runtime.program import Step, View

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cudnn", "uncached")]

# Between them they use every routine of the handler.
ROUTINES = [
    ("band_bias-relu", "float32"),
    ("band_mean-odd", "bfloat16"),
    ("band_concat-odd-cut", "bfloat16"),
    ("band_select", "float32"),
    ("reduce-max", "float32"),
    ("space_to_depth", "float16"),
    ("band_bias-silu-first", "float64"),
    ("band_select-odd", "float64"),
    ("ctc_loss-blank_2", "float32"),
    ("lstm-ragged", "float32"),
    ("gru", "bfloat16"),
    ("lstm-ragged-native", "bfloat16"),
    ("group_norm-native", "float32"),
]
LAYERS = [
    ("conv", "float32"),
    ("conv-residual-relu", "bfloat16"),
    ("conv_transpose-3d", "float16"),
    ("im2col", "float32"),
    ("max_pool", "bfloat16"),
    ("avg_pool", "float32"),
    ("batch_norm-residual-relu", "bfloat16"),
    ("layer_norm-odd", "float32"),
    ("rms_norm", "float16"),
    ("group_norm", "float32"),
    ("local_response_norm", "float32"),
    ("divisive_norm", "float32"),
    ("softmax", "bfloat16"),
    ("dropout", "float32"),
    ("affine_grid", "float32"),
    ("grid_sample", "float32"),
    ("batch_norm-residual-relu-native", "bfloat16"),
    ("max_pool-native", "bfloat16"),
    ("avg_pool-native", "float16"),
    ("grid_sample-native", "float32"),
    ("grid_sample-volume", "float32"),
    ("batch_norm-mask-native", "float32"),
    ("adaptive_max_pool", "bfloat16"),
    ("conv-depthwise-silu", "bfloat16"),
    ("conv_transpose-depthwise", "float32"),
    ("resize", "bfloat16"),
    ("ctc_loss-blank_2-native", "float32"),
    ("ctc_align", "float32"),
    ("transducer_loss", "float32"),
    ("quantized_conv", "float32"),
    ("quantized_conv-native", "float32"),
]
CAPTURE_EVERYTHING = {"xla_gpu_graph_min_graph_size": 1}


def check_repeatedly(name, dtype, repeats, **compiler_options):
    row = BY_NAME[name]
    with jax.enable_x64(dtype == "float64"), jco.options(implementation=row.backend):
        step = jax.jit(partial(value_and_pullback, row.call), compiler_options=compiler_options)
        for seed in range(repeats):
            inputs = row.inputs(dtype, seed)
            expected = row.value(*inputs)
            y, _ = jax.block_until_ready(step(inputs, normal(expected.shape, dtype)))
            assert_close(y, expected, row.slack * TOLERANCES[dtype])


@pytest.mark.parametrize(("name", "dtype"), ROUTINES + LAYERS)
def test_inside_cuda_graphs(name, dtype):
    check_repeatedly(name, dtype, 5, **CAPTURE_EVERYTHING)


def test_calls_are_captured(tmp_path):
    options = dict(CAPTURE_EVERYTHING, xla_dump_to=str(tmp_path))
    jax.jit(jco.band_mean, compiler_options=options)(normal((2, 3, 8)))
    (thunks,) = (path.read_text() for path in tmp_path.glob("*thunk_sequence_after*"))
    assert 0 <= thunks.find("kCommandBuffer") < thunks.find("kCustomCall")


@pytest.mark.parametrize("compiler_options", [{}, CAPTURE_EVERYTHING], ids=["plain", "captured"])
@pytest.mark.long
def test_eight_threads_with_their_own_ops(compiler_options):
    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(check_repeatedly, *case, 200, **compiler_options) for case in ROUTINES]
    assert [job.result() for job in jobs] == [None] * len(ROUTINES)


def test_eight_threads_with_one_executable():
    @jax.jit
    def f(x):
        with jco.options(implementation="cudnn"):
            return jco.band_mean(join(jco.square(x), jco.band_bias(x, x[0, 0])))

    def work(seed):
        x = normal((4, 64, 16), seed=seed)
        assert_close(f(x), np.concatenate([x * x, x + x[0, 0]], -1).mean(1))

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(1600)))) == 1600


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recurrent_layer_is_replayed_on_new_data(dtype):
    row, count = BY_NAME["lstm-ragged"], library.module().replays
    step, before = jax.jit(partial(value_and_pullback, row.call)), count()
    cotangent = normal(row.value(*row.inputs()).shape, dtype)
    for inputs in [row.inputs(dtype, seed) for seed in (0, 1)] * 10:
        y, gradients = jax.device_get(step(inputs, cotangent))
        expected = [row.value(*inputs), row.gradients(inputs, cotangent)]
        assert_close([y, gradients], expected, row.slack * TOLERANCES[dtype])
    assert count() >= before + 10


def test_a_plan_is_built_once():
    x, count = normal((3, 11, 40)), library.module().plans_built
    before = count()
    jax.jit(lambda x: jco.square(x))(x).block_until_ready()
    assert count() == before + 1
    jax.jit(lambda x: jco.square(x + 1))(x).block_until_ready()
    assert count() == before + 1


@pytest.mark.parametrize("options", [dict(workspace_limit=0), dict(deterministic=True)], ids=str)
def test_options_leave_a_plan(options):
    x = normal((8, 1024, 64))
    with jco.options(**options):
        means = [np.asarray(jco.band_mean(jco.square(x))) for _ in range(3)]
        assert_close(jco.reduce(x, "max"), x.max())
    assert_close(means[0], (x * x).mean(1))
    assert len({mean.tobytes() for mean in means}) == 1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((64, 784, 256), 1),
        ((50_021, 200), 0),
        ((16, 600_011), 1),
        ((8192, 1100), 1),
        ((70_000, 16, 8), 1),
    ],
    ids=str,
)
def test_large_sums_never_use_tf32(shape, axis):
    """These sizes take a product with ones. TF32 would be off by 2e-4."""
    x = normal(shape)
    f = jax.jit(partial(jco.reduce, op="mean", axis=axis), compiler_options=CAPTURE_EVERYTHING)
    assert "matmul" in f.lower(x).as_text()
    assert_close(f(x), x.mean(axis, np.float64))


def test_a_plan_in_tf32_is_refused():
    """With no workspace, cuDNN has only tensor-core plans."""
    graph = Graph(View.packed(0, (1, 64, 64)), View.packed(1, (1, 64, 64)))
    product, result = graph.inputs[0] @ graph.inputs[1], View.packed(2, (1, 64, 64))
    buffers = [(np.dtype("float32"), 4096)] * 3 + [(np.dtype("uint8"), 0)]
    steps = graph.store(product, result, Options(), exact=True)
    assert "TF32" in library.refusal(program.encode(steps, buffers, 1))


def test_a_cudnn_failure_is_an_exception_and_the_process_goes_on():
    mismatched = Step("transform", [View.packed(0, (1, 1, 2, 4)), View.packed(1, (1, 1, 4, 2))])
    buffers = [(np.dtype("float32"), 8)] * 2 + [(np.dtype("uint8"), 0)]
    types = [jax.ShapeDtypeStruct((1, size), dtype) for dtype, size in buffers[1:]]
    call = partial(
        jax.ffi.ffi_call(library.TENSOR_TARGET, types),
        program=program.encode([mismatched], buffers, 1),
    )
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"cudnnTransformTensor .* CUDNN_STATUS_BAD"
    ):
        jax.block_until_ready(call(jnp.ones((1, 8))))
    with pytest.raises(jax.errors.JaxRuntimeError, match="a buffer has another size"):
        jax.block_until_ready(call(jnp.ones((1, 7))))
    assert_close(jco.square(np.full(8, 3.0)), np.full(8, 9))


@pytest.mark.long
def test_persistent_compilation_cache(tmp_path):
    code = """
        import json, jax, numpy as np, jax_cudnn_ops as jco
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append("_hits" in event))
        f = jax.jit(lambda x: jco.band_mean(x, implementation="cudnn"))
        y = f(np.full((2, 3, 8), 5, np.float32))
        print(json.dumps([float(np.asarray(y).sum()), any(hits)]))
    """
    environment = dict(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    runs = [json.loads(run_python(code, tmp_path, **environment)) for _ in range(2)]
    assert runs == [[80, False], [80, True]]


@pytest.mark.long
def test_compiles_for_four_gpus_without_gathering(tmp_path):
    code = """
        import jax, jax_cudnn_ops as jco
        from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_mock_gpu_topology", "1x4x1")

        def loss(bias, x):
            y = jco.conv(x, jax.numpy.tile(bias, (3, 8, 1)), bias, activation="relu")
            y = jco.layer_norm(jco.batch_norm(y, bias)[0], bias)
            y = jco.band_bias(y, bias, activation="relu", implementation="cudnn")
            y, _ = jco.gru(y, jco.RNNWeights(None, jax.numpy.tile(bias, (24, 1))))
            y = jco.group_norm(jco.avg_pool(jco.max_pool(y, (1,)), (1,)), 2, bias)
            ones = jax.numpy.ones_like(x[:, 0, :2], int)
            losses = jco.ctc_loss(y, 0 * x[..., 0], ones, 0 * ones)
            return jco.band_mean(jco.band_concat([x, y])).sum() + losses.sum()

        for kind in (AxisType.Auto, AxisType.Explicit):
            mesh = Mesh(jax.devices(), ("data",), axis_types=(kind,))
            bias = jax.ShapeDtypeStruct((8,), "float32", sharding=NamedSharding(mesh, P()))
            x = jax.ShapeDtypeStruct((8, 4, 8), "float32", sharding=NamedSharding(mesh, P("data")))
            text = jax.jit(jax.value_and_grad(loss)).lower(bias, x).compile().as_text()
            calls = all(f"jax_cudnn_ops_{backend}" in text for backend in ("cudnn", "native"))
            print(calls, "all-reduce" in text, "all-gather" in text)
    """
    flags = f"--xla_gpu_shard_autotuning=false {os.environ['XLA_FLAGS']}"
    assert run_python(code, tmp_path, XLA_FLAGS=flags).splitlines() == ["True True False"] * 2
