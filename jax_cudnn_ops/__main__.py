"""`python -m jax_cudnn_ops`: prints what is installed, checks it, and says what is missing."""

import importlib.metadata
import platform
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from jax_cudnn_ops.core import Implementation
from jax_cudnn_ops.runtime import device, library

_INSTALL = "Run `pip install '.[cuda13]'` in the project's folder, or '.[cuda12]' for CUDA 12."


def _show(name: str, value: object) -> None:
    print(f"{name:<14} {value}")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _self_check(implementation: Implementation) -> None:
    """Compares a loss and its gradient with their closed forms."""
    x = np.linspace(-1, 1, 2 * 64 * 8, dtype=np.float32).reshape(2, 64, 8)

    def loss(bias: jax.Array) -> jax.Array:
        joined = jco.band_concat([jco.band_bias(x, bias), x])
        return jco.reduce(jco.band_mean(joined), "max")

    bias = np.arange(8, dtype=np.float32)
    with jco.options(implementation=implementation):
        value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.asarray(bias))
    np.testing.assert_allclose(value, x[1, :, 7].mean() + 7, rtol=1e-5)
    np.testing.assert_allclose(gradient, bias == 7, atol=1e-5)


def _report() -> None:
    _show("Python", platform.python_version())
    for package in ("jax_cudnn_ops", "jax", "jaxlib"):
        _show(package, _version(package))
    _show("devices", ", ".join(each.device_kind for each in jax.local_devices()))
    if not device.target().is_attached:
        _self_check("auto")
        _show("self-check", "passed on the reference: JAX has no NVIDIA GPU")
        if shutil.which("nvidia-smi"):
            _show("to use a GPU", _INSTALL)
        return
    compiled = library.module()
    cudnn, cuda = compiled.cudnn_version(), compiled.cuda_version()
    _show("module", compiled.__file__)
    _show("cuDNN", f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100} for CUDA {cuda // 1000}")
    _show("cuDNN library", compiled.cudnn_path())
    _self_check("cudnn")
    pooled = jco.max_pool(np.arange(4.0)[:, None], (2,), 2, implementation="native")
    np.testing.assert_array_equal(pooled, [[1], [3]])
    _show("self-check", "passed on cuDNN and on our own kernels")


def main() -> int:
    try:
        _report()
    except (AssertionError, ImportError, RuntimeError) as error:
        _show("self-check", f"FAILED: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
