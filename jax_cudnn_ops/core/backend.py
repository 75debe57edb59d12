"""The choice of a backend.

Every op has an ordered list of backends, which ends in its reference. `walk` is the only function
that passes over an entry. A call's walk starts in `choose`, with the rules that need only shapes.
Its primitives carry the backends that are left, and resume the walk with the GPU's own answer when
they are lowered, differentiated or explained.
"""

import dataclasses
import enum
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import source_info_util

from jax_cudnn_ops.core import settings, sources
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import Record, active_log
from jax_cudnn_ops.core.settings import Options

Outcome = TypeVar("Outcome")
Reason = Callable[..., str | None] | str | None
"""A function of the case that gives a reason or None, or a reason that always holds."""

logger = logging.getLogger("jax_cudnn_ops")


class Need(enum.Flag):
    """What the program around a call must be like for a kernel to beat the reference."""

    NOTHING = 0
    EAGER_CALL = enum.auto()
    GRADIENT = enum.auto()
    STORED_OPERAND = enum.auto()


WHY_NEEDED = {
    Need.EAGER_CALL: "in a traced program, XLA can fuse it with its neighbours",
    Need.GRADIENT: "XLA is as fast where there is no gradient",
    Need.STORED_OPERAND: "XLA can fuse it with the op that makes its operand",
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to run an op.

    Attributes:
        name: `"native"`, `"cudnn"` or `"xla"`. Several entries of a list may share a name.
        run: `(context, *operands, **params)` of the op's primitive. It raises `UnsupportedError`
            past a limit, and returns None for a case that it is not meant for. An op that is made
            of other ops' primitives has none.
        unsupported: why it cannot run a case.
        slower: why `"auto"` should pass it over.
        needs: what `"auto"` also asks of the program around the call.
    """

    name: str
    run: Any = None
    unsupported: Reason = None
    slower: Reason = None
    needs: Need = Need.NOTHING


@dataclasses.dataclass(frozen=True)
class Context:
    """What a primitive knows beside its operands. Lowering happens outside `with options()`."""

    op: str
    options: Options
    backends: tuple[str, ...]  # Those still in the running, best first.
    devices: int = 1  # Among which XLA may divide the call.
    record: Record | None = None  # Under `explain`.
    needs: Need = Need.NOTHING  # Those that are not yet known to be met.

    @property
    def backend(self) -> str:
        return self.backends[0]

    @property
    def is_required(self) -> bool:
        """Whether the user named a GPU backend, so that a limit is an error."""
        return "xla" not in self.backends

    @property
    def if_cudnn_is_required(self) -> "Context":
        """For a step that XLA would fuse with its neighbours, such as a bias after a kernel."""
        return self if self.backends == ("cudnn",) else XLA

    def given(self, met: Need) -> "Context":
        return dataclasses.replace(self, needs=self.needs & ~met) if self.needs & met else self

    def shards(self, batch: int) -> int:
        """A multiple of the number of equal shards that an axis of this size can have."""
        return math.gcd(batch, self.devices)

    def __str__(self) -> str:
        return "|".join(self.backends)  # Keeps printed jaxprs short.


XLA = Context("", Options("xla"), ("xla",))
"""Under it, every primitive inlines its reference."""


def walk(
    context: Context, backends: Sequence[Backend], attempt: Callable[[Backend], Outcome | None]
) -> Iterator[Outcome]:
    """Yields `attempt(backend)` for each backend in the running that does not refuse.

    If all refuse, it raises the last one's `UnsupportedError`, now with the op's name.
    """
    limit, has_yielded = f"there is no {context.backend} kernel for this op", False
    for backend in (b for b in backends if b.name in context.backends):
        try:
            if isinstance(backend.slower, str) and not context.is_required:
                raise UnsupportedError(backend.slower)
            if context.needs and backend.name != "xla":
                raise UnsupportedError(WHY_NEEDED[next(iter(context.needs))])
            outcome = attempt(backend)
        except UnsupportedError as refusal:
            limit, outcome = refusal.limit, None
            logger.debug("%s passes over %s: %s", context.op, backend.name, limit)
            if context.record:
                context.record.passed_over.append((backend.name, limit))
        if outcome is not None:
            if context.record and backend.name == "xla" and not has_yielded:
                context.record.taken.add("xla")  # It may be inlined, and leave no primitive.
            has_yielded = True
            yield outcome
    if not has_yielded:
        raise UnsupportedError(limit, context.op)


def choose(
    op: str,
    implementation: str | None,
    backends: Sequence[Backend],
    operands: Sequence[Array],
    *case: Any,
    sizes: Sequence[Any] = (),
    takes_any_dtype: bool = False,
) -> Context:
    """Reads the options for one call of a public function, and finds the backends that suit it.

    Args:
        op: the function's name.
        implementation: its keyword.
        backends: the op's list, without the reference.
        operands: the arrays whose shapes `explain` shows.
        *case: the arguments of each backend's `unsupported` and `slower`.
        sizes: those that the op takes beside its operands' shapes.
        takes_any_dtype: whether its own rules alone say which operands suit a kernel.
    """
    options, names = settings.ambient.value, [backend.name for backend in backends]
    if implementation is not None:
        requested = settings.check_implementation(op, implementation)
        options = dataclasses.replace(options, implementation=requested)
    elif options.implementation == "native" and "native" not in names:
        options = dataclasses.replace(options, implementation="auto")
    is_auto, record = options.implementation == "auto", None
    if (log := active_log.value) is not None:
        request = "set by options()" if implementation is None else "requested"
        shapes, source = tuple(x.shape for x in operands), sources.line(source_info_util.current())
        record = Record(op, shapes, None if is_auto else request, source)
        log.records.append(record)
    allowed = (*names, "xla") if is_auto else (options.implementation,)
    context = Context(op, options, allowed, record=record)

    def attempt(backend: Backend) -> Backend:
        if backend.name == "xla":
            return backend
        require_static([*sizes, *(size for x in operands for size in x.shape)])
        rules = [backend.unsupported]
        if is_auto:
            rules = [
                None if takes_any_dtype else _nothing_to_gain(operands),
                *rules,
                backend.slower,
            ]
        for rule in rules:
            if reason := rule(*case) if callable(rule) else rule:
                raise UnsupportedError(reason)
        return backend

    suitable = list(walk(context, [*backends, Backend("xla")], attempt))
    left = tuple(dict.fromkeys(backend.name for backend in suitable))
    needs = suitable[0].needs if is_auto else Need.NOTHING
    if record:
        record.needs = needs
    return dataclasses.replace(context, backends=left, needs=needs)


def require_static(sizes: Sequence[Any]) -> None:
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise UnsupportedError("a kernel needs static shapes, and these are symbolic")


def _nothing_to_gain(operands: Sequence[Array]) -> str | None:
    if not any(x.size for x in operands):
        return "the arrays are empty"
    if not any(x.dtype in FLOATS for x in operands):
        return f"no kernel takes {operands[0].dtype}"
    return None
