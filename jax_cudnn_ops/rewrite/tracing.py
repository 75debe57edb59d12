"""Traces a call, rewrites its jaxpr and evaluates that, leaving Python as the call would have."""

import contextlib
import contextvars
import functools
import inspect
import logging
import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace, get_opaque_trace_state

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.rewrite import frameworks
from jax_cudnn_ops.rewrite.heap import Snapshot, is_tracer_of
from jax_cudnn_ops.rewrite.jaxprs import rewrite

STAGES = ("lower", "trace")  # As attributes of the plain function, they would show its program.

# The trace of the innermost accelerated call, and the options that will rewrite it.
_innermost: contextvars.ContextVar[Any] = contextvars.ContextVar("innermost", default=None)


def wrap(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` as an accelerated function, with its attributes, such as Linen's mark for `compact`."""

    @functools.wraps(f, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return run(f, *args, **kwargs)

    if inspect.isroutine(f):
        attributes = getattr(f, "__dict__", {})
        vars(accelerated).update({k: v for k, v in attributes.items() if k not in STAGES})
    return accelerated


def run(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, rewritten. The trace closes over the arguments, so `f` gets them."""
    if _innermost.get() == _level():
        return f(*args, **kwargs)
    call = _Call(f, args, kwargs)
    try:
        traced = jax.make_jaxpr(call.trace)()
        if call.failure is None:
            return call.finish(jax.core.eval_jaxpr(rewrite(traced.jaxpr), traced.consts))
    except BaseException:
        call.undo()
        raise
    with _entered():  # Accelerated parts of it run plainly too.
        result = f(*args, **kwargs)
    _report(getattr(f, "__qualname__", type(f).__name__), call.failure)
    return result


class _Call:
    """A call's effects on Python objects, from its trace until their values are known."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.failure: str | None = None
        self._call = lambda: f(*args, **kwargs)
        self._result: list[Any] = []
        self._before = Snapshot([f, args, kwargs, self._result, *frameworks.ambient_state()])
        self._outer, self._random_states = find_top_trace(()), _random_states()
        self._inner: Callable[[], Any] = lambda: None

    def trace(self) -> list[Any]:
        """Calls the function, and returns every tracer that it has left behind.

        One that cannot be traced, as when it branches on a value that it has computed, may still
        run plainly. Then this sets `failure`, unless some effect would happen twice.
        """
        self._inner = weakref.ref(find_top_trace(()))
        try:
            with _entered():
                return self._collect()
        except Exception as error:
            if not self.undo():
                error.add_note(
                    "accelerate: a function that changes Python objects, or reads an iterator, "
                    "must be one that JAX can trace. If this one runs without accelerate, wrap "
                    "only the part of it that computes, such as the model."
                )
                raise
            self.failure = type(error).__name__
            return []

    def _collect(self) -> list[Any]:
        with frameworks.sharing(self._before, self._outer):
            self._result.append(self._call())
        after = Snapshot(self._before)
        if nnx := frameworks.support("flax.nnx"):
            nnx.hand_over(after, self._outer)
        tracers = [x for x in after if is_tracer_of(self._inner(), x)]
        if any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in tracers):
            raise TypeError("accelerate: a Ref cannot outlive the call that makes it. Pass it in.")
        self._fill = after.take_out(tracers)
        return tracers

    def finish(self, values: list[Any]) -> Any:
        self._fill([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in values])
        return self._result[0]

    def undo(self) -> bool:
        self._result.clear()
        is_as_it_was = self._before.undo(self._inner(), frameworks.models(self._before))
        return is_as_it_was and self._random_states == _random_states()


def _random_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _level() -> Any:
    return get_opaque_trace_state(), settings.ambient.value


@contextlib.contextmanager
def _entered() -> Iterator[None]:
    token = _innermost.set(_level())
    try:
        yield
    finally:
        _innermost.reset(token)


@functools.lru_cache(maxsize=256)
def _report(name: str, reason: str) -> None:
    logging.getLogger("jax_cudnn_ops").warning(
        "accelerate: %s ran unchanged, because tracing it raised %s. "
        "Wrap only the part of it that JAX can trace.",
        name,
        reason,
    )
