"""NNX lets an object change only in the trace that made it. Ours counts as the one around it."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from flax import nnx
from flax.nnx.tracers import TraceState
from jax.extend.core import get_opaque_trace_state, set_current_trace

# Each accelerated trace of this thread with the one around it, the innermost first.
_levels: contextvars.ContextVar[Any] = contextvars.ContextVar("levels", default=())
# Several threads may run one model at once.
_users: collections.Counter[int] = collections.Counter()
_lock = threading.Lock()


class _Shared(TraceState):
    __slots__ = ()

    def is_valid(self) -> bool:
        level = get_opaque_trace_state()
        for inner, outer in _levels.get():
            if level == inner and level != self.jax_trace:
                level = outer
        return level == self.jax_trace


@contextlib.contextmanager
def sharing(objects: Iterable[Any], outer: jax.core.Trace) -> Iterator[None]:
    states, inner = _states(objects), get_opaque_trace_state()
    with set_current_trace(outer):
        token = _levels.set(((inner, get_opaque_trace_state()), *_levels.get()))
    _count(states, 1)
    try:
        yield
    finally:
        _count(states, -1)
        _levels.reset(token)


def hand_over(objects: Iterable[Any], outer: jax.core.Trace) -> None:
    """Gives the `outer` trace whichever of `objects` the current one has made."""
    inner = get_opaque_trace_state()
    with set_current_trace(outer):
        for state in _states(objects):
            if state.jax_trace == inner:
                state.__class__ = TraceState
                TraceState.__init__(state)


def models(objects: Iterable[Any]) -> Iterator[set[int]]:
    """A layer may lie in another container than the flag that says that it has been built."""
    seen: set[int] = set()
    for root in (x for x in objects if issubclass(type(x), nnx.Module) and id(x) not in seen):
        parts, pending = set(), [root]
        while pending:
            if id(x := pending.pop()) in parts:
                continue
            if issubclass(type(x), nnx.Module):
                pending.append(vars(x))
            elif type(x) in (dict, list, tuple):
                pending += x.values() if type(x) is dict else x
            else:
                continue
            parts.add(id(x))
        seen |= parts
        yield parts


def _states(objects: Iterable[Any]) -> list[TraceState]:
    return [x for x in objects if issubclass(type(x), TraceState)]


def _count(states: list[TraceState], change: int) -> None:
    with _lock:
        for state in states:
            _users[id(state)] += change
            state.__class__ = _Shared if _users[id(state)] else TraceState
            if not _users[id(state)]:
                del _users[id(state)]
