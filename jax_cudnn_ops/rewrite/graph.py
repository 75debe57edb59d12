"""A jaxpr as a graph that rules can walk both ways, with its small calls inlined."""

import collections
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

T = TypeVar("T")
Atom = Any  # A `Var` or a `Literal`.

VIEWS = frozenset({"broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "transpose"})
"""These only arrange their operand's elements."""
CAST = "convert_element_type"

_LONGEST_INLINED = 48  # Equations. A longer function stays a call, which JAX compiles once.
_WHOLE = ("_map_coordinates", "_resize")  # A rule takes such a call as it is.
_SOFTMAX_RULE = f"_softmax_jvp at {os.path.dirname(jax.__file__)}{os.sep}"
_FOLDED: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys([*VIEWS, CAST, "stop_gradient"], lambda x: x),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "max": np.maximum,
    "min": np.minimum,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


class Mismatch(Exception):
    """What a rule is looking at is not its pattern."""


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


def required(value: T | None) -> T:
    if value is None:
        raise Mismatch
    return value


def find(name: str, eqns: Iterable[JaxprEqn]) -> JaxprEqn:
    """The first that has this primitive."""
    return required(next((eqn for eqn in eqns if eqn.primitive.name == name), None))


def shape_of(x: Atom) -> tuple[int, ...]:
    return x.aval.shape


def dtype_of(x: Atom) -> np.dtype:
    return x.aval.dtype


class Graph:
    """Equations that nothing reads are not part of it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.source = jaxpr
        self._parts = {eqn: list(_inlined(eqn)) for eqn in jaxpr.eqns}
        self.eqns = _live([eqn for part in self._parts.values() for eqn in part], jaxpr.outvars)
        self._places = {eqn: place for place, eqn in enumerate(self.eqns)}
        self._makers = {y: eqn for eqn in self.eqns for y in eqn.outvars}
        self._readers: dict[Var, dict[JaxprEqn | None, None]] = collections.defaultdict(dict)
        self._constants: dict[Var, Any] = {}
        self._fixed: set[Var] = set()
        self._changes: dict[JaxprEqn, JaxprEqn | None] = {}
        self._note_reader(None, jaxpr.outvars)
        for eqn in self.eqns:
            self._note_reader(eqn, eqn.invars)
            self._fold(eqn)

    def maker(self, x: Atom, *names: str) -> JaxprEqn | None:
        """None for an input, a replaced result, or a primitive that is not among any `names`."""
        eqn = self._makers.get(x) if isinstance(x, Var) else None
        return eqn if eqn and (not names or eqn.primitive.name in names) else None

    def readers(self, x: Var) -> list[JaxprEqn | None]:
        """None stands for the caller of the jaxpr."""
        return list(self._readers[x])

    def only_reader(self, x: Var, *names: str) -> JaxprEqn | None:
        eqn = next(iter(self._readers[x])) if len(self._readers[x]) == 1 else None
        return eqn if eqn and eqn in self and eqn.primitive.name in names else None

    def is_read_outside(self, x: Atom, region: Collection[JaxprEqn]) -> bool:
        return any(eqn not in region for eqn in self._readers[x])

    def __contains__(self, eqn: object) -> bool:
        """Whether it is one of the jaxpr's own, which no rule has taken."""
        return eqn in self._places and eqn not in self._changes

    def place(self, eqn: JaxprEqn) -> int:
        return self._places[eqn]

    def constant(self, x: Atom) -> Any:
        """The Python number that fills `x`, or None."""
        if isinstance(x, Literal):
            is_number = not shape_of(x) and dtype_of(x) != jax.dtypes.float0
            return np.asarray(x.val).item() if is_number else None
        return self._constants.get(x)

    def is_fixed(self, x: Atom) -> bool:
        """Whether it depends on no input."""
        return isinstance(x, Literal) or x in self._fixed

    def between(self, operands: Iterable[Atom], results: Iterable[Atom]) -> list[JaxprEqn]:
        """The equations that make `results` from `operands`, in order."""
        seen, found, todo = set(_variables(operands)), set(), _variables(results)
        while todo:
            if (x := todo.pop()) not in seen and (eqn := self.maker(x)):
                seen.add(x)
                found.add(eqn)
                todo += _variables(eqn.invars)
        return sorted(found, key=self.place)

    def before(self, x: Atom, through: Collection[str], most: int = 64) -> Iterator[JaxprEqn]:
        """The equations that `x` comes from, nearest first. It looks behind those in `through`."""
        return _search([self.maker(x)], lambda eqn: map(self.maker, eqn.invars), through, most)

    def after(self, x: Var, through: Collection[str], most: int = 64) -> Iterator[JaxprEqn]:
        """The same for those that follow from `x`."""

        def readers(results: Sequence[Var]) -> list[JaxprEqn | None]:
            return [eqn for y in results for eqn in self._readers[y] if eqn in self]

        return _search(readers([x]), lambda eqn: readers(eqn.outvars), through, most)

    def extract(self, operands: Sequence[Var], results: Sequence[Atom]) -> Jaxpr:
        eqns, names = self.between(operands, results), self.source.debug_info.with_unknown_names()
        return Jaxpr([], operands, results, eqns, debug_info=names)

    def replace(self, region: Sequence[JaxprEqn], call: JaxprEqn) -> None:
        """Lets `call` make its results, in the place of the last equation of `region`."""
        results = set(call.outvars)
        self._note_reader(call, call.invars)
        for eqn in reversed(region):
            if not any(self._readers[y] for y in eqn.outvars if y not in results):
                self._changes[eqn] = call if eqn is region[-1] else None
                for x in _variables(eqn.invars):
                    self._readers[x].pop(eqn, None)
        for y in results:
            del self._makers[y]

    def update(self, eqn: JaxprEqn, new: JaxprEqn) -> None:
        """`new` has the operands and results of `eqn`."""
        self._changes[eqn] = new

    def jaxpr(self) -> Jaxpr:
        """The source itself if nothing has changed. An unchanged function stays a call."""
        if not self._changes:
            return self.source
        wanted = {x for call in self._changes.values() if call for x in _variables(call.invars)}
        eqns = []
        for whole, part in self._parts.items():
            inner = {y for eqn in part for y in eqn.outvars} - set(whole.outvars)
            is_unchanged = inner.isdisjoint(wanted) and not any(e in self._changes for e in part)
            if is_unchanged and self._is_function(whole):
                eqns.append(whole)
            else:
                eqns += filter(None, (self._changes.get(eqn, eqn) for eqn in part))
        return self.source.replace(eqns=_live(_ordered(eqns), self.source.outvars))

    def _is_function(self, call: JaxprEqn) -> bool:
        """Whether it has one result that needs every operand, as the rules saw it when inlined."""
        read = {x for eqn in self._parts[call] if eqn in self for x in _variables(eqn.invars)}
        return len(call.outvars) == 1 and read.issuperset(_variables(call.invars))

    def _note_reader(self, reader: JaxprEqn | None, operands: Iterable[Atom]) -> None:
        for x in _variables(operands):
            self._readers[x][reader] = None

    def _fold(self, eqn: JaxprEqn) -> None:
        name, values = eqn.primitive.name, list(map(self.constant, eqn.invars))
        if (eqn.invars or name == "iota") and all(map(self.is_fixed, eqn.invars)):
            self._fixed.update(eqn.outvars)
        if name in _FOLDED and None not in values:
            dtype = dtype_of(eqn.outvars[0])
            if np.dtype(dtype).kind != "c" and not any(isinstance(x, complex) for x in values):
                with np.errstate(all="ignore"):
                    value = _FOLDED[name](*map(np.float64, values))
                    self._constants[eqn.outvars[0]] = value.astype(dtype).item()


def inner_jaxpr(value: Any) -> Jaxpr:
    """Some versions of JAX wrap a jaxpr with its constants."""
    return getattr(value, "jaxpr", value)


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def _search(
    first: Iterable[JaxprEqn | None],
    neighbours: Callable[[JaxprEqn], Iterable[JaxprEqn | None]],
    through: Collection[str],
    most: int,
) -> Iterator[JaxprEqn]:
    found = list(dict.fromkeys(filter(None, first)))
    for count, eqn in enumerate(found):  # It grows meanwhile.
        if count == most:
            return
        yield eqn
        if eqn.primitive.name in through:
            found += [each for each in dict.fromkeys(neighbours(eqn)) if each and each not in found]


def _live(eqns: Sequence[JaxprEqn], results: Iterable[Atom]) -> list[JaxprEqn]:
    wanted, live = set(_variables(results)), []
    for eqn in reversed(eqns):
        if eqn.effects or not wanted.isdisjoint(eqn.outvars):
            wanted.update(_variables(eqn.invars))
            live.append(eqn)
    return live[::-1]


def _ordered(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """What reads a result that is now made later, such as a norm's mean, moves behind that."""
    waiting: dict[Var, list[JaxprEqn]] = {y: [] for eqn in eqns for y in eqn.outvars}
    todo, ordered = list(reversed(eqns)), []
    while todo:
        eqn = todo.pop()
        if missing := [x for x in _variables(eqn.invars) if x in waiting]:
            waiting[missing[0]].append(eqn)
        else:
            ordered.append(eqn)
            todo += reversed([each for y in eqn.outvars for each in waiting.pop(y, ())])
    return ordered


def _inlined(call: JaxprEqn) -> Iterator[JaxprEqn]:
    body = _body(call)
    if body is None:
        yield call
        return
    names: dict[Atom, Atom]
    names = dict(zip([*body.invars, *body.outvars], [*call.invars, *call.outvars], strict=True))
    for eqn in body.eqns:
        operands = [names[x] if isinstance(x, Var) else x for x in eqn.invars]
        results = [names.setdefault(y, Var(y.aval)) for y in eqn.outvars]
        yield from _inlined(
            eqn.replace(invars=operands, outvars=results, source_info=call.source_info)
        )


def _body(call: JaxprEqn) -> Jaxpr | None:
    """Of a short call that means no more than its equations do."""
    name, params = call.primitive.name, call.params
    if name == "jit" and params["name"] not in _WHOLE and not _has_options(params):
        body = inner_jaxpr(params["jaxpr"])
    elif name == "custom_jvp_call" and _is_softmax(params["jvp_jaxpr_fun"]):
        body = inner_jaxpr(params["call_jaxpr"])
    else:
        return None
    made = set(_variables(body.outvars)) - set(body.invars)
    is_simple = len(made) == len(body.outvars) and not (call.effects or body.constvars)
    is_flat = len(call.invars) == len(body.invars)
    return body if is_simple and is_flat and len(body.eqns) <= _LONGEST_INLINED else None


def _has_options(params: Mapping[str, Any]) -> bool:
    shardings = *params["in_shardings"], *params["out_shardings"]
    others = *params["in_layouts"], *params["out_layouts"], *params["donated_invars"]
    is_sharded = any(isinstance(each, jax.sharding.Sharding) for each in shardings)
    return is_sharded or any(others) or bool(params["compiler_options_kvs"])


def _is_softmax(rule: Any) -> bool:
    """JAX's own rule is the true derivative."""
    return rule.debug_info.func_src_info.startswith(_SOFTMAX_RULE)
