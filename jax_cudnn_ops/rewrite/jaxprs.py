"""The walk over a jaxpr and those inside it, which offers each equation to the rules."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jax_cudnn_ops.core import settings
from jax_cudnn_ops.core.explanation import active_log
from jax_cudnn_ops.rewrite import matches, policies
from jax_cudnn_ops.rewrite.graph import Graph, inner_jaxpr
from jax_cudnn_ops.rewrite.rules import RULES, scan

# Other primitives hold code that may call no op, such as a kernel or a reduction's combiner.
_ENTERED = {
    "closed_call",
    "cond",
    "custom_jvp_call",
    "custom_vjp_call",
    "jit",
    "remat2",
    "scan",
    "while",
}
_HIDDEN = "JAX hides what is inside it under jax_remat3, jax_custom_vjp3 and their like"

# JAX keys its compiled programs by the identity of a jaxpr. None stands for one that is unchanged.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]]
_rewritten = weakref.WeakKeyDictionary()


def rewrite(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` itself if nothing in it is replaced."""
    graph = Graph(jaxpr)
    for eqn in graph.eqns:
        rules = RULES.get(eqn.primitive.name, ())
        if eqn in graph and not any(matches.attempt(rule, graph, eqn) for rule in rules):
            new = scan.replace(eqn) if eqn.primitive.name == "scan" else None
            if new := new or _enter(eqn):
                graph.update(eqn, new)
    return graph.jaxpr()


def _enter(eqn: JaxprEqn) -> JaxprEqn | None:
    """Rewrites the jaxprs and the derivative rules among the parameters."""
    name = eqn.primitive.name
    if name == "shard_map":
        changes = {"jaxpr": _in_shard_map(eqn)}
    elif name in _ENTERED:
        changes = {key: _rewrite_parameter(value) for key, value in eqn.params.items()}
    else:
        if name == "call_hi_primitive":
            matches.note_left_alone(matches.NearMiss(name, _HIDDEN), eqn)
        return None
    if all(value is eqn.params[key] for key, value in changes.items()):
        return None
    if name == "remat2":
        changes["policy"] = policies.extended(eqn.params["policy"], eqn.params["jaxpr"])
    return eqn.replace(params={**eqn.params, **changes, **_derivative_rules(eqn.params)})


def _rewrite_parameter(value: Any) -> Any:
    if type(value) is tuple:
        items = tuple(map(_rewrite_parameter, value))
        return value if list(map(id, items)) == list(map(id, value)) else items
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    # Under `explain`, each replacement must be traced again, to be listed.
    known = _rewritten.setdefault(value, {}) if active_log.value is None else {}
    if (setting := matches.setting()) not in known:
        inner = inner_jaxpr(value)
        new = rewrite(inner)
        closed = value.replace(jaxpr=new) if inner is not value else new
        known[setting] = None if new is inner else closed
    return known[setting] or value


def _derivative_rules(params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a custom function. JAX traces them on demand, perhaps under other options."""
    options = settings.ambient.value

    def giving_a_jaxpr(rule: Callable[..., Any], *are_zero: bool) -> tuple[Any, ...]:
        jaxpr, *rest = rule(*are_zero)
        with settings.ambient(options):
            return _rewrite_parameter(jaxpr), *rest

    def backward(rule: Callable[..., Any], *arguments: Any) -> Any:
        """Beside arrays, it takes and gives JAX's symbolic zeros."""
        results: list[Any] = []

        def arrays() -> list[jax.Array]:
            results.append(rule(*arguments))
            return [y for y in jax.tree.leaves(results) if isinstance(y, jax.Array)]

        traced = jax.make_jaxpr(arrays)()
        with settings.ambient(options):
            found = iter(jax.core.eval_jaxpr(rewrite(traced.jaxpr), traced.consts))
        return jax.tree.map(lambda y: next(found) if isinstance(y, jax.Array) else y, results[0])

    wrappers: dict[str, Any]
    wrappers = dict(jvp_jaxpr_fun=giving_a_jaxpr, fwd_jaxpr_thunk=giving_a_jaxpr, bwd=backward)
    return {
        key: linear_util.transformation2(wrapper)(params[key])
        for key, wrapper in wrappers.items()
        if key in params
    }


def _in_shard_map(eqn: JaxprEqn) -> Any:
    """The body, rewritten where its manual axes are bound, as tracing a replacement needs."""
    params, found = eqn.params, []
    enter = jax.shard_map(
        lambda: found.append(_rewrite_parameter(params["jaxpr"])),
        mesh=params["mesh"],
        in_specs=(),
        out_specs=jax.P(),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.make_jaxpr(enter)()
    return found[0]
