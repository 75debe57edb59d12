"""The compiled module: its registration with XLA, and questions to cuDNN."""

import functools
import importlib
import os
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import jax

from jax_cudnn_ops.runtime import device

# Exported artifacts hold these names: a name keeps its meaning in every later release.
GRAPH_TARGET = "jax_cudnn_ops_cudnn_graph_v1"
TENSOR_TARGET = "jax_cudnn_ops_cudnn_tensor_v1"
CTC_TARGET = "jax_cudnn_ops_cudnn_ctc_v1"
RNN_TARGET = "jax_cudnn_ops_cudnn_rnn_v1"
KERNEL_TARGET = "jax_cudnn_ops_native_kernel_v1"
TARGETS = (GRAPH_TARGET, TENSOR_TARGET, CTC_TARGET, RNN_TARGET, KERNEL_TARGET)
_FAMILIES = {"graph": GRAPH_TARGET, "ctc": CTC_TARGET, "rnn": RNN_TARGET, "kernel": KERNEL_TARGET}

EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS))
"""Pass as `disabled_checks=` to `jax.export.export`."""


def module() -> ModuleType:
    try:
        return importlib.import_module("jax_cudnn_ops._xla_ffi")
    except ImportError as error:
        raise ImportError(
            f"the compiled module of jax_cudnn_ops did not load ({error}). On Linux, run "
            "`pip install .` in the project's folder. If Python was started in that folder, it "
            "imports the sources instead: start it elsewhere, or run `pip install -e .`."
        ) from error


def target(routines: Iterable[str]) -> str:
    """The target for a call of these routines."""
    return next((_FAMILIES[name] for name in routines if name in _FAMILIES), TENSOR_TARGET)


def register(platform: str) -> None:
    compiled = module()
    jax.ffi.register_ffi_type("jax_cudnn_ops_call_site", compiled.state_type(), platform=platform)
    for name in TARGETS:
        stages = compiled.stages(replayed=name == RNN_TARGET)
        jax.ffi.register_ffi_target(name, stages, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(name)


def build_plans(program: str, ordinal: Any) -> str | None:
    """Keeps them for the first execution on that GPU, or says why there are none."""
    _follow_the_compilation_cache()
    return module().refusal(program, ordinal)


def refusal(program: str) -> str | None:
    """Why the attached GPU cannot run `program`. None if it can, or if there is no GPU."""
    if not (gpu := device.target()).is_attached:
        return None
    try:
        compiled = module()
    except ImportError as error:
        return _warn_once(str(error))
    try:
        return build_plans(program, gpu.ordinal)
    except compiled.Unavailable as error:
        return _warn_once(str(error))


def workspace_needed(program: str) -> int:
    """If cuDNN needs more workspace on the attached GPU than `program` has, how much. Else 0."""
    if not (gpu := device.target()).is_attached:
        return 0
    try:
        _follow_the_compilation_cache()
        return module().workspace_needed(program, gpu.ordinal)
    except ImportError:
        return 0  # `refusal` reports it.


def plan_on_peers(program: str) -> None:
    """Builds the other GPUs' plans now, side by side, as the first GPU chose them.

    Left to the first execution, that would keep the first GPU waiting until XLA aborts.
    """
    if peers := device.target().peers:
        with ThreadPoolExecutor(len(peers)) as pool:
            list(pool.map(functools.partial(build_plans, program), peers))


@functools.cache
def _warn_once(cause: str) -> str:
    warnings.warn(
        f"jax_cudnn_ops cannot use some of its kernels, as {cause}", RuntimeWarning, stacklevel=1
    )
    return cause


def _follow_the_compilation_cache() -> None:
    """Where that is a local folder, our kernels, plans and timings are kept in it."""
    config: Any = jax.config
    cache = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    is_local = cache and "://" not in cache
    module().set_cache_folder(os.path.join(cache, "jax_cudnn_ops") if is_local else "")


try:
    module()
except ImportError:
    pass  # The reference needs no module. On a GPU, `refusal` warns.
else:
    register("CUDA")
    _follow_the_compilation_cache()  # An exported program asks for no refusal.
