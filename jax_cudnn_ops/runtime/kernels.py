"""The project's own CUDA kernels, which `xla_ffi/nvrtc/kernel.cc` compiles at run time."""

import functools
import importlib.resources
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct

from jax_cudnn_ops.core import UnsupportedError
from jax_cudnn_ops.runtime import custom_call
from jax_cudnn_ops.runtime.program import Step, View

THREADS = 256
"""In a block, unless a kernel has reason to differ."""

_MOST_BLOCKS = 2**31 - 1
_NARROW_INDICES = 2**31 - 2**12  # Leaves room for the threads that pad the last block.
TYPES = {
    "bool": "bool",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
    "float8_e4m3fn": "Float8",
    "bfloat16": "BFloat16",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
}


def launch(
    path: str,
    inputs: Sequence[Array | None],
    outputs: Sequence[ShapeDtypeStruct | Array | None],
    *,
    blocks: int,
    threads: int = THREADS,
    cluster: int = 1,
    is_cooperative: bool = False,
    tilings: Sequence[Mapping[str, Any]] = (),
    generated: str = "",
    **constants: Any,
) -> list[Any]:
    """Runs the kernel of `<path>.cu`, which has the file's name, and returns its outputs.

    Its arguments are the inputs and then the outputs.

    An output that is an array is updated. None is an argument that the kernel will not touch.

    The source gets `kThreads` and `constants` where it includes `"constants"`. A name that starts
    with `k` is a value, and any other a type. A string is C++. It gets the text `generated` where
    it includes that word.

    All blocks of a launch that `is_cooperative` run at once, so they may wait for one another.

    Each of `tilings` gives other `blocks`, and other values for some constants. The GPU times them
    all on arbitrary data, and keeps the fastest.
    """
    other_blocks = [tiling["blocks"] for tiling in tilings]
    if max([blocks, *other_blocks]) > _MOST_BLOCKS:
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
    name, source = (
        path.rpartition("/")[2],
        _specialised(path, tilings, kThreads=threads, **constants),
    )
    source = source.replace('#include "generated"', generated)
    grid: dict[str, Any] = dict(blocks=blocks, threads=threads, cluster=cluster)
    grid |= dict(tilings=other_blocks) if tilings else {}
    grid |= dict(cooperative=True) if is_cooperative else {}
    step = Step("kernel", views, dict(name=name, entry=name, source=source, **grid))
    aliases = tuple(enumerate(updated, len(operands)))
    found = iter(custom_call.run([step], [*operands, *updated.values()], results, aliases=aliases))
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


def _specialised(path: str, tilings: Sequence[Mapping[str, Any]], **constants: Any) -> str:
    def declaration(key: str, value: Any) -> str:
        if isinstance(value, np.dtype):
            value = TYPES[value.name]
        elif isinstance(value, bool):
            value = str(value).lower()
        return f"constexpr auto {key} = {value};" if key[0] == "k" else f"using {key} = {value};"

    def declarations(tiling: Mapping[str, Any]) -> str:
        return "\n".join(declaration(key, tiling.get(key, constants[key])) for key in constants)

    text = declarations({})
    for number, tiling in enumerate(tilings, 1):
        text = f"#if TILING == {number}\n{declarations(tiling)}\n#else\n{text}\n#endif"
    return _with_headers(f"{path}.cu").replace('#include "constants"', text)


@functools.cache
def _with_headers(file: str) -> str:
    """Pastes each header once, between `#line`s, so that errors name the real file and line."""
    seen: set[str] = set()

    def read(file: str) -> str:
        seen.add(file)
        text = importlib.resources.files("jax_cudnn_ops").joinpath(file).read_text()
        lines = [f'#line 1 "jax_cudnn_ops/{file}"']
        for number, line in enumerate(text.splitlines(), 1):
            if not (include := re.fullmatch(r'#include "(.+)"', line)):
                lines.append(line.partition("//")[0].strip())  # The source travels in every call.
                continue
            if include[1] in ("constants", "generated"):
                lines += [f'#line 1 "{include[1]}"', line]
            elif include[1] not in seen:
                lines.append(read(include[1]))
            lines.append(f'#line {number + 1} "jax_cudnn_ops/{file}"')
        return "\n".join(lines)

    return read(file) + "\n"
