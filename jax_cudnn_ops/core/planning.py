"""Builds a program's plans and kernels side by side.

JAX lowers one equation at a time, and each must know whether the GPU has a plan for it. But just
before that, JAX drops the program's dead code, and so shows us every equation that is left. The
first of them to be lowered for a GPU then has the plans of all built.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import equations

Job = tuple[Any, ...]
"""A function and its arguments. Equal jobs run once."""

_MOST_THREADS = 16  # Each keeps a cuDNN handle.


class Planner(NamedTuple):
    """What the attached GPU, if there is one, does for the equations of a primitive."""

    require: Callable[[JaxprEqn], Any]  # Raises `UnsupportedError` unless the GPU can run one.
    jobs: Callable[[JaxprEqn], Iterable[Job]]  # They build what `require` will ask for.


planners: dict[Primitive, Planner] = {}
_expected: collections.deque[tuple[Callable[[int], Iterable[Job]], bool]] = collections.deque(
    maxlen=4096
)


def require_plans(jaxpr: Jaxpr) -> None:
    for eqn in equations(jaxpr):
        if eqn.primitive in planners:
            planners[eqn.primitive].require(eqn)


def jobs_for(jaxpr: Jaxpr) -> Iterator[Job]:
    for eqn in equations(jaxpr):
        if eqn.primitive in planners:
            with contextlib.suppress(UnsupportedError):
                yield from planners[eqn.primitive].jobs(eqn)


def expect(jobs: Callable[[int], Iterable[Job]]) -> None:
    """Notes an equation that is likely to be lowered, by its jobs for so many devices."""
    if jax.default_backend() == "gpu":
        _expected.append((jobs, jax.enable_x64.value))


def build_expected(devices: int) -> None:
    def take() -> Iterator[Job]:
        while True:
            try:
                jobs, has_x64 = _expected.popleft()
            except IndexError:  # Another thread may take the last.
                return
            # The equation may belong to another program. If not, its own lowering fails too.
            with contextlib.suppress(Exception), jax.enable_x64(has_x64):
                yield from jobs(devices)

    build(take())


def build(jobs: Iterable[Job]) -> None:
    """Waits for them all, so that no timing meets XLA's. A failure recurs in `require_plans`."""
    seen: set[Job] = set()
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for job in jobs:
            if job not in seen:
                seen.add(job)
                pool.submit(*job)
