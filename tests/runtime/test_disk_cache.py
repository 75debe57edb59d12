"""Kernels, plans and timings on disk. Whatever befalls an entry costs a rebuild and no more."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.harness import ROOT, run_python

from jax_cudnn_ops.runtime import library

KEY, VALUE = "cuDNN 91900 on an H100", "a plan " * 1000


@pytest.fixture
def cache(tmp_path):
    module = library.module()
    module.set_cache_folder(str(tmp_path / "cache"))
    yield module
    module.set_cache_folder("")  # The next question to the GPU sets it again.


def entries(folder):
    return sorted(folder.glob("cache/*"))


def test_an_entry_is_found_by_its_key(cache, tmp_path):
    assert cache.read_cache(KEY) is None
    for value in ("", VALUE):
        cache.write_cache(KEY, value)
        assert cache.read_cache(KEY) == value
    assert cache.read_cache(KEY + "0") is None
    assert len(entries(tmp_path)) == 1


def test_a_damaged_entry_is_missing(cache, tmp_path):
    cache.write_cache(KEY, VALUE)
    (path,) = entries(tmp_path)
    whole = path.read_bytes()
    for at in (*range(64), len(whole) // 2, len(whole) - 1):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped, whole + whole[: at + 1]):
            path.write_bytes(damaged)
            assert cache.read_cache(KEY) is None
    cache.write_cache(KEY, VALUE)
    assert cache.read_cache(KEY) == VALUE


@pytest.mark.parametrize("other", ["cuDNN 92900 on an H100", "cuDNN 91900 on an H100 NVL"])
@pytest.mark.every_case
def test_an_entry_of_another_version_or_gpu_is_missing(other, cache, tmp_path):
    cache.write_cache(KEY, VALUE)
    (path,) = entries(tmp_path)
    cache.write_cache(other, VALUE)
    (foreign,) = set(entries(tmp_path)) - {path}
    foreign.replace(path)
    assert cache.read_cache(KEY) is None


def test_readers_see_one_whole_entry_among_writers(cache, tmp_path):
    """Writers share no lock, so threads race as processes do."""
    values = [str(n) * 100_000 * n for n in range(1, 5)]

    def write_and_read(turn):
        cache.write_cache(KEY, values[turn % 4])
        return cache.read_cache(KEY)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) <= set(values)
    assert len(entries(tmp_path)) == 1


def test_a_full_disk_leaves_the_old_entry_and_no_litter(cache, tmp_path):
    cache.write_cache(KEY, "old")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(VALUE) // 2, limits[1]))
    try:
        cache.write_cache(KEY, VALUE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (cache.read_cache(KEY), len(entries(tmp_path))) == ("old", 1)


def test_a_folder_that_cannot_be_written_keeps_nothing(cache, tmp_path, capfd):
    """Permissions would not stop a test that runs as root, so other things are in the way."""
    cache.write_cache(KEY, VALUE)
    (path,) = entries(tmp_path)
    path.unlink()
    path.mkdir()
    (tmp_path / "file").touch()
    for folder in ("cache", "file", "file/cache"):
        cache.set_cache_folder(str(tmp_path / folder))
        cache.write_cache(KEY, VALUE)
        assert cache.read_cache(KEY) is None
    assert entries(tmp_path) == [path]
    assert capfd.readouterr().err == ""


PROGRAM = f"""
    import json, sys
    sys.path.append({str(ROOT / "tests")!r})
    import jax, numpy as np, jax_cudnn_ops as jco
    from support.harness import normal, value_and_pullback

    def network(x, kernel, w):
        with jco.options(implementation="cudnn"):
            x = jco.conv(x, kernel / 7, kernel[0, 0], activation="relu")
            x = jco.layer_norm(jco.batch_norm(jco.activation(x, "silu"), activation="relu")[0])
            x = jco.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0]
        return jco.gru(x, [jco.RNNWeights(w / 4, w / 4)], implementation="native")[0]

    inputs = [normal(shape, "bfloat16") for shape in [(8, 512, 16), (3, 16, 16), (48, 16)]]
    step = jax.jit(value_and_pullback, static_argnums=0)
    results = jax.tree.leaves(step(network, inputs, inputs[0]))
    np.savez("results", *(np.float32(y) for y in results))
    names = "plans_loaded", "plans_timed", "kernels_compiled"
    print(json.dumps([getattr(jco._xla_ffi, name)() for name in names]))
"""


@pytest.mark.gpu
@pytest.mark.long
def test_a_later_process_builds_only_what_is_damaged(tmp_path):
    def run():
        printed = run_python(PROGRAM, tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        with np.load(tmp_path / "results.npz") as results:
            return json.loads(printed), list(results.values())

    (loaded, timed, compiled), first = run()
    files = list(tmp_path.glob("jax_cudnn_ops/*"))
    plans = [path for path in files if b"\nplan " in path.read_bytes()[:40]]
    assert loaded == 0
    assert timed >= 5  # Three convolutions, and the GRU's two passes.
    assert min(compiled, len(plans)) > 5

    counts, second = run()
    assert counts == [len(plans), 0, 0]
    for path in files:
        path.write_bytes(path.read_bytes()[:-1])
    counts, third = run()
    assert counts == [0, timed, compiled]
    for again in (second, third):  # Sums may be split in other ways.
        for found, expected in zip(again, first, strict=True):
            assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
