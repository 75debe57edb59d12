import contextlib
import gc
import os
import pathlib

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache
from support import covering, emulator, rules
from support.harness import REFERENCE

import jax_cudnn_ops as jco
from jax_cudnn_ops.runtime import device, library

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels on an NVIDIA GPU")
    parser.addoption(
        "--cases",
        choices=covering.SAMPLES,
        help="which of each test's cases to run (default: all with --gpu, and otherwise covering)",
    )


def pytest_configure(config):
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # For the workers, which fill the cores.
    if config.getoption("--gpu"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # Compiling takes most of the time, and half of that is the tuning of XLA's own kernels.
        untuned = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
        os.environ["XLA_FLAGS"] = f"{untuned} {os.environ.get('XLA_FLAGS', '')}"
        if not device.target().is_attached:
            raise pytest.UsageError("--gpu: JAX has no NVIDIA GPU. See `python -m jax_cudnn_ops`.")
        library.module().keep_latest_plans()
        share_the_work(config)
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # For subprocesses.
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 4)
        compile_quickly_on_the_cpu()
        emulator.install()
    rules.lift()


def share_the_work(config):
    """Workers take one test at a time, to spread the long ones, and share what they compile."""
    config.option.maxschedchunk = 1
    if hasattr(config, "workerinput"):
        cache = pathlib.Path(config.option.basetemp).with_name("compilations")
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_quickly_on_the_cpu():
    """Only in this process: the examples, which run in others, would take thrice as long."""
    jax.config.update("jax_disable_most_optimizations", True)
    old_emitters = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", old_emitters, prepend=" ")
        jax.jit(lambda: 0)()  # XLA reads its flags once.


def pytest_collection_modifyitems(config, items):
    other = "cpu" if config.getoption("--gpu") else "gpu"
    runnable = [item for item in items if not item.get_closest_marker(other)]
    chosen = covering.draw(runnable, covering.SAMPLES[cases(config)])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
    items.sort(key=covering.is_long, reverse=True)


def pytest_collection_finish():
    """Python's garbage collector would take a fifth of the time that JAX spends on tracing."""
    gc.freeze()
    gc.set_threshold(20_000)


def cases(config):
    return config.getoption("--cases") or ("all" if config.getoption("--gpu") else "covering")


def pytest_report_header(config):
    kernels = "cuDNN" if config.getoption("--gpu") else "an emulator"
    return f"{jco.__path__[0]} on JAX {jax.__version__}; kernels run on {kernels}"


@pytest.fixture(autouse=True)
def room_for_mappings():
    """A cached CPU executable holds hundreds, and XLA crashes at Linux's limit of 65,530."""
    mappings = pathlib.Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def real_rules(request):
    if request.node.get_closest_marker("real_rules"):
        rules.restore()
        request.addfinalizer(rules.lift)  # noqa: PT021 (most modules have nothing to undo)


@pytest.fixture
def young_heap():
    """JAX's leak check searches every object that is not frozen, many times over."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def uncached():
    """Without the compilations that workers share on a GPU."""
    folder = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()
    yield
    compilation_cache.set_cache_dir(folder)
    compilation_cache.reset_cache()


@contextlib.contextmanager
def ambient(name):
    """ "cudnn" and "native" never fall back, so with no GPU they are emulated."""
    is_strict = name in ("cudnn", "native")
    with (
        jco.options(implementation=name),
        emulator.mode("emulate" if is_strict else emulator.mode.value),
    ):
        yield name


@pytest.fixture
def attach(monkeypatch):
    """Gives a function that pretends to attach a GPU, which refuses what `refusal` says."""

    def pretend(refusal=lambda program: None, compute_capability=9.0, **sizes):
        gpu = device.Device(0, compute_capability, **sizes)
        monkeypatch.setattr(device, "attached", lambda: gpu)
        monkeypatch.setattr(library, "refusal", refusal)
        monkeypatch.setattr(library, "workspace_needed", lambda program: 0)
        jax.clear_caches()

    yield pretend
    jax.clear_caches()


@pytest.fixture
def without_tf32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    module = pytest.importorskip("keras")
    gc.freeze()  # As in `young_heap`.
    return module


@pytest.fixture
def cudnn():
    with ambient("cudnn"):
        yield


@pytest.fixture(name="native")
def own_kernels():
    with ambient("native"):
        yield


@pytest.fixture
def emulated():
    """What `"auto"` takes on a GPU, emulated if there is none."""
    with emulator.mode("emulate"):
        yield


@pytest.fixture
def backend(row):
    with ambient(row.backend):
        yield


@pytest.fixture(params=[REFERENCE, "auto", "cudnn"])
def implementation(request):
    with ambient(request.param) as name:
        yield name


@pytest.fixture(params=["float32", "bfloat16", "float16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)
