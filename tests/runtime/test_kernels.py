"""What holds for all our own kernels. Each op's own tests are in its file."""

import ctypes
import functools
import importlib.metadata
import pathlib
from functools import partial

import jax
import numpy as np
import pytest
from contract.test_values import check_row
from support.harness import (
    assert_close,
    launches,
    lower_for_cuda,
    normal,
    targets,
    training_step,
    value_and_pullback,
)
from support.rows import BY_NAME, NATIVE

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import kernels

FAMILIES = ["lstm-ragged", "max_pool", "avg_pool", "group_norm", "grid_sample"]
each_family = pytest.mark.parametrize(
    "row", [BY_NAME[f"{name}-native"] for name in FAMILIES], ids=str
)


def layer(size, dtype):
    weights = jax.eval_shape(lambda: jco.init_rnn(jax.random.key(0), "lstm", 8, size, dtype=dtype))
    return lambda x, w: jco.lstm(x, w)[0], jax.ShapeDtypeStruct((32, 4, 8), dtype), weights


@functools.cache
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("NVRTC is not installed")
    paths = {
        file.name.split(".")[0]: str(file.locate()) for file in files if ".alt" not in file.name
    }
    ctypes.CDLL(paths["libnvrtc-builtins"])
    return ctypes.CDLL(paths["libnvrtc"])


def compile_with_nvrtc(source, architecture):
    """Returns the assembler's report."""
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    flags = f"-arch=sm_{architecture} -default-device --ptxas-options=-v".encode().split()
    assert not library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, 0, 0)
    failed = library.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*flags))
    assert not library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    assert not library.nvrtcGetProgramLog(program, log)
    assert not library.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log.value.decode()
    return log.value.decode()


@pytest.mark.cpu
@pytest.mark.costly
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        *(
            (sm, dtype)
            for sm in (80, 90)
            for dtype in ("bfloat16", "float16", "float32", "float64")
        ),
        (75, "bfloat16"),
    ],
    indirect=["dtype"],
)
def test_every_kernel_compiles(architecture, dtype, native):
    shared = [*FAMILIES, "gru", "batch_norm-residual-relu", "conv-depthwise", "ctc_loss-blank_2"]
    own = ["transducer_loss", "ctc_greedy_decode", "resize"]
    rows = [BY_NAME[name] for name in [*(f"{name}-native" for name in shared), *own]]
    texts = [training_step(row.call, *row.inputs(dtype)) for row in rows]
    texts.append(training_step(*layer(32, dtype)))  # At default precision.
    with jco.options(implementation="cudnn"):
        texts.append(
            lower_for_cuda(BY_NAME["ctc_loss-blank_0"].call, *BY_NAME["ctc_loss-blank_0"].inputs())
        )
        stem = partial(jco.conv, strides=2), normal((1, 8, 8, 3), "e"), normal((7, 7, 3, 8), "e")
        texts.append(lower_for_cuda(*stem))
        texts.append(lower_for_cuda(jco.layer_norm, normal((4, 8))))
        attention = partial(jco.dot_product_attention, key_value_seq_lengths=[2])
        texts.append(training_step(attention, *normal((3, 1, 4, 2, 8), "e"), normal((4, 4))))
    names = {file.stem for file in pathlib.Path(jco.__file__).parent.rglob("*.cu")}
    if narrow := {80: "int8", 90: "float8_e4m3fn"}.get(architecture):
        x, w = np.ones((1, 4, 16), narrow), np.ones((3, 16, 16), narrow)
        texts.append(lower_for_cuda(partial(jco.quantized_conv, residual=x, dtype=narrow), x, w))
        texts.append(lower_for_cuda(partial(jco.quantized_conv, dtype=dtype), x, w))
    else:
        names.remove("quantized_conv")
    found = [launch for text in texts for launch in launches(text)]
    assert {launch["name"] for launch in found} == names
    for launch in found:
        report = compile_with_nvrtc(launch["source"], architecture)
        assert f"entry function '{launch['entry']}'" in report
        assert "registers" in report


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("file", "word"),
    [
        ("ops/pooling/pool_forward.cu", "__launch_bounds__"),
        ("ops/pooling/pool.cuh", "constexpr"),  # After the constants.
        ("runtime/common.cuh", "struct"),  # After a header of its own.
    ],
)
def test_a_compile_error_names_the_file_and_the_line(file, word, native):
    (launch,) = launches(lower_for_cuda(partial(jco.max_pool, window_shape=(2,)), normal((4, 8))))
    lines = (pathlib.Path(jco.__file__).parent / file).read_text().splitlines()
    number, line = [(i, x) for i, x in enumerate(lines, 1) if word in x and "//" not in x][-1]
    assert launch["source"].count(line.strip()) == 1
    broken = launch["source"].replace(line.strip(), f"@ {line}")
    with pytest.raises(AssertionError, match=rf"jax_cudnn_ops/{file}\({number}\): error"):
        compile_with_nvrtc(broken, 80)


