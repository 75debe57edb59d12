"""The choice of implementation for one call of a public function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import Decision, active_log
from jax_cudnn_ops.core.settings import Options

Result = TypeVar("Result")
Objection = Callable[[], str | None]
"""Why `"auto"` should pass over a route, or None. It sees static shapes only."""


class Kernel(NamedTuple):
    """The route on our own kernels, which `"auto"` prefers to cuDNN's."""

    compute: Callable[[Options], Any]
    objection: Objection


def dispatch(
    op: str,
    compute: Callable[[Options], Result],
    operands: Sequence[Array],
    implementation: str | None,
    objection: Objection,
    kernel: Kernel | None = None,
    *,
    sizes: Sequence[Any] = (),
) -> Result:
    """Calls `compute`, or that of `kernel`, with options whose implementation is settled.

    The options are read here, once: lowering and transposition happen outside the `with` block.
    `sizes` are those that the op takes beside its operands' shapes.
    """
    ambient = settings.ambient.value
    if implementation is None:
        requested, reason = ambient.implementation, "set by options()"
    else:
        requested, reason = settings.check_implementation(op, implementation), "requested"
    if requested == "native" and kernel is None:
        if implementation is not None:
            raise unsupported(op, "there is no native kernel for this op")
        requested = "auto"
    options = ambient.using(requested)
    all_sizes = [*sizes, *(size for x in operands for size in x.shape)]
    is_symbolic = any(map(jax.export.is_symbolic_dim, all_sizes))
    if is_symbolic and options.provider:
        raise unsupported(op, f"{options.provider} needs static shapes")

    runs_on = requested
    if requested == "auto":
        runs_on, reason = _choose(operands, is_symbolic, objection, kernel)
    route = kernel.compute if kernel and runs_on == "native" else compute
    if (log := active_log.value) is not None:
        if requested == "auto" and runs_on != "xla":
            try:
                jax.eval_shape(lambda: route(options.using(runs_on)))
            except UnsupportedError as limit:
                runs_on, reason = "xla", str(limit)
        log.decisions.append(Decision(op, tuple(x.shape for x in operands), runs_on, reason))
    try:
        return compute(options.using("xla")) if runs_on == "xla" else route(options)
    except UnsupportedError as limit:
        raise unsupported(op, str(limit)) from None


def unsupported(op: str, limit: str) -> UnsupportedError:
    return UnsupportedError(f'{op}: {limit}. Pass implementation="auto" or "xla".')


def _choose(
    operands: Sequence[Array], is_symbolic: bool, objection: Objection, kernel: Kernel | None
) -> tuple[str, str]:
    """What `"auto"` takes, and why."""
    if is_symbolic:
        return "xla", "the shapes are symbolic"
    if not any(x.size for x in operands):
        return "xla", "the arrays are empty"
    if not any(x.dtype in FLOATS for x in operands):
        return "xla", f"cuDNN does not take {operands[0].dtype}"
    against_kernel = kernel and kernel.objection()
    if kernel and not against_kernel:
        return "native", "our own kernel is the fastest on this kind of case"
    against = objection()
    reason = against or "cuDNN matches or beats XLA on this kind of case"
    reasons = [against_kernel, reason] if against_kernel and against_kernel != reason else [reason]
    return "xla" if against else "cudnn", "; ".join(reasons)
