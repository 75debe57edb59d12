"""Private. The project's own CUDA kernels, which `xla_ffi/nvrtc/kernel.cc` compiles at run time."""

import functools
import importlib.resources
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime import library as native
from jax_cudnn_ops.runtime.program import Step, View

THREADS = 256
"""In a block, unless a kernel has reason to differ."""

_MOST_BLOCKS = 2**31 - 1
_NARROW_INDICES = 2**31 - 2**12  # Leaves room for the threads that pad the last block.
_TYPES = {
    "bfloat16": "BFloat16",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "int32": "int",
    "int64": "long long",
}


def launch(
    name: str,
    inputs: Sequence[Array | None],
    outputs: Sequence[ShapeDtypeStruct | Array | None],
    *,
    blocks: int,
    threads: int = THREADS,
    cluster: int = 1,
    **constants: Any,
) -> list[Any]:
    """Runs `<name>.cu`, whose arguments are the inputs and then the outputs, and returns those.

    An output that is an array is updated. None is an argument that the kernel will not touch.

    The source gets `kThreads` and `constants` where it includes `"constants"`. A name that starts
    with `k` is a value, and any other a type. A string is C++.
    """
    if blocks > _MOST_BLOCKS:
        raise UnsupportedError("a kernel takes under 2^31 blocks")
    operands = [x for x in inputs if x is not None]
    results = [y for y in outputs if y is not None]
    updated = {j: y for j, y in enumerate(results) if not isinstance(y, ShapeDtypeStruct)}
    buffers = iter(
        [*range(len(operands)), *(len(operands) + len(updated) + np.arange(len(results)))]
    )
    views = [
        View.packed(0, [1]) if x is None else View.packed(int(next(buffers)), [x.size])
        for x in (*inputs, *outputs)
    ]
    # The source travels in the call, so an exported artifact keeps the kernel it was made with.
    source, name = _specialised(name, kThreads=threads, **constants), name.rpartition("/")[2]
    parameters = dict(name=name, source=source, blocks=blocks, threads=threads, cluster=cluster)
    found = iter(
        custom_call.run_many(
            [Step("kernel", views, parameters)],
            [*operands, *updated.values()],
            [ShapeDtypeStruct(y.shape, y.dtype) for y in results],
            aliases=tuple(enumerate(updated, len(operands))),
        )
    )
    return [None if y is None else next(found) for y in outputs]


def count_blocks(threads: int) -> int:
    return -(-threads // THREADS)


def vector_width(channels: int, *dtypes: np.dtype) -> int:
    """How many channels a thread can move in one access."""
    return math.gcd(channels, 16 // max(dtype.itemsize for dtype in dtypes))


def index_type(*sizes: int) -> np.dtype:
    return np.dtype(np.int32 if max(sizes) <= _NARROW_INDICES else np.int64)


def enumerator(enum: str, name: str) -> str:
    """`Activation::kClippedRelu` for `"clipped_relu"`."""
    return f"{enum}::k{name.title().replace('_', '')}"


def capability() -> float | None:
    """The compute capability of the attached GPU, if there is one."""
    gpu = native.attached_gpu()
    return None if gpu is None else float(gpu.compute_capability)


def _specialised(name: str, **constants: Any) -> str:
    def declaration(key: str, value: Any) -> str:
        if isinstance(value, np.dtype):
            value = _TYPES[value.name]
        elif isinstance(value, bool):
            value = str(value).lower()
        return f"constexpr auto {key} = {value};" if key[0] == "k" else f"using {key} = {value};"

    declarations = "\n".join(declaration(*item) for item in constants.items())
    return _with_headers(f"{name}.cu").replace('#include "constants"', declarations)


@functools.cache
def _with_headers(file: str) -> str:
    """Each header is pasted once. Comments go, so that they are no part of any cache's key."""
    seen: set[str] = set()

    def read(file: str) -> str:
        if file in seen:
            return ""
        seen.add(file)
        text = importlib.resources.files("jax_cudnn_ops").joinpath(file).read_text()
        text = re.sub(r"(?m)^\s*(//.*\n\s*)*| *//.*", "", text)
        return re.sub(r'#include "([\w/]+\.cuh)"\n', lambda match: read(match[1]), text)

    return read(file)
