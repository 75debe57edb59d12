"""Runs a kernel's own source on the CPU, compiled against `simulator.h`."""

import ctypes
import functools
import os
import pathlib
import subprocess
import tempfile
import threading

import jax
import numpy as np

HEADER = pathlib.Path(__file__).with_suffix(".h")
ENTRY = """
extern "C" bool Run(void** pointers, int blocks, int threads, int cluster) {
  return simulator::Launch(ENTRY, pointers, blocks, threads, cluster);
}
"""
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
MARGIN = 256  # Bytes of NaN on either side of each tensor, which must come back unchanged.

_lock = threading.Lock()


@functools.cache
def _compile(source):
    with tempfile.TemporaryDirectory() as folder:
        library = pathlib.Path(folder, "kernel.so")
        command = [os.environ.get("CXX", "c++"), *FLAGS.split(), "-include", HEADER, "-xc++", "-"]
        subprocess.run([*command, "-o", library], input=source + ENTRY, text=True, check=True)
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


def launch(tensors, *, name, entry, source, blocks, threads, cluster):
    """Returns each tensor as the kernel leaves it."""
    run = functools.partial(
        _run, _compile(f"#define ENTRY {entry}\n{source}"), (blocks, threads, cluster)
    )
    raw = [x.view(np.uint8) for x in tensors]  # A callback's thread does not see `enable_x64`.
    found = jax.pure_callback(run, raw, *raw, vmap_method="sequential")
    return [y.view(x.dtype) for x, y in zip(tensors, found, strict=True)]
