"""Finds the line of the user's program that an equation comes from."""

import os
import sys
import sysconfig
from typing import Any

_LIBRARIES = ("jax", "jax_cudnn_ops", "flax", "equinox", "haiku", "keras", "optax")


def is_within(source_info: Any, function: str) -> bool:
    return any(frame.function_name == function for frame in _frames(source_info))


def line(source_info: Any) -> str:
    """As `file:line`, of the innermost caller outside Python's own library and the frameworks."""
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    libraries = tuple(module.__path__[0] + os.sep for module in modules)
    standard = sysconfig.get_path("stdlib")
    for frame in _frames(source_info):
        file = frame.file_name
        is_standard = file.startswith(standard) and "-packages" not in file
        if not is_standard and not file.startswith((*libraries, "<frozen")):
            return f"{file}:{frame.line_num}"
    return ""


def _frames(source_info: Any) -> Any:
    return source_info.traceback.frames if source_info.traceback else ()
