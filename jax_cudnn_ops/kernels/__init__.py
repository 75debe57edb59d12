"""Private. The project's own CUDA kernels, which `xla_ffi/kernel.cc` compiles at run time."""

import importlib.resources
from collections.abc import Sequence

from jax_cudnn_ops.core.program import Step, View


def step(name: str, views: Sequence[View], *, blocks: int, threads: int, **constants: int) -> Step:
    """A launch of `<name>.cu`, specialised to `constants`.

    The source travels in the call, so an exported artifact keeps the kernel it was made with.
    """
    declarations = "".join(f"constexpr int {key} = {value};\n" for key, value in constants.items())
    source = importlib.resources.files(__name__).joinpath(f"{name}.cu").read_text()
    return Step("kernel", views, dict(source=declarations + source, blocks=blocks, threads=threads))
