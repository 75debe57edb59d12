"""Puts a call of our ops in the place of what a rule has matched, if that is right and faster."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import (
    Need,
    UnsupportedError,
    accumulator,
    functions,
    neighbours,
    patches,
    settings,
    sharding,
    sources,
)
from jax_cudnn_ops.core.backend import WHY_NEEDED
from jax_cudnn_ops.core.explanation import Record, active_log, trace_with_records
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import Atom, Graph, Mismatch, dtype_of, shape_of

TOO_LATE = "its gradient is already taken; write grad(accelerate(f)), or accelerate the model"


@dataclasses.dataclass(frozen=True)
class Match:
    """`results` are `function(*operands, **params)`, which calls one of our ops.

    The function may raise `UnsupportedError` with a reason to leave the match alone.

    Attributes:
        op: its name in `explain`.
        dtype: that in which it computes, if it spans casts.
        is_worthwhile: whether even the op's reference is faster than what it replaces.
        is_needed: whether XLA may refuse what it replaces, so that no option leaves it alone.
        is_harmless: whether the op's reference is what it replaces.
        keeps_types: whether it runs a part of the program, whose Explicit axes must stay so.
        fallback: a smaller match to try if this one is refused.
    """

    op: str
    operands: Sequence[Atom]
    results: Sequence[Var]
    function: Callable[..., Any]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dtype: Any = None
    is_worthwhile: bool = False
    is_needed: bool = False
    is_harmless: bool = False
    keeps_types: bool = False
    fallback: "Match | None" = None


class NearMiss(Exception):
    """A rule has found its op, but in a form that it must leave alone."""

    def __init__(self, op: str, reason: str, *operands: Atom) -> None:
        self.op, self.reason, self.operands = op, reason, operands


Rule = Callable[[Graph, JaxprEqn], Match]
"""Looks at the program around one equation. It raises `Mismatch` or `NearMiss`, or succeeds."""


@contextlib.contextmanager
def _usual_modes() -> Iterator[None]:
    """The caller's strict modes are meant for the caller's own code."""
    with (
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@_usual_modes()
def attempt(rule: Rule, graph: Graph, eqn: JaxprEqn) -> bool:
    """Returns whether the graph has changed."""
    try:
        _replace(graph, rule(graph, eqn), eqn)
    except Mismatch:
        return False
    except NearMiss as miss:
        note_left_alone(miss, eqn)
        return False
    return True


def _replace(graph: Graph, match: Match, anchor: JaxprEqn) -> None:
    region = graph.between(match.operands, match.results)
    try:
        _check(graph, match, region)
        call = _needed_call if match.is_needed else _call
        graph.replace(region, call(graph, match, region, anchor))
    except (Mismatch, UnsupportedError) as refusal:
        if match.fallback is not None:
            _replace(graph, match.fallback, anchor)
        elif isinstance(refusal, UnsupportedError):
            raise NearMiss(match.op, refusal.limit, *match.operands[:2]) from None
        else:
            raise


def _needed_call(graph: Graph, match: Match, *place: Any) -> JaxprEqn:
    """What the backend in the options refuses runs as under `"auto"`."""
    with contextlib.suppress(UnsupportedError):
        return _call(graph, match, *place)
    with settings.options(implementation="auto"):
        return _call(graph, match, *place)


def note_left_alone(miss: NearMiss, eqn: JaxprEqn) -> None:
    if log := active_log.value:
        shapes, source = tuple(map(shape_of, miss.operands)), sources.line(eqn.source_info)
        log.records.append(Record(miss.op, shapes, miss.reason, source, taken={"xla"}))


def is_differentiated(eqn: JaxprEqn) -> bool:
    return "jvp(" in str(eqn.source_info.name_stack)


def leaks(graph: Graph, region: Sequence[JaxprEqn], results: Sequence[Var]) -> list[Var]:
    """The values that XLA would still compute, other than constants and views of an operand."""
    inside, costly = set(region), set[Var]()
    for eqn in region:
        if not layouts.is_view(eqn) or (isinstance(x := eqn.invars[0], Var) and x in costly):
            costly.update(y for y in eqn.outvars if not graph.is_fixed(y))
    values = [y for eqn in region for y in eqn.outvars if y in costly and y not in results]
    return [y for y in values if graph.is_read_outside(y, inside)]


def setting() -> Any:
    """What else a replacement depends on."""
    return settings.ambient.value, patches.of_products()


def _check(graph: Graph, match: Match, region: Sequence[JaxprEqn]) -> None:
    ends: list[Any] = [x.aval for x in (*match.operands, *match.results)]
    if not all(isinstance(size, int) and size > 0 for x in ends for size in x.shape):
        raise UnsupportedError("a shape is empty or symbolic")
    if sharding.is_half_manual(ends):
        raise UnsupportedError("inside shard_map, it is still sharded along an Explicit axis")
    if leaks(graph, region, match.results):
        is_late = any(map(is_differentiated, region))
        raise UnsupportedError(TOO_LATE if is_late else "something else reads a value inside it")
    if match.dtype is not None:
        wide = accumulator(match.dtype)
        given = {x.dtype for x in ends if x.dtype.itemsize <= wide.itemsize}
        values: list[Any] = [y for eqn in region for y in eqn.outvars if not graph.is_fixed(y)]
        for dtype in {dtype_of(y) for y in values} - {match.dtype, wide, *given}:
            if jnp.issubdtype(dtype, jnp.floating):
                raise UnsupportedError(f"a step inside it is in {dtype}, and ours would not be")


def _call(graph: Graph, match: Match, region: Sequence[JaxprEqn], anchor: JaxprEqn) -> JaxprEqn:
    """A `jit` equation for the match."""
    inputs, outputs = (tuple(x.aval for x in xs) for xs in (match.operands, match.results))
    params, wanted = tuple(match.params.items()), None if match.keeps_types else outputs
    with anchor.ctx.manager:
        # Lowering builds all plans side by side, and under "auto" it can still take the reference.
        is_auto = settings.ambient.value.implementation == "auto"
        asks_gpu = not (is_auto and (match.is_harmless or match.is_needed))
        f, record = _replacement(match.function, params, inputs, wanted, asks_gpu, setting())
        decision = record.decision()
        may_gain = Need.GRADIENT in record.needs or (match.is_worthwhile and not record.request)
        if decision.implementation == "xla" and not (may_gain or match.is_needed):
            raise UnsupportedError(decision.reason)
        if Need.STORED_OPERAND in record.needs and not _is_stored(graph, match.operands[0], region):
            raise UnsupportedError(WHY_NEEDED[Need.STORED_OPERAND])
        with active_log(None):
            call = _as_jit(f, inputs)  # JAX keeps a trace for each of its modes, such as check_vma.
        if [_type(y.aval) for y in call.outvars] != list(map(_type, outputs)):
            raise UnsupportedError("our op would give its result another type")
        if log := active_log.value:
            call = _as_jit(lambda *operands: f(*operands), inputs)  # Anew, to be listed.
            log.records[-1].shapes = tuple(map(shape_of, match.operands[:2]))
            log.records[-1].source = sources.line(anchor.source_info)
    operands, results = list(match.operands), list(match.results)
    return call.replace(
        invars=operands, outvars=results, source_info=anchor.source_info, ctx=anchor.ctx
    )


@functions.cached
def _replacement(
    function: Any, params: Any, inputs: Any, outputs: Any, asks_gpu: bool, _: Any
) -> Any:
    def accelerated(*operands: Array) -> list[Array]:
        def compute(*operands: Array) -> list[Array]:
            return jax.tree.leaves(function(*operands, **dict(params)))

        return sharding.keep_types(compute, operands, outputs) if outputs else compute(*operands)

    (record,) = trace_with_records(accelerated, *inputs, asks_gpu=asks_gpu)
    return accelerated, record


def _as_jit(f: Callable[..., Any], inputs: tuple[Any, ...]) -> JaxprEqn:
    return jax.make_jaxpr(jax.jit(f))(*inputs).eqns[0]


def _type(aval: Any) -> tuple[Any, ...]:
    return aval.shape, aval.dtype, aval.weak_type, aval.manual_axis_type.varying


def _is_stored(graph: Graph, x: Atom, region: Sequence[JaxprEqn]) -> bool:
    """As `neighbours.is_stored`, which cannot see that XLA stores a value with two uses."""
    eqn = graph.maker(x)
    if eqn is None or graph.is_read_outside(x, region):
        return True
    if eqn.primitive.name in neighbours.PASSING:
        return _is_stored(graph, eqn.invars[0], [eqn])
    if eqn.primitive.name == "add" and not layouts.keeps_size(eqn, eqn.invars[1]):
        eqn = graph.maker(eqn.invars[0])  # A product takes its bias along.
    return eqn is not None and eqn.primitive.name in neighbours.STORING
