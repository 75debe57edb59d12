"""Reads a `lax.associative_scan` of `(a1 * a2, a2 * b1 + b2)` as `linear_recurrence`.

It leaves no primitive, only hundreds of slices, products and sums. These form a polynomial in `a`
and `b`, so it is enough to evaluate them once, on random numbers modulo a large prime.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.ops.scan.api import linear_recurrence
from jax_cudnn_ops.rewrite import layouts
from jax_cudnn_ops.rewrite.graph import CAST, Atom, Graph, dtype_of, require, required, shape_of
from jax_cudnn_ops.rewrite.matches import Match, NearMiss

_OP = "linear_recurrence"
_PRIME = 2**31 - 1
_FEWEST_STEPS = 16
_ARRANGING = ("broadcast_in_dim", "transpose")

Labels = tuple[int | None, ...]
"""For each axis of an array, that of the result which it runs along, if any."""


def match(graph: Graph, last: JaxprEqn) -> Match:
    """The last equation interleaves the even steps and the odd ones."""
    y, (evens, _) = last.outvars[0], (required(graph.maker(x, "pad")) for x in last.invars)
    require(not any(_is_interleaving(eqn) for eqn in graph.readers(y)))
    steps = [axis for axis, (*_, gap) in enumerate(evens.params["padding_config"]) if gap]
    require(len(steps) == 1)
    (b, a), shape, axis = _operands(graph, evens.invars[0]), shape_of(y), steps[0]
    require(layouts.dense(shape) and a is not b)
    model = _Model(graph, axis, shape[axis], a, b)
    h = model.value(y, tuple(range(len(shape))))
    require(len(model.labels) == 2)
    require(np.array_equal(h, (model.given[a] * np.append(0, h[:-1]) + model.given[b]) % _PRIME))
    if len(h) < _FEWEST_STEPS:
        raise NearMiss(_OP, f"XLA is as fast on under {_FEWEST_STEPS} steps", a, b)

    labels = model.labels[a], model.labels[b]
    turns: Any = graph.maker(a, "rev"), graph.maker(b, "rev"), graph.only_reader(y, "rev")
    places = [[each.index(axis)] for each in labels] + [[axis]]
    if reverse := [eqn and list(eqn.params["dimensions"]) for eqn in turns] == places:
        a, b, y = turns[0].invars[0], turns[1].invars[0], turns[2].outvars[0]
    params = dict(labels=labels, shape=shape, axis=axis, reverse=reverse)
    return Match(_OP, [a, b], [y], _recur, params)


def _is_interleaving(eqn: JaxprEqn | None) -> bool:
    return eqn is not None and any(gap for *_, gap in eqn.params.get("padding_config", ()))


def _operands(graph: Graph, evens: Atom) -> tuple[Atom, Atom]:
    """The even steps are `b[0]`, and then `a[2::2] * odds + b[2::2]`."""
    makers = graph.before(evens, {CAST, "add", "concatenate", "mul", *_ARRANGING}, most=16)
    slices = [eqn for eqn in makers if eqn.primitive.name == "slice"]
    strided = [eqn.invars[0] for eqn in slices if max(eqn.params["strides"] or [1]) == 2]
    others = [x for x in strided if x is not slices[0].invars[0]]
    require(others)
    return slices[0].invars[0], others[0]


def _trimmed(x: Atom, labels: Labels) -> Labels:
    return tuple(None if n == 1 else a for a, n in zip(labels, shape_of(x), strict=True))


class _Model:
    """The program along the steps alone. Every other axis must pass through it unchanged."""

    def __init__(self, graph: Graph, axis: int, length: int, *operands: Atom) -> None:
        numbers = np.random.default_rng(0).integers(1, _PRIME, (len(operands), length))
        self.graph, self.axis, self.given = graph, axis, dict(zip(operands, numbers, strict=True))
        self.labels: dict[Atom, Labels] = {}
        self._found: dict[tuple[Atom, Labels], Any] = {}
        makers = [eqn for eqn in map(graph.maker, operands) if eqn]
        self._first = max(map(graph.place, makers), default=-1)

    def value(self, x: Atom, labels: Labels) -> Any:
        require(self.axis in labels)
        if any(x is operand for operand in self.given):
            require(self.labels.setdefault(x, _trimmed(x, labels)) == _trimmed(x, labels))
            require(shape_of(x)[labels.index(self.axis)] == len(self.given[x]))
            return self.given[x]
        eqn = required(self.graph.maker(x))
        require(self.graph.place(eqn) > self._first)
        if (x, labels) not in self._found:
            self._found[x, labels] = self._evaluate(eqn, labels) % _PRIME
        return self._found[x, labels]

    def _evaluate(self, eqn: JaxprEqn, labels: Labels) -> Any:
        require(eqn.invars)
        name, params, (x, *rest) = eqn.primitive.name, eqn.params, eqn.invars
        at, shape = labels.index(self.axis), shape_of(eqn.outvars[0])
        if name in _ARRANGING:
            axes = params.get("broadcast_dimensions") or np.argsort(params.get("permutation", ()))
            return np.broadcast_to(self.value(x, tuple(labels[axis] for axis in axes)), shape[at])
        if name == CAST and dtype_of(x) == dtype_of(eqn.outvars[0]):  # From a weak type.
            return self.value(x, labels)
        if name in ("add", "mul"):
            require(all(shape_of(each) for each in eqn.invars))
            first, second = (self.value(each, labels) for each in eqn.invars)
            return first + second if name == "add" else first * second
        require(layouts.drop(shape_of(x), [at]) == layouts.drop(shape, [at]))
        if name == "concatenate" and params["dimension"] == at:
            return np.concatenate([self.value(each, labels) for each in eqn.invars])
        if name == "slice":
            bounds = params["start_indices"], params["limit_indices"], params["strides"]
            return self.value(x, labels)[slice(*(each and each[at] for each in bounds))]
        require(name == "pad" and self.graph.constant(rest[0]) == 0)
        (low, high, gap), others = params["padding_config"][at], params["padding_config"]
        require(min(low, high) >= 0 and not np.any(layouts.drop(others, [at])))
        padded, inner = np.zeros(shape[at], np.int64), self.value(x, labels)
        padded[low :: gap + 1][: len(inner)] = inner
        return padded


def _recur(
    *operands: Array, labels: Sequence[Labels], shape: Shape, axis: int, reverse: bool
) -> Array:
    def arranged(x: Array, labels: Labels) -> Array:
        held = [label for label in labels if label is not None]
        x = x.squeeze().transpose(np.argsort(held))
        return jnp.expand_dims(x, [i for i in range(len(shape)) if i not in held])

    a, b = map(arranged, operands, labels)
    # The scan never reads the first factor, which may hold anything.
    first = shape[axis] - 1 if reverse else 0
    a = jnp.where(lax.broadcasted_iota(jnp.int32, a.shape, axis) == first, 0, a)
    return linear_recurrence(a, jnp.broadcast_to(b, shape), axis=axis, reverse=reverse)