@pytest.mark.gpu
def test_a_profile_shows_each_kernel_by_name(native, tmp_path):
    step = jax.jit(jax.grad(lambda x: jco.max_pool(x, (2,)).sum()))
    with jax.profiler.trace(tmp_path):
        step(normal((4, 8))).block_until_ready()
    (profile,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(profile)).planes
    names = {e.name for p in planes if "GPU" in p.name for line in p.lines for e in line.events}
    assert {"pool_forward", "pool_backward"} <= names


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("architecture", "size", "dtype", "cluster"),
    [(80, 128, "bfloat16", 1), (90, 256, "float32", 8), (90, 512, "bfloat16", 16)],
)
def test_recurrent_weights_stay_in_registers(architecture, size, dtype, cluster, native):
    forward, backward = launches(training_step(*layer(size, dtype)))
    for launch in (forward, backward):
        assert launch["cluster"] == cluster
        assert " 0 bytes stack frame" in compile_with_nvrtc(launch["source"], architecture)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("capability", "taken"),
    [
        (None, ["native", "xla"]),
        (7.5, ["xla", "xla"]),
        (8.0, ["native", "native"]),
        (9.0, ["native", "native"]),
    ],
)
def test_each_gpu_has_a_backend(capability, taken, attach):
    if capability:
        attach(compute_capability=capability)
    layers = [layer(size, "bfloat16") for size in (128, 256)]
    assert [jco.explain(*each)[0].implementation for each in layers] == taken
    with (
        jco.options(implementation="native", compute_capability=(8, 0)),
        pytest.raises(jco.UnsupportedError, match="do not fit on every GPU"),
    ):
        training_step(*layers[1])


@pytest.mark.parametrize(
    "row", [r for r in NATIVE if not r.name.startswith(("resize", "ctc_greedy"))], ids=str
)
def test_auto_takes_the_kernels(row):
    """The rules for the rows left out do not go by size, so they are not lifted."""
    found = targets(training_step(row.call, *row.inputs("float32")))
    assert set(found) == {"native_kernel_v1"}
    assert len(found) >= row.calls[1]
    with jco.options(implementation="native"):
        assert found == targets(training_step(row.call, *row.inputs("float32")))


@pytest.mark.parametrize(
    "row", [r for r in NATIVE if "pool" in r.name or "grid" in r.name], ids=str
)
def test_64_bit_indices(row, backend, monkeypatch):
    monkeypatch.setattr(kernels, "_NARROW_INDICES", 0)
    jax.clear_caches()
    assert "using Index = long long" in training_step(row.call, *row.inputs())
    check_row(row, "float32")
    jax.clear_caches()


@each_family
def test_gradients_of_each_example(row, backend):
    """Each example is a group of one launch."""
    inputs = row.inputs()
    axes = [0 if len(x) == 4 else None for x in inputs]
    cotangent = normal(row.value(*inputs).shape)

    def one(dy, *items):
        arrays = [x if axis is None else x[None] for x, axis in zip(items, axes, strict=True)]
        return value_and_pullback(row.call, arrays, dy[None])[1]

    found = jax.jit(jax.vmap(one, [0, *axes]))(cotangent, *inputs)
    joined = [g.sum(0) if axis is None else g[:, 0] for g, axis in zip(found, axes, strict=True)]
    assert_close(joined, row.gradients(inputs, cotangent))


@pytest.mark.gpu
def test_more_groups_than_one_launch_takes(native):
    x = normal((70_000, 3, 2))
    dx = jax.jit(jax.vmap(jax.grad(lambda x: jco.max_pool(x, (3,)).sum())))(x)
    np.testing.assert_array_equal(dx, x == x.max(1, keepdims=True))
