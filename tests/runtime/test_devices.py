"""Other GPUs than the one attached: older ones, several, and those without cuDNN."""

import json
import subprocess
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import (
    attend,
    launches,
    lower_for_cuda,
    normal,
    programs,
    run_python,
    targets,
    training_step,
)
from support.rows import BY_NAME

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import library, program
from jax_cudnn_ops.runtime.program import Step, View
from runtime.test_kernels import compile_with_nvrtc, layer


@pytest.mark.cpu
def test_a_program_for_an_older_gpu(attach):
    attach()
    (launch,) = launches(lower_for_cuda(*layer(128, "bfloat16")))
    with pytest.raises(AssertionError, match=r"compute_capability=\(8, 0\)"):
        compile_with_nvrtc(launch["source"], 80)
    with jco.options(compute_capability=(8, 0)):
        found = launches(training_step(*layer(128, "bfloat16")))
    assert [launch["cluster"] for launch in found] == [1, 1]
    for launch in found:
        compile_with_nvrtc(launch["source"], 80)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["lstm-ragged", "batch_norm-residual-relu", "conv"])
def test_the_attached_gpu_has_no_say_in_a_program_for_another(name, attach, monkeypatch):
    row = BY_NAME[name]

    def f(*inputs):
        with jco.options(compute_capability=[8, 0]):  # Not in force while lowering.
            return row.call(*inputs)

    alone = programs(training_step(f, *row.inputs("bfloat16")))
    attach(library.refusal, multiprocessors=1)
    monkeypatch.setattr(library.module(), "refusal", lambda *question: "no room")
    assert alone
    assert programs(training_step(f, *row.inputs("bfloat16"))) == alone


@pytest.mark.parametrize(
    ("capability", "size", "taken"),
    [((7, 5), 64, "xla"), ((8, 0), 128, "cudnn"), ((8, 0), 256, "xla"), ((9, 0), 256, "xla")],
)
def test_attention_suits_all_later_gpus(capability, size, taken):
    step = jax.grad(lambda x: jco.dot_product_attention(x, x, x).sum())
    with jco.options(compute_capability=capability):
        (entry,) = jco.explain(step, jax.ShapeDtypeStruct((2, 64, 2, size), "bfloat16"))
    assert entry.implementation == taken


@pytest.mark.every_case
@pytest.mark.parametrize("value", [8.0, "sm_80", 80, (8,), (80, 0), (8, 0.5)], ids=str)
def test_a_bad_compute_capability(value):
    with (
        pytest.raises((TypeError, ValueError), match="compute_capability must be"),
        jco.options(compute_capability=value),
    ):
        pass


@pytest.mark.cpu
def test_without_cudnn_auto_warns_once(attach, monkeypatch):
    def refusal(text, ordinal):
        if json.loads(text)["steps"][-1]["plan"]["routine"] != "kernel":
            raise library.module().Unavailable("cuDNN 9.8 is too old")

    attach(library.refusal)
    monkeypatch.setattr(library.module(), "refusal", refusal)

    def f(x):
        return attend(jco.max_pool(x, (2,)))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert targets(training_step(f, normal((2, 5, 8)))) == ["native_kernel_v1"] * 2
    assert ["cuDNN 9.8 is too old" in str(warning.message) for warning in caught] == [True]
    with jco.options(implementation="cudnn"), pytest.raises(jco.UnsupportedError, match="too old"):
        lower_for_cuda(jco.band_mean, normal((2, 5, 8)))


