"""Reads `gain * (x - mean) / sqrt(variance + epsilon) + shift`, however it is written, as a norm.

The axes of the mean, and those along which the gain and the shift vary, say which norm it is.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jax_cudnn_ops.core import FLOATS, accumulator
from jax_cudnn_ops.ops.norm import api
from jax_cudnn_ops.ops.norm.moments import first_along
from jax_cudnn_ops.rewrite import layouts, matches
from jax_cudnn_ops.rewrite.graph import Graph, Mismatch, dtype_of, require, required
from jax_cudnn_ops.rewrite.layouts import Factors, Layout, Origin
from jax_cudnn_ops.rewrite.matches import Match, NearMiss
from jax_cudnn_ops.rewrite.rules import moments
from jax_cudnn_ops.rewrite.rules.epilogue import Epilogue
from jax_cudnn_ops.rewrite.rules.moments import Expansion, Inverse, Polynomial, X
from jax_cudnn_ops.rewrite.rules.norm_kinds import Kind, classify

Terms = tuple[tuple[float, tuple[tuple[int, int], ...]], ...]
"""A polynomial in the operands: each term's coefficient, and its operands and their exponents."""


class Form(NamedTuple):
    result: Any
    layout: Layout
    kind: Kind
    gain: Polynomial
    shift: Polynomial


def match(graph: Graph, root: JaxprEqn) -> Match:
    require(root.primitive.name != "pow" or graph.constant(root.invars[1]) in (0.5, -0.5))
    misses = []
    for x in _candidates(graph, root):
        try:
            return _match(Expansion(graph, x), root)
        except NearMiss as miss:
            misses.append(miss)
        except Mismatch:
            continue
    raise misses[0] if misses else Mismatch


def _candidates(graph: Graph, root: JaxprEqn) -> Iterator[Var]:
    """For `x`: what is squared under the root, or what that is the deviation of."""
    for eqn in graph.before(root.invars[0], moments.STEPS | {"slice", "stack"}):
        is_square = eqn.primitive.name in ("square", "integer_pow", "pow", "mul")
        squared = eqn.invars[0] if is_square else None
        sums = (each.primitive.name for each in graph.after(eqn.outvars[0], [layouts.CAST], 4))
        if squared is not None and "reduce_sum" in sums:
            squared = _unviewed(graph, squared)
            difference = graph.maker(squared, "sub")
            found = [_unviewed(graph, difference.invars[0])] if difference else []
            yield from (x for x in (*found, squared) if _is_float(x))
            return


def _unviewed(graph: Graph, x: Any) -> Any:
    while (eqn := graph.maker(x)) and layouts.is_view(eqn):
        (before,) = eqn.invars
        if not layouts.keeps_size(eqn, before) or dtype_of(before).itemsize > dtype_of(x).itemsize:
            break
        x = before
    return x


def _is_float(x: Any) -> bool:
    return isinstance(x, Var) and dtype_of(x) in FLOATS


def _match(expansion: Expansion, root: JaxprEqn) -> Match:
    graph, x = expansion.graph, expansion.x
    inverse = _inverse(expansion, root)
    forms = list(_forms(expansion, root, inverse))
    if not forms:
        raise NearMiss("norm", "it does not divide by the root of the variance plus epsilon", x)
    # The last of the narrowest, so that a cast for the next layer stays out of it.
    form = min(reversed(forms), key=lambda form: dtype_of(form.result).itemsize)
    end = _epilogue(graph, form, expansion.space)
    others = dict.fromkeys(s for p in (form.gain, form.shift) for m in p for s, _ in m)
    arrays = [Origin(x, layouts.joined(*expansion.space)), *others, *end.addends]
    operands = [array for array, _ in arrays]
    statistics = _statistics(expansion, inverse, form.kind, operands, end.result)
    dtype = jnp.promote_types(dtype_of(x), dtype_of(form.result))

    def terms(polynomial: Polynomial) -> Terms:
        return tuple(
            (c, tuple(sorted((arrays.index(symbol), n) for symbol, n in monomial)))
            for monomial, c in polynomial.items()
        )

    results: list[Any] = [end.result, *statistics]
    params = dict(
        kind=form.kind,
        inverse=inverse,
        factors=tuple(factors for _, factors in arrays),
        affine=(terms(form.gain), terms(form.shift)),
        has_residual=bool(end.addends),
        activation=end.activation,
        dtype=dtype,
        results=((0, end.layout), *statistics.values()),
        dtypes=tuple(dtype_of(y) for y in results),
    )
    return Match(form.kind.op, operands, results, _normalise, params, dtype)


