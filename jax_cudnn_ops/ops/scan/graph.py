"""A scan's body as a graph of values, with its calls inlined and each value's kind known."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params

from jax_cudnn_ops.core import Shape, accumulator, functions, sharding, type_of
from jax_cudnn_ops.core.explanation import equations
from jax_cudnn_ops.ops.scan import operations
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, Step

_CALLS = {"jit", "closed_call"}
_CALLS_WITH_RULES = {"custom_jvp_call", "custom_vjp_call", "remat2"}
_numbers = itertools.count()


class Kind(enum.IntEnum):
    """What a value depends on. One that is made of others has the greatest of their kinds."""

    CONSTANT = enum.auto()  # No operand of the loop.
    FIXED = enum.auto()
    STEPWISE = enum.auto()
    RECURRENT = enum.auto()


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    kind: Kind
    maker: "Equation | None" = None
    constant: Any = None

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def op(self) -> str | None:
        return self.maker.name if self.maker else None

    @property
    def operands(self) -> Sequence["Value"]:
        return self.maker.operands if self.maker else ()

    @property
    def params(self) -> Mapping[str, Any]:
        return self.maker.eqn.params if self.maker else {}


@dataclasses.dataclass(eq=False)
class Equation:
    eqn: JaxprEqn
    operands: Sequence[Value]
    results: Sequence[Value] = ()
    number: int = dataclasses.field(default_factory=_numbers.__next__)  # Above its operands'.

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def bind(self, *operands: Array, **changes: Any) -> list[Array]:
        primitive = self.eqn.primitive
        found = primitive.bind(*operands, **primitive.get_bind_params(self.eqn.params | changes))
        return found if primitive.multiple_results else [found]

    def bind_plainly(self, *operands: Array, **changes: Any) -> list[Array]:
        """On any mesh, or none, whichever it was traced on."""
        plain = {name: None for name in ("sharding", "out_sharding") if name in self.eqn.params}
        return self.bind(*sharding.vary_together(operands), **plain, **changes)

    def bind_in_context(self, *operands: Array) -> list[Array]:
        with self.eqn.ctx.manager:
            return self.bind(*operands)


class Graph:
    """The body of `loop`.

    One that is `differentiable` keeps the calls that bring their own derivatives. Otherwise only
    what is computed matters, and the types lose their shardings. `counters` numbers the carries
    whose value in each step is known beforehand, and `sums` those that are no part of the state.
    """

    def __init__(
        self,
        loop: Loop,
        *,
        differentiable: bool,
        counters: Sequence[int] = (),
        sums: Sequence[int] = (),
    ) -> None:
        self.is_differentiable = differentiable
        self._casts: dict[Any, Sequence[Value]] = {}
        kinds = Kind.FIXED, Kind.RECURRENT, Kind.STEPWISE
        self.consts, self.carry, self.xs = (
            [Value(aval, kind) for aval in avals]
            for avals, kind in zip(loop.types, kinds, strict=True)
        )
        for number in counters:
            self.carry[number].kind = Kind.STEPWISE
        sizes = (x.size for number, x in enumerate(self.carry) if number not in sums)
        self.state_size = max(sizes, default=0)
        self.next, self.ys = loop.results(self._inline(loop.body, self.inputs))
        self.equations = ancestors(self.outputs)
        operands = (x for equation in self.equations for x in equation.operands)
        self.uses = collections.Counter([*operands, *self.outputs])

    @property
    def inputs(self) -> list[Value]:
        return [*self.consts, *self.carry, *self.xs]

    @property
    def outputs(self) -> list[Value]:
        return [*self.next, *self.ys]

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """Those, and all that is made of them."""
        found = set(values)
        for equation in self.equations:
            if found.intersection(equation.operands):
                found.update(equation.results)
        return found

    def _inline(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = (
            (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        )
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Value(var.aval, Kind.CONSTANT, constant=const)

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return Value(atom.aval, Kind.CONSTANT, constant=atom.val)
            return values[atom]

        for eqn in jaxpr.eqns:
            results = self._add(eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def call(self, f: Callable[..., Any], *operands: Value) -> list[Value]:
        types = [x.aval if self.is_differentiable else type_of(x) for x in operands]
        return self._inline(jax.make_jaxpr(f)(*types), operands)

    def _add(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        name, kind = eqn.primitive.name, max((x.kind for x in operands), default=Kind.CONSTANT)
        if name in _CALLS or (name in _CALLS_WITH_RULES and not self.is_differentiable):
            return self._inline(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], operands)
        if name == "dot_general" and (parts := self._split_product(eqn, operands)):
            return parts
        if not self.is_differentiable and (simpler := self._simplify(eqn, operands, kind)):
            return simpler
        if name == "convert_element_type" and not self.is_differentiable:
            key = operands[0], eqn.params["new_dtype"]
            return self._casts.setdefault(key, self._make(eqn, operands, kind))
        return self._make(eqn, operands, kind)

    def _make(self, eqn: JaxprEqn, operands: list[Value], kind: Kind) -> Sequence[Value]:
        equation = Equation(eqn, operands)
        equation.results = [Value(var.aval, kind, equation) for var in eqn.outvars]
        return equation.results

    def _simplify(self, eqn: JaxprEqn, operands: list[Value], kind: Kind) -> Sequence[Value] | None:
        name, params = eqn.primitive.name, eqn.params
        if name in operations.IDENTITIES or _keeps_its_bits(eqn):
            return operands
        if name in operations.UNSET:
            return self.call(functools.partial(jnp.zeros_like, type_of(eqn.outvars[0].aval)))
        if kind <= Kind.FIXED:
            return None
        if name == "dot_general" and is_thin(eqn, self.state_size):
            return self.call(functools.partial(_sum_of_products, eqn), *operands)
        if name in operations.SUMS and (joined := self._join_reductions(*operands)):
            return [joined]
        if name == "cond" and is_cheap(eqn):
            index, *rest = operands
            cases = zip(*(self._inline(branch, rest) for branch in params["branches"]), strict=True)
            return [self.call(lax.select_n, index, *each)[0] for each in cases]
        return None

    def _join_reductions(self, a: Value, b: Value) -> Value | None:
        """`x.sum(axes) + y.sum(axes)` as one sum, also through changes of shape."""
        if not a.maker or a.op not in ("broadcast_in_dim", "reduce_sum", "reshape", "transpose"):
            return None
        if (a.op, a.params, a.kind) != (b.op, b.params, b.kind) or a.dtype != accumulator(a.dtype):
            return None
        x, y = a.operands[0], b.operands[0]
        if x.shape != y.shape:
            return None
        inner = self.call(lax.add, x, y)[0] if a.op == "reduce_sum" else self._join_reductions(x, y)
        return inner and self._add(a.maker.eqn, [inner])[0]

    def _split_product(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value] | None:
        """`concatenate([x, h]) @ W` as a sum of two products, of which one can leave the loop."""
        contracted, _ = eqn.params["dimension_numbers"]
        for side, (joined, weight) in enumerate([operands, operands[::-1]]):
            is_joined = joined.op == "concatenate" and is_inexact(joined)
            if not is_joined or tuple(contracted[side]) != (joined.params["dimension"],):
                continue
            is_mixed = len({x.kind == Kind.RECURRENT for x in joined.operands}) == 2
            is_sharded = self.is_differentiable and any(weight.aval.sharding.spec)
            if weight.kind > Kind.FIXED or not is_mixed or is_sharded:
                continue
            sizes = [x.shape[contracted[side][0]] for x in joined.operands]
            product = functools.partial(_product_of_parts, Equation(eqn, ()), side, sizes)
            return self.call(product, weight, *joined.operands)
        return None


def _product_of_parts(
    dot: Equation, side: int, sizes: list[int], weight: Array, *parts: Array
) -> Array:
    (axis,) = dot.eqn.params["dimension_numbers"][0][1 - side]
    pairs = zip(parts, lax.split(weight, sizes, axis), strict=True)
    return functools.reduce(
        lax.add, (dot.bind(*(pair[::-1] if side else pair))[0] for pair in pairs)
    )


def _keeps_its_bits(eqn: Any) -> bool:
    """`jax.checkpoint` adds such a rounding to what it saves."""
    if eqn.primitive.name != "reduce_precision":
        return False
    info = jnp.finfo(eqn.outvars[0].aval.dtype)
    return eqn.params["exponent_bits"] >= info.nexp and eqn.params["mantissa_bits"] >= info.nmant


def count_terms(dot: Any) -> int:
    """In each element of a product."""
    (contracted, _), _ = dot.params["dimension_numbers"]
    return math.prod(dot.invars[0].aval.shape[axis] for axis in contracted)


def is_thin(dot: Any, state_size: int) -> bool:
    """Whether a product has no more terms than the state has elements, as an outer one may."""
    return count_terms(dot) * math.prod(dot.outvars[0].aval.shape) <= state_size


def _sum_of_products(dot: Any, lhs: Array, rhs: Array) -> Array:
    """With the axes in the order of the larger factor, which is likely that of the state."""
    contracted, batch = dot.params["dimension_numbers"]
    names = [[(side, axis) for axis in range(x.ndim)] for side, x in enumerate((lhs, rhs))]
    for left, right in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        names[1][right] = names[0][left]
    summed = [names[0][axis] for axis in contracted[0]]
    every = dict.fromkeys([*(names[0][axis] for axis in batch[0]), *names[0], *names[1]])
    kept = [name for name in every if name not in summed]
    order = list(dict.fromkeys([*names[rhs.size > lhs.size], *kept])) if summed else kept
    dtype = dot.outvars[0].aval.dtype

    def aligned(x: Array, own: list[Any]) -> Array:
        x = x.astype(accumulator(dtype)).transpose([own.index(n) for n in order if n in own])
        return lax.expand_dims(x, [axis for axis, n in enumerate(order) if n not in own])

    terms = aligned(lhs, names[0]) * aligned(rhs, names[1])
    sums = terms.sum(list(map(order.index, summed)), terms.dtype) if summed else terms
    return sums.transpose([[n for n in order if n in kept].index(n) for n in kept]).astype(dtype)


def is_cheap(eqn: JaxprEqn) -> bool:
    """Whether it is elementwise or structural, or a call or a choice of such equations."""
    allowed = {*operations.CHEAP, *_CALLS, *_CALLS_WITH_RULES, "cond"}
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in equations(jaxpr))
    return all(each.primitive.name in allowed for each in (eqn, *inner))


def ancestors(values: Iterable[Value], known: Any = ()) -> list[Equation]:
    """The equations that make `values` from those that are `known`, in order."""
    found: set[Equation] = set()
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in known and value.maker and value.maker not in found:
            found.add(value.maker)
            pending += value.operands
    return sorted(found, key=lambda equation: equation.number)


def evaluate(
    values: Sequence[Value],
    known: dict[Value, Array],
    apply: Callable[..., list[Array]] = Equation.bind_in_context,
) -> list[Array]:
    """Computes `values` by `apply(equation, *operands)`, and adds to `known` on the way."""

    def read(value: Value) -> Array:
        return known[value] if value.constant is None else value.constant

    for equation in ancestors(values, known):
        results = apply(equation, *map(read, equation.operands))
        for value, array in zip(equation.results, results, strict=True):
            known.setdefault(value, array)
    return [jnp.asarray(read(value)) for value in values]


@functions.cached
def plain_step(loop: Loop) -> Step:
    """`loop.step`, for operands that lack the mesh or the varying axes of its types."""
    graph = Graph(loop, differentiable=False, sums=range(loop.num_carry))

    def step(consts: Arrays, carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        known = dict(zip(graph.inputs, (*consts, *carry, *xs), strict=True))
        found = evaluate(graph.outputs, known, Equation.bind_plainly)
        return sharding.vary_together((carry, loop.results(found)))[1]

    return step


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, np.inexact)
