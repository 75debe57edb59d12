"""Gives each `lax.scan` that qualifies to a generated kernel."""

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.ops.scan import api, loop


def replace(eqn: JaxprEqn) -> JaxprEqn | None:
    """Most programs have loops that are not meant for a kernel, so no option makes one an error."""
    requested = settings.ambient.value.implementation
    is_possible = requested == "native" and not api.unsupported(loop.of_equation(eqn))
    with source_info_util.user_context(eqn.source_info.traceback):  # For `explain`.
        return api.replacement(eqn, None if is_possible or requested in ("auto", "xla") else "auto")
