"""Swaps equations of a jaxpr, and of those inside it, for calls of our ops."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jax_cudnn_ops.core import functions, patches, settings, sharding
from jax_cudnn_ops.core.explanation import active_log, trace_with_records
from jax_cudnn_ops.rewrite.rules import convolution, lstm, pooling, scan

_RULES = {**convolution.RULES, **pooling.RULES}
_WRAPPED = lstm.RULES  # For primitives inside a call, which is replaced whole.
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

# JAX keys its compiled programs by the identity of a jaxpr. None stands for one that is unchanged.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]]
_rewritten = weakref.WeakKeyDictionary()


def rewrite(jaxpr: Jaxpr) -> Jaxpr:
    """Returns `jaxpr` itself if nothing in it is replaced."""
    readers = collections.defaultdict(list)
    for reader, atoms in [*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)]:
        for atom in atoms:
            if isinstance(atom, Var):
                readers[atom].append(reader)

    eqns, absorbed = [], set()
    constants: set[Var] = set()
    for eqn in jaxpr.eqns:
        if id(eqn) in absorbed:
            continue
        is_constant = all(isinstance(x, Literal) or x in constants for x in eqn.invars)
        constants.update(eqn.outvars if is_constant and eqn.invars else ())
        if eqn.primitive.name == "scan":
            eqns.append(scan.replace(eqn) or _enter(eqn))
        elif call := lstm.inner_call(eqn):
            eqns.append(_replace(eqn.replace(primitive=call.primitive, params=call.params)) or eqn)
        elif eqn.primitive.name not in _RULES:
            eqns.append(_enter(eqn))
        elif is_constant:  # XLA folds it. Flax counts a window's pixels so.
            eqns.append(eqn)
        elif (division := pooling.division_to_mean(eqn, readers[eqn.outvars[0]])) and (
            mean := _replace(eqn.replace(outvars=division.outvars), is_mean=True)
        ):
            absorbed.add(id(division))
            eqns.append(mean)
        else:
            eqns.append(_replace(eqn) or eqn)
    is_same = list(map(id, eqns)) == list(map(id, jaxpr.eqns))
    return jaxpr if is_same else jaxpr.replace(eqns=eqns)


def _enter(eqn: JaxprEqn) -> JaxprEqn:
    """Rewrites the jaxprs among the parameters. Custom derivative rules are not among them."""
    if eqn.primitive.name == "shard_map":
        changes = {"jaxpr": _in_shard_map(eqn)}
    elif eqn.primitive.name in _ENTERED:
        changes = {name: _rewrite_parameter(value) for name, value in eqn.params.items()}
    else:
        return eqn
    is_same = all(value is eqn.params[name] for name, value in changes.items())
    return eqn if is_same else eqn.replace(params={**eqn.params, **changes})


def _rewrite_parameter(value: Any) -> Any:
    if type(value) is tuple:
        items = tuple(map(_rewrite_parameter, value))
        return value if list(map(id, items)) == list(map(id, value)) else items
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    # Under `explain`, each replacement must be traced again, to be listed.
    known = _rewritten.setdefault(value, {}) if active_log.value is None else {}
    if (setting := _setting()) not in known:
        inner = value.jaxpr if isinstance(value, ClosedJaxpr) else value
        new = rewrite(inner)
        closed = value.replace(jaxpr=new) if inner is not value else new
        known[setting] = None if new is inner else closed
    return known[setting] or value


def _setting() -> Any:
    """What else a replacement depends on."""
    return settings.ambient.value, patches.of_products()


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


def _replace(eqn: JaxprEqn, **more: Any) -> JaxprEqn | None:
    """A `jit` equation in the place of `eqn`, unless that is left to XLA."""
    avals: tuple[Any, ...] = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
    sizes = [size for aval in avals for size in aval.shape]
    is_static = all(isinstance(size, int) and size > 0 for size in sizes)
    if not is_static or sharding.is_half_manual(avals):
        return None
    params, log = tuple({**eqn.params, **more}.items()), active_log.value
    inputs, outputs = avals[: len(eqn.invars)], avals[len(eqn.invars) :]
    with eqn.ctx.manager, jax.disable_jit(False):
        found = _replacement(eqn.primitive.name, inputs, outputs, params, _setting())
        if found is None:
            return None
        f, call = found
        if log is not None:
            call = _as_jit(lambda *operands: f(*operands), inputs)  # Anew, to be listed.
            log.records[-1].shapes = tuple(aval.shape for aval in inputs)
    return eqn.replace(primitive=call.primitive, params=call.params)


def _as_jit(f: Callable[..., Any], inputs: tuple[Any, ...]) -> JaxprEqn:
    return jax.make_jaxpr(jax.jit(f))(*inputs).eqns[0]


@functions.cached
def _replacement(name: str, inputs: Any, outputs: Any, params: Any, setting: Any) -> Any:
    compute = (_RULES | _WRAPPED)[name](*inputs, *outputs, **dict(params))
    if compute is None:
        return None

    def accelerated(*operands: Array) -> Any:
        if len(outputs) > 1:
            return compute(*operands)
        return sharding.keep_type(compute, operands, *outputs)

    (record,) = trace_with_records(accelerated, *inputs)
    with active_log(None):
        if record.decision().implementation == "xla" and not record.awaits_gradient:
            return None
        call = _as_jit(accelerated, inputs)
    # An op may promote where `lax` does not, as a mean of integers does.
    is_same = [_type(y.aval) for y in call.outvars] == list(map(_type, outputs))
    return (accelerated, call) if is_same else None


def _type(aval: Any) -> tuple[Any, ...]:
    return aval.shape, aval.dtype, aval.weak_type