def _inverse(expansion: Expansion, root: JaxprEqn) -> Inverse:
    """That of the root. The variance may have been spread over a group's channels before it."""
    graph = expansion.graph
    for eqn in graph.after(root.outvars[0], moments.ARITHMETIC | {"integer_pow"}):
        with contextlib.suppress(Mismatch):
            if (layout := expansion.layout(eqn.outvars[0])) is not None:
                expansion.expand(eqn.outvars[0], layout)
    for (y, _), polynomial in expansion.found.items():
        if y is root.outvars[0]:
            (inverse,) = polynomial.symbols
            return inverse
    # Tell a variance with another divisor from a sum of squares.
    for (y, _), polynomial in expansion.found.items():
        squares = [c for m, c in polynomial.items() if any(s[0] == 2 for s, _ in m)]
        if y is root.invars[0] and len(squares) == 1 and 1 < squares[0] <= 2:
            raise NearMiss("norm", "its variance is not the biased one", expansion.x)
    raise Mismatch


def _forms(expansion: Expansion, root: JaxprEqn, inverse: Inverse) -> Iterator[Form]:
    """The values after the root that are a whole norm, up to the first that has several uses."""
    graph, whole = expansion.graph, layouts.union(*expansion.space)
    centre = moments.mean(inverse.square) if inverse.is_centred else Polynomial()
    standard = (Polynomial.of(X) - centre) * Polynomial.of(inverse)
    eqns = graph.after(root.outvars[0], moments.ARITHMETIC | {"integer_pow"})
    for y in (eqn.outvars[0] for eqn in sorted(eqns, key=graph.place) if eqn.outvars):
        try:
            layout = required(expansion.layout(y))
            require(layouts.union(*layout) == whole)
            total = expansion.expand(y, layout)
            gain = total * Polynomial.of(X, inverse).reciprocal()
            gain, shift = map(_free_terms, (gain, total))
            require(gain and expansion.is_close(total, gain * standard + shift))
            features = layouts.union(*(s.factors for s in gain.symbols | shift.symbols))
            kind = classify(expansion.space, inverse, features, has_shift=bool(shift))
        except Mismatch:
            continue
        yield Form(y, layout, kind, gain, shift)
        if len(graph.readers(y)) > 1:
            return


def _free_terms(polynomial: Polynomial) -> Polynomial:
    """Those that do not depend on `x`."""
    terms = polynomial.items()
    return Polynomial.sum((m, c) for m, c in terms if all(isinstance(s, Origin) for s, _ in m))


def _epilogue(graph: Graph, form: Form, space: Layout) -> Epilogue:
    """What the op's kernel can take along."""
    bare = Epilogue(form.result, form.layout)
    if form.kind.op != "batch_norm":
        return bare.with_activation(graph) if form.kind.groups else bare
    end = bare.with_addend(graph, layouts.joined(*space)).with_activation(graph)
    return end if end.activation else bare


def _statistics(
    expansion: Expansion, inverse: Inverse, kind: Kind, operands: Sequence[Any], result: Var
) -> dict[Var, tuple[int, Layout]]:
    """Those of a batch norm that go into running averages, by their place among its results."""
    graph, found = expansion.graph, {}
    region = graph.between(operands, [result])
    leaks = matches.leaks(graph, region, [result]) if kind.op == "batch_norm" else []
    wanted = {1: moments.mean(inverse.square), 2: moments.variance(inverse.square)}
    for (y, layout), polynomial in expansion.found.items():
        for place, statistic in wanted.items():
            if y in leaks and expansion.is_close(polynomial, statistic):
                found[y] = place, layout
    most = layouts.size(*kind.features)
    return found if _stay_small(graph, list(found), set(region), most) else {}


