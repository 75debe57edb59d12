"""Runs a kernel's own source on the CPU, compiled against `simulator.h`."""

import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess
import tempfile
import threading

import jax
import numpy as np

from support.harness import ROOT

HEADER = pathlib.Path(__file__).with_suffix(".h")
CACHE = ROOT / "build" / "simulator"
ENTRY = """
extern "C" bool Run(void** pointers, int blocks, int threads, int cluster) {
  return simulator::Launch(ENTRY, pointers, blocks, threads, cluster);
}
"""
FLAGS = "-std=c++17 -O1 -w -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
COMMAND = [os.environ.get("CXX", "c++"), *FLAGS.split()]
MARGIN = 256  # Bytes of NaN on either side of each tensor, which must come back unchanged.

_lock = threading.Lock()


def _build(source, suffix, *flags):
    """Compiles `source` once for all workers and runs, and returns the file."""
    command = [*COMMAND, *map(str, flags)]
    key = hashlib.sha256(repr([_compiler_version(), command, source]).encode()).hexdigest()
    target = CACHE / f"{key}{suffix}"
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            pathlib.Path(folder, "source").write_text(source)
            subprocess.run([*command, "source", "-o", "output"], cwd=folder, check=True)
            pathlib.Path(folder, "output").replace(target)
    return target


@functools.cache
def _compiler_version():
    return subprocess.check_output([COMMAND[0], "--version"])


@functools.cache
def _compile(source):
    header = _build(HEADER.read_text(), ".h.gch", "-xc++-header").with_suffix("")
    library = _build(source + ENTRY, ".so", "-shared", "-include", header, "-xc++")
    run = ctypes.CDLL(str(library)).Run
    run.restype = ctypes.c_bool
    return run


def _run(function, grid, *tensors):
    margin = np.full(MARGIN, 255, np.uint8)
    buffers = [np.concatenate([margin, np.asarray(x), margin]) for x in tensors]
    pointers = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data + MARGIN for x in buffers))
    with _lock:
        assert function(pointers, *grid), "the kernel's threads wait for ever"
    for x in buffers:
        assert (x[:MARGIN] & x[-MARGIN:] == 255).all(), "the kernel wrote outside a tensor"
    return [x[MARGIN:-MARGIN] for x in buffers]


def launch(
    tensors, *, name, entry, source, blocks, threads, cluster, tilings=(), cooperative=False
):
    """Returns each tensor as the kernel leaves it. Of several tilings, it takes the last."""
    function = _compile(f"#define ENTRY {entry}\n#define TILING {len(tilings)}\n{source}")
    together = blocks if cooperative else cluster
    assert together <= 16, "the simulator runs few blocks at once"
    run = functools.partial(_run, function, ([blocks, *tilings][-1], threads, together))
    raw = [x.view(np.uint8) for x in tensors]  # A callback's thread does not see `enable_x64`.
    found = jax.pure_callback(run, raw, *raw, vmap_method="sequential")
    return [y.view(x.dtype) for x, y in zip(tensors, found, strict=True)]
