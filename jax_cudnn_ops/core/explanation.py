"""The record of which backend each op of a function takes, and why."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_cudnn_ops.core import neighbours

_ORDER = ("native", "cudnn", "xla")
_WHY_TAKEN = {
    "native": "our own kernel is the fastest on this kind of case",
    "cudnn": "cuDNN is the fastest on this kind of case",
}

reporters: dict[Primitive, Callable[[JaxprEqn, int, list[bool], bool], Jaxpr]] = {}
"""Each adds to an equation's `Record` the backend that lowering would take, and gives its program.

It gets the number of devices, whether each operand lies in memory, and whether to ask the GPU.
"""


@dataclasses.dataclass(frozen=True)
class Decision:
    op: str
    shapes: tuple[tuple[int, ...], ...]
    implementation: str
    reason: str
    source: str


@dataclasses.dataclass(eq=False)
class Record:
    """What has become of one call of a public function so far."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    request: str | None  # How the user named a backend, or why `accelerate` left it alone.
    source: str
    passed_over: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # With reasons.
    taken: set[str] = dataclasses.field(default_factory=set)  # By the call's primitives.
    needs: Any = ()  # What its best backend asks of the program around it.

    def decision(self) -> Decision:
        if not self.taken:
            reason = "the program needs no kernel for it"
            return Decision(self.op, self.shapes, "xla", reason, self.source)
        taken = sorted(self.taken, key=_ORDER.index)
        best, worst = taken[0], taken[-1]
        reasons = [why for name, why in self.passed_over if name in _ORDER[: _ORDER.index(worst)]]
        if self.request or best != "xla":
            reasons.append(self.request or _WHY_TAKEN[best])
        if best != worst:
            reasons.append(f"a part of it runs on {worst}")
        reason = "; ".join(dict.fromkeys(reasons)) or "the arrays are empty"
        return Decision(self.op, self.shapes, best, reason, self.source)


class Explanation(tuple[Decision, ...]):
    """Decisions in the order of tracing. Prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jax_cudnn_ops calls"
        rows = [("op", "shapes", "on a GPU", "source", "reason")]
        for d in self:
            shapes = " ".join(map(str, d.shapes))
            rows.append((d.op, shapes, d.implementation, os.path.basename(d.source), d.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Log:
    """Hashed by identity, so that each `explain` traces jitted functions anew."""

    def __init__(self) -> None:
        self.records: list[Record] = []


active_log = jax.make_user_context(None)


def trace_with_records(f: Callable[..., Any], *args: Any, asks_gpu: bool = True) -> list[Record]:
    """Traces `f`, and takes each of our primitives in it as far as its lowering would."""
    with active_log(log := Log()):
        jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    shardings = [each for eqn in equations(jaxpr) for each in eqn.params.get("in_shardings", ())]
    devices = max((getattr(each, "num_devices", 1) for each in shardings), default=1)
    _report(jaxpr, devices, [True] * len(jaxpr.invars), asks_gpu)
    return log.records


def _report(jaxpr: Jaxpr, devices: int, are_stored: list[bool], asks_gpu: bool) -> list[bool]:
    """Follows `neighbours.is_stored` from the inputs to the outputs, and reports on the way."""
    stored = set(itertools.compress(jaxpr.invars, are_stored))

    def check(atoms: Any) -> list[bool]:
        return [isinstance(x, Var) and x in stored for x in atoms]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, check(eqn.invars)
        if eqn.primitive in reporters:
            program = reporters[eqn.primitive](eqn, devices, operands, asks_gpu)
            results = _report(program, devices, operands, asks_gpu)
        elif name in neighbours.PASSING:
            results = operands
        else:
            results = [name in neighbours.STORING] * len(eqn.outvars)
            for inner in jaxprs_in_params(eqn.params):
                _report(inner, devices, [True] * len(inner.invars), asks_gpu)
        stored.update(itertools.compress(eqn.outvars, results))
    return check(jaxpr.outvars)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of inner jaxprs too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)
