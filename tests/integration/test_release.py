"""The installed package, beside the cuDNN and NVRTC packages that are installed with it."""

import importlib.metadata
import pathlib
import re

import pytest
from support.harness import run_python

import jax_cudnn_ops as jco
from jax_cudnn_ops import runtime


def test_the_package_is_marked_as_typed():
    assert (pathlib.Path(jco.__file__).parent / "py.typed").is_file()


@pytest.mark.parametrize(
    ("package", "library", "example"),
    [
        ("nvidia-cudnn-cu12", "cudnn", "cudnnBackendExecute"),
        ("nvidia-cudnn-cu13", "cudnn", "cudnnBackendExecute"),
        ("nvidia-cuda-nvrtc-cu12", "nvrtc", "nvrtcCompileProgram"),
        ("nvidia-cuda-nvrtc", "nvrtc", "nvrtcCompileProgram"),
    ],
)
def test_a_library_has_every_symbol_that_the_module_names(package, library, example, tmp_path):
    """The module looks each up at its first use, so a missing one would show only then."""
    try:
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed")
    (path,) = (
        file.locate() for file in files if re.fullmatch(rf"lib{library}\.so\.\d+", file.name)
    )
    module = pathlib.Path(runtime.library.module().__file__).read_bytes().decode("latin-1")
    names = set(re.findall(rf"(?<!\w)({library}[A-Z][a-zA-Z0-9]*(?:_v\d+)?)\x00", module))
    assert example in names
    code = f"""
        import ctypes
        library = ctypes.CDLL({str(path)!r})
        print(*(name for name in {names} if not hasattr(library, name)))
    """
    assert run_python(code, tmp_path).split() == []
