"""Tells whether a part of a program computes what a known function does, by comparing digests."""

import contextlib
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jax_cudnn_ops.core import functions
from jax_cudnn_ops.rewrite.graph import Atom, Graph, T, inner_jaxpr

_COMMUTATIVE = {"add", "and", "eq", "max", "min", "mul", "ne", "or"}
_IRRELEVANT = {"name", "out_sharding", "sharding", "weak_type"}  # Parameters.


def cached(f: Callable[..., T]) -> Callable[..., T]:
    """For what is learnt from a known function, whose trace depends on these settings of JAX."""
    known = functions.cached(lambda _, *arguments: f(*arguments))
    settings = "jax_default_matmul_precision", "jax_enable_x64"
    return lambda *arguments: known(tuple(getattr(jax.config, s) for s in settings), *arguments)


def traced(f: Callable[..., Any], *types: Any) -> Graph:
    return Graph(jax.make_jaxpr(f)(*types).jaxpr)


def of_whole(graph: Graph, **options: Any) -> str:
    return digest(graph, graph.source.invars, graph.source.outvars, **options)


def digest(
    graph: Graph,
    operands: Sequence[Var],
    results: Sequence[Atom],
    *,
    ignored: Collection[str] = (),
    bare: Collection[str] = (),
    with_rules: bool = True,
) -> str:
    """Of how `results` follow from `operands`. That of an elementwise function holds no shape.

    Args:
        graph: what holds them.
        operands: they count by their order.
        results: likewise.
        ignored: primitives that count as their operand.
        bare: primitives whose parameters do not count.
        with_rules: whether custom derivative rules count.
    """
    known = {x: str(i) for i, x in enumerate(operands)}

    def is_known(x: Atom) -> bool:
        return isinstance(x, Var) and x in known

    def of_atom(x: Atom) -> str:
        if is_known(x):
            return known[x]
        if (value := graph.constant(x)) is not None:
            return f"={float(value) if isinstance(value, int) else value}"
        return f"other {id(x)}"

    for eqn in graph.between(operands, results):
        if graph.constant(eqn.outvars[0]) is not None and not any(map(is_known, eqn.invars)):
            continue  # It counts by its value, unless it comes from a constant operand.
        name, inputs = eqn.primitive.name, list(map(of_atom, eqn.invars))
        if name in ignored or name == "pvary":
            known.update(dict.fromkeys(eqn.outvars, inputs[0]))
            continue
        params = [] if name in bare else _parameters(eqn, with_rules)
        whole = _hash(name, params, sorted(inputs) if name in _COMMUTATIVE else inputs)
        known |= {y: f"{whole}.{i}" for i, y in enumerate(eqn.outvars) if y not in known}
    return _hash(*map(of_atom, results))


def _parameters(eqn: JaxprEqn, with_rules: bool) -> Any:
    def of_jaxpr(jaxpr: Any, with_rules: bool = with_rules) -> str:
        return of_whole(Graph(inner_jaxpr(jaxpr)), with_rules=with_rules)

    params = eqn.params
    if eqn.primitive.name == "custom_jvp_call":
        jaxprs = [params["call_jaxpr"]]
        if with_rules:  # A rule may call its own function, so those inside it do not count.
            are_zero = [False] * (len(eqn.invars) - params["num_consts"])
            # JAX keeps this trace for the derivative. If none is taken, a rule is free to raise.
            with eqn.ctx.manager, contextlib.suppress(Exception):
                jaxprs.append(params["jvp_jaxpr_fun"].call_wrapped(*are_zero)[0])
        return [of_jaxpr(jaxpr, False) for jaxpr in jaxprs]
    if eqn.primitive.name == "jit":
        return of_jaxpr(params["jaxpr"])
    return [
        (key, of_jaxpr(value) if isinstance(value, Jaxpr | ClosedJaxpr) else repr(value))
        for key, value in sorted(params.items())
        if key not in _IRRELEVANT
    ]


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
