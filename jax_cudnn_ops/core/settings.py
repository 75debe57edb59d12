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
    compute_capability: tuple[int, int] | None = None


ambient = jax.make_user_context(Options())


def check_implementation(op: str, implementation: Any) -> str:
    return arguments.choice(op, "implementation", implementation, get_args(Implementation))


def _check_capability(value: Any) -> tuple[int, ...]:
    is_pair = arguments.is_sequence(value) and len(value) == 2
    pair = [arguments.integer("options", "compute_capability", n) for n in value] if is_pair else []
    if not (is_pair and 5 <= pair[0] < 50 and 0 <= pair[1] <= 9):
        raise ValueError(
            f"options: compute_capability must be (major, minor), from (5, 0) on, got {value!r}. "
            "Pass (8, 0) for an A100."
        )
    return tuple(pair)


@contextlib.contextmanager
def options(
    *,
    implementation: Implementation | None = None,
    deterministic: bool | None = None,
    workspace_limit: int | None = None,
    compute_capability: tuple[int, int] | None = None,
) -> Iterator[None]:
    """Sets options for the ops traced in a `with` block.

    They are local to the thread and part of jit's cache key. One that is left out keeps its value.

    Args:
        implementation: for ops called without one. At first `"auto"`.
        deterministic: whether kernels must give the same bits in every process. At first `False`.
        workspace_limit: the most optional workspace for one call, in bytes. At first `2**28`.
        compute_capability: such as `(8, 0)`. Programs then suit that GPU and all later ones,
            whatever is attached. At first they are for the attached GPU.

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
    if compute_capability is not None:
        changes["compute_capability"] = _check_capability(compute_capability)
    with ambient(dataclasses.replace(ambient.value, **changes)):
        yield