@pytest.mark.gpu
@pytest.mark.long
def test_our_kernels_run_beside_an_old_cudnn(tmp_path):
    path, source = tmp_path / "old.so", "unsigned long cudnnGetVersion() { return 90800; }"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcudnn.so.9", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    code = f"""
        import ctypes, warnings
        ctypes.CDLL({str(path)!r})  # The library finds the first that was loaded.
        import jax, numpy as np, jax_cudnn_ops as jco
        x = np.arange(32, dtype="f").reshape(1, 4, 8)
        with warnings.catch_warnings(record=True) as caught:
            print(jco.band_mean(jco.max_pool(x, (2,), 2, implementation="native"))[0, 0])
        print(sum("cuDNN 9.8 is too old" in str(warning.message) for warning in caught))
    """
    printed = run_python(code, tmp_path, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    assert printed.splitlines() == ["16.0", "1"]


@pytest.mark.cpu
def test_a_failed_call_is_no_refusal(attach):
    def fail(program):
        raise RuntimeError("cuModuleLoadData failed")

    attach(fail)
    f = partial(jco.max_pool, window_shape=(2,))
    for lower in (lower_for_cuda, training_step):
        with pytest.raises(RuntimeError, match="cuModuleLoadData"):
            lower(f, normal((4, 8)))


def kernel(body, workspace=0):
    source = f'extern "C" __global__ void kernel(float* x) {{ {body} }}'
    parameters = dict(name="test", source=source, blocks=1, threads=32, cluster=1)
    buffers = [(np.dtype("float32"), 32), (np.dtype("uint8"), workspace)]
    return program.encode([Step("kernel", [View.packed(0, [32])], parameters)], buffers, 1)


TOO_LARGE = """
    __shared__ volatile float all[1 << 20];
    all[threadIdx.x] = 1;
    x[threadIdx.x] = all[int(x[0])];
"""


@pytest.mark.gpu
def test_only_a_lack_of_room_refuses_a_kernel():
    assert "too much shared data" in library.refusal(kernel(TOO_LARGE))
    with pytest.raises(RuntimeError, match="NVRTC did not compile"):
        library.refusal(kernel("x[0] = y;"))


@pytest.mark.gpu
def test_a_program_that_the_gpu_cannot_run_names_the_option():
    types = [jax.ShapeDtypeStruct((1, 32), "float32"), jax.ShapeDtypeStruct((1, 0), "uint8")]
    call = jax.ffi.ffi_call(library.KERNEL_TARGET, types)
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"options\(compute_capability=\(\d+, \d\)"
    ):
        jax.block_until_ready(jax.jit(lambda: call(program=kernel(TOO_LARGE)))())


@pytest.mark.gpu
def test_plans_share_a_compiled_kernel():
    """Another workspace makes another plan, as another GPU does."""
    module = library.module()
    before = module.plans_built(), module.kernels_compiled()
    for workspace in (0, 256):
        assert library.refusal(kernel("x[threadIdx.x] = 15;", workspace)) is None
    assert (module.plans_built() - 2, module.kernels_compiled() - 1) == before


@pytest.mark.gpu
@pytest.mark.long
def test_a_plan_that_is_built_again_is_not_timed_again(tmp_path):
    code = """
        import gc, jax, numpy as np, jax_cudnn_ops as jco
        from jax_cudnn_ops import _xla_ffi
        for _ in range(2):
            x, kernel = np.ones((8, 512, 16), "e"), np.ones((1, 16, 16), "e")
            jco.conv(x, kernel, implementation="cudnn").block_until_ready()
            jax.clear_caches()
            gc.collect()
        print(_xla_ffi.plans_built(), _xla_ffi.plans_timed())
    """
    assert run_python(code, tmp_path) == "2 1\n"


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["one device", "jit", "shard_map"])
def test_every_gpu_of_a_sharded_program_plans_while_it_is_lowered(how, attach, monkeypatch, cudnn):
    asked = []
    attach(peers=(1, 2, 3))
    monkeypatch.setattr(library.module(), "refusal", lambda *question: asked.append(question))
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    f = {
        "one device": jco.band_mean,
        "jit": jax.jit(jco.band_mean, in_shardings=jax.NamedSharding(mesh, jax.P("data"))),
        "shard_map": jax.shard_map(
            jco.band_mean, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
        ),
    }[how]
    (text,) = programs(lower_for_cuda(f, jnp.ones((8, 4, 8))))
    assert sorted(asked) == [(text, peer) for peer in (1, 2, 3) if how != "one device"]


def test_faulty_engines_are_blocked_only_where_they_are_faulty():
    def blocked(*gpu):
        return [n for n in range(100) if library.module().is_faulty_convolution_engine(n, *gpu)]

    assert blocked(120, 91900) == [58, 63]
    assert blocked(86, 92301) == [5]
    assert blocked(86, 92400) == blocked(90, 92301) == []
