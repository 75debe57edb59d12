"""The choice of implementation for one call of a public function."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import Array

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.core.dtypes import FLOATS
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.explanation import Decision, active_log
from jax_cudnn_ops.core.settings import Options

Result = TypeVar("Result")
Objection = Callable[[], str | None]
"""Why `"auto"` should leave a call to XLA, or None. It sees static shapes only."""


def dispatch(
    op: str,
    compute: Callable[[Options], Result],
    operands: Sequence[Array],
    implementation: str | None,
    objection: Objection,
) -> Result:
    """Calls `compute` with options whose implementation is settled.

    The options are read here, once: lowering and transposition happen outside the `with` block.
    """
    ambient = settings.ambient.value
    options, reason = _choose(op, operands, implementation, ambient, objection)
    if (log := active_log.value) is not None:
        if options.implementation == "auto":
            try:
                jax.eval_shape(lambda: compute(options.using("cudnn")))
            except UnsupportedError as limit:
                options, reason = options.using("xla"), str(limit)
        runs_on = "xla" if options.implementation == "xla" else "cudnn"
        log.decisions.append(Decision(op, tuple(x.shape for x in operands), runs_on, reason))
    try:
        return compute(options)
    except UnsupportedError as limit:
        raise unsupported(op, str(limit)) from None


def unsupported(op: str, limit: str) -> UnsupportedError:
    return UnsupportedError(f'{op}: {limit}. Pass implementation="auto" or "xla".')


def _choose(
    op: str,
    operands: Sequence[Array],
    implementation: str | None,
    ambient: Options,
    objection: Objection,
) -> tuple[Options, str]:
    if implementation is None:
        requested, reason = ambient.implementation, "set by options()"
    else:
        requested, reason = settings.check_implementation(op, implementation), "requested"
    if implementation == "native":
        raise unsupported(op, "there is no native kernel for this op")
    if requested == "xla":
        return ambient.using("xla"), reason

    symbolic = any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape)
    if requested == "cudnn":
        if symbolic:
            raise unsupported(op, "cuDNN needs static shapes")
        return ambient.using("cudnn"), reason

    if symbolic:
        against: str | None = "the shapes are symbolic"
    elif not any(x.size for x in operands):
        against = "the arrays are empty"
    elif not any(x.dtype in FLOATS for x in operands):
        against = f"cuDNN does not take {operands[0].dtype}"
    else:
        against = objection()
    if against:
        return ambient.using("xla"), against
    return ambient.using("auto"), "cuDNN matches or beats XLA on this kind of case"
