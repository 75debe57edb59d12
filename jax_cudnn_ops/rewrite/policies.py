"""Lets a policy of `jax.checkpoint` save one of our ops where it would save what that replaces."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.ad_checkpoint import Recompute
from jax.extend.core import Jaxpr, Primitive

from jax_cudnn_ops.core.explanation import equations

_REPLACEMENTS = {
    "conv_general_dilated": ("conv", "conv_transpose", "quantized_conv"),
    "dot_general": ("dot_product_attention", "resize"),
}


@dataclasses.dataclass(frozen=True)
class _Policy:
    given: Callable[..., Any]
    verdicts: tuple[tuple[str, Any], ...]  # For the names of our ops' results.

    def __call__(self, primitive: Primitive, *types: Any, **params: Any) -> Any:
        verdict = dict(self.verdicts).get(params["name"]) if primitive.name == "name" else None
        return verdict or self.given(primitive, *types, **params)


def extended(policy: Callable[..., Any] | None, plain: Jaxpr) -> Callable[..., Any] | None:
    """An op is saved if the policy saves all the equations in `plain` of the kind it replaces."""
    if policy is None:
        return None
    verdicts = []
    for primitive, ops in _REPLACEMENTS.items():
        eqns = [eqn for eqn in equations(plain) if eqn.primitive.name == primitive]
        found = [policy(e.primitive, *(x.aval for x in e.invars), **e.params) for e in eqns]
        if found and not any(each is False or each is Recompute for each in found):
            verdicts += [(f"jax_cudnn_ops.{op}", found[0]) for op in ops]
    return _Policy(policy, tuple(verdicts)) if verdicts else policy
