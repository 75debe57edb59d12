"""The ambient options."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_args

import jax
import numpy as np

from jax_cudnn_ops.core import arguments

Implementation = Literal["auto", "cudnn", "native", "xla"]


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asks for. A `Context` holds what became of it."""

    implementation: str = "auto"
    deterministic: bool = False
    workspace_limit: int = 2**28


ambient = jax.make_user_context(Options())


def check_implementation(op: str, implementation: Any) -> str:
    return arguments.choice(op, "implementation", implementation, get_args(Implementation))


@contextlib.contextmanager
def options(
    *,
    implementation: Implementation | None = None,
    deterministic: bool | None = None,
    workspace_limit: int | None = None,
) -> Iterator[None]:
    """Sets options for the ops traced in a `with` block.

    They are local to the thread and part of jit's cache key. One that is left out keeps its value.

    Args:
        implementation: for ops called without one. At first `"auto"`.
        deterministic: whether kernels must give the same bits in every process. At first `False`.
        workspace_limit: the most optional workspace for one call, in bytes. At first `2**28`.

    Examples:
        >>> with jco.options(implementation="xla"):
        ...     print(jco.square(3.0))
        9.0
    """
    changes: dict[str, Any] = {}
    if implementation is not None:
        changes["implementation"] = check_implementation("options", implementation)
    if deterministic is not None:
        if not isinstance(deterministic, bool | np.bool_):
            raise TypeError(
                f"options: deterministic must be a bool, got {deterministic!r}. Pass True or False."
            )
        changes["deterministic"] = bool(deterministic)
    if workspace_limit is not None:
        changes["workspace_limit"] = arguments.integer(
            "options", "workspace_limit", workspace_limit, minimum=0
        )
    with ambient(dataclasses.replace(ambient.value, **changes)):
        yield
