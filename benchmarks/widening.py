"""Runs a program in float32 wherever it asks for bfloat16, to tell rounding from a fault."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from benchmarks.measure import Function

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # And the parameter that has the body.


def in_float32(f: Function) -> Function:
    """`f` must take its own gradients, and its loops must hold no bfloat16."""

    def widened(*inputs: Any) -> Any:
        program, results = jax.make_jaxpr(f, return_shape=True)(*inputs)
        found = _evaluate(program, jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return widened


def _evaluate(program: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *operands], strict=True))

    def read(x: Any) -> Any:
        value = x.val if isinstance(x, Literal) else values[x]
        return jnp.asarray(value, jnp.float32) if x.aval.dtype == jnp.bfloat16 else value

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in _CALLS:
            results = _evaluate(eqn.params[_CALLS[eqn.primitive.name]], operands)
        else:
            params = {key: _wide_dtype(value) for key, value in eqn.params.items()}
            if params.get("update_jaxpr"):
                params["update_jaxpr"] = _wide_combiner(params["update_jaxpr"])
            results = jax.tree.leaves(eqn.primitive.bind(*operands, **params))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _wide_combiner(jaxpr: Any) -> Any:
    """That of a scatter, which takes two scalars."""
    scalars = [jax.ShapeDtypeStruct((), _wide_dtype(x.aval.dtype)) for x in jaxpr.invars]
    return jax.make_jaxpr(lambda *pair: _evaluate(ClosedJaxpr(jaxpr, ()), pair))(*scalars).jaxpr


def _wide_dtype(value: Any) -> Any:
    is_narrow = isinstance(value, jnp.dtype) and value == jnp.bfloat16
    return jnp.dtype(jnp.float32) if is_narrow else value