def _stay_small(graph: Graph, values: list[Var], region: set[JaxprEqn], most: int) -> bool:
    """Whether all that follows from them can wait until the end of the program."""
    seen, statistics = set(region), set(values)
    for y in values:  # It grows meanwhile.
        for eqn in graph.readers(y):
            if eqn in region and y not in statistics:  # As in batch renormalisation.
                return False
            if eqn and eqn not in seen:
                sizes = [math.prod(getattr(z.aval, "shape", ())) for z in eqn.outvars]
                if eqn.effects or eqn not in graph or max(sizes) > most:
                    return False
                seen.add(eqn)
                values += eqn.outvars
    return True


def _normalise(
    *operands: Array,
    kind: Kind,
    inverse: Inverse,
    factors: Sequence[Factors],
    affine: tuple[Terms, Terms],
    has_residual: bool,
    activation: str | None,
    dtype: Any,
    results: Sequence[tuple[int, Layout]],
    dtypes: Sequence[Any],
) -> list[Array]:
    def whole(i: int) -> Array:
        return layouts.rearrange(operands[i], factors[i], kind.layout).astype(dtype)

    def parameter(terms: Terms) -> Array | None:
        def power(i: int, n: int) -> Array:
            return layouts.spread(operands[i].astype(wide), factors[i], kind.features) ** n

        wide, shape = accumulator(dtype), tuple(map(layouts.size, kind.features))
        products = [math.prod((power(*p) for p in powers), start=c) for c, powers in terms]
        return jnp.broadcast_to(jnp.asarray(sum(products), wide), shape) if terms else None

    x, (gain, shift) = whole(0), map(parameter, affine)
    keywords: dict[str, Any] = dict(epsilon=inverse.epsilon)
    if kind.op == "batch_norm":
        names = tuple(sorted((name for name, _ in inverse.square.names), key=str))
        keywords |= dict(axis=kind.axis, activation=activation, axis_name=names or None)
        residual = whole(-1) if has_residual else None
        y, mean, variance = api.batch_norm(x, gain, shift, residual=residual, **keywords)
        found = y, *_with_tangents(x, mean, variance, kind.axis, names)
    elif kind.groups:
        groups = [kind.groups] if kind.op == "group_norm" else []
        keywords |= dict(axis=kind.axis, activation=activation)
        found = (getattr(api, kind.op)(x, *groups, gain, shift, **keywords),)
    else:
        found = (getattr(api, kind.op)(x, gain, *[shift] * inverse.is_centred, **keywords),)
    sources = kind.layout, kind.features, kind.features
    return [
        layouts.spread(found[i], layouts.joined(*sources[i]), layout).astype(dtype)
        for (i, layout), dtype in zip(results, dtypes, strict=True)
    ]


def _with_tangents(x: Array, mean: Array, variance: Array, axes: Any, names: Any) -> Any:
    """The op's statistics carry no gradient, and the program's do.

    JAX may trace a derivative's rule when `names` are no longer bound, so none has a collective.
    """
    x, others = x.astype(mean.dtype), tuple(axis for axis in range(x.ndim) if axis not in axes)
    mean += lax.pmean(_change_of_mean(x, others), names)
    squares = jnp.square(x - jnp.expand_dims(mean, others))
    return mean, variance + lax.pmean(_change_of_mean(squares, others), names)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _change_of_mean(x: Array, axes: tuple[int, ...]) -> Array:
    """Zeros with the tangent of `x.mean(axes)`. Unlike constants, they are mapped as `x` is."""
    return jnp.where(False, first_along(x, axes).squeeze(axes), 0)


@_change_of_mean.defjvp
def _(axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    return _change_of_mean(*primals, axes), tangents[0].mean(axes)
