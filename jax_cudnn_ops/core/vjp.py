"""`CustomVjp`: a backend's forward and backward pass as a function that JAX can differentiate.

With `J` for the Jacobian at the operands, it has three primitives:

    forward   x -> y, and in training the residuals
    tangent   t -> J t,    from the reference, as all higher derivatives are
    backward  g -> J.T g,  the transpose of `tangent`, so that `grad` runs only kernels

`vmap` never touches the residuals' axes, and adds leading ones instead: a primitive is mapped over
its first `groups` axes. So does the division of the batch among devices, which waits for the
lowering, since only then is their number sure to be known.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn_ops.core import neighbours
from jax_cudnn_ops.core.backend import Backend, Context
from jax_cudnn_ops.core.batch_axes import BatchAxes, join, map_axes, split
from jax_cudnn_ops.core.functions import Rule, moving_leaves, restricted
from jax_cudnn_ops.core.primitive import Op, is_linear, saveable


class Saved(NamedTuple):
    """What a backward pass knows beside the cotangents."""

    operands: Any
    results: Any
    residuals: Any
    addend: Any = None  # A second term of the first cotangent; see `takes_addend`.
    wanted: Any = None  # For each operand, whether its gradient is used.


@dataclasses.dataclass(eq=False)
class CustomVjp:
    """Call it as a backend's `run`.

    Attributes:
        backend: its name.
        op: with that, it names the primitives.
        reference: `(*operands, **params)`.
        forward: `(context, *operands, training, **params)` gives the results and the residuals.
        backward: `(context, saved, cotangents, **params)` gives a gradient for each operand. One
            that is not wanted may be None.
        residuals: `(operands, results, **params)` gives them in `jax.numpy`. A pullback that was
            made on another platform hands those to `backward`. Their batch axis is the first.
        takes_addend: `(*operands)` says whether `backward` would add `Saved.addend` to the first
            cotangent, which saves a pass over memory.
        like: as for an `Op`.
        sees_operand: whether lowering finds out if `Need.STORED_OPERAND` is met. The backward pass
            follows the forward pass, whose residuals a kernel leaves in memory.
    """

    backend: str
    op: str
    reference: Rule
    forward: Rule
    backward: Rule
    residuals: Rule = lambda *_, **__: None
    takes_addend: Rule | None = None
    like: Rule | None = None
    sees_operand: bool = False

    def __post_init__(self) -> None:
        witness = (lambda x, *_: x) if self.sees_operand else None
        both = (self.like or self.reference, self.reference)
        forward = (functools.partial(self._with_residuals, f) for f in both)
        self._forward = self._define("forward", *forward, self._forward_by_shards, witness=witness)
        self._tangent = self._define("tangent", _like_results, self._tangent_reference)
        peephole = self.takes_addend and functools.partial(_split_cotangent, self.takes_addend)
        backward = _like_operands, self._pullback, self._backward_by_shards
        witness = (lambda saved, _: saved.residuals) if self.sees_operand else None
        self._backward = self._define("backward", *backward, witness=witness, peephole=peephole)
        self._forward.def_value_and_jvp(self._jvp)
        self._tangent.def_transpose(functools.partial(_transpose_into, self._backward))
        self._backward.def_transpose(functools.partial(_transpose_into, self._tangent))
        self._forward.def_pruning(_drop_unused_residuals)

    def __call__(self, context: Context, *operands: Any, **params: Any) -> Any:
        return self._forward(*operands, context=context, groups=0, training=False, **params)[0]

    def _define(self, name: str, like: Rule, reference: Rule, *runs: Rule, **hooks: Any) -> Op:
        op = Op(
            f"{self.backend}_{self.op}_{name}",
            of_groups(reference),
            [Backend(self.backend, run) for run in runs],
            like=of_groups(like),
            **hooks,
        )
        op.def_batch_by_groups()
        return op

    def _with_residuals(self, f: Rule, *operands: Any, training: bool, **params: Any) -> Any:
        results = f(*operands, **params)
        return results, self.residuals(operands, results, **params) if training else None

    def _forward_by_shards(self, context: Context, *operands: Any, **params: Any) -> Any:
        axes = params.pop("axes")
        axes = axes._replace(results=(axes.results, 0))
        return _by_shards(self._run_forward, context, operands, axes, **params)

    def _run_forward(self, context: Context, *operands: Any, training: bool, **params: Any) -> Any:
        results, residuals = self.forward(context, *operands, training=training, **params)
        return results, residuals if training else None

    def _jvp(self, operands: Any, tangents: Any, *, training: bool, **params: Any) -> Any:
        outputs = self._forward(*operands, training=True, **params)
        results, residuals = saveable(outputs, params["context"])
        saved, moving = Saved(operands, results, residuals), moving_leaves(operands, tangents)
        tangent = self._tangent(saved, tuple(jax.tree.leaves(tangents)), moving=moving, **params)
        residuals = residuals if training else None
        return (results, residuals), (tangent, jax.tree.map(lambda _: None, residuals))

    def _tangent_reference(self, saved: Saved, tangents: Any, *, moving: Any, **params: Any) -> Any:
        f, point = restricted(functools.partial(self.reference, **params), saved.operands, moving)
        return jax.jvp(f, point, tangents)[1]

    def _pullback(self, saved: Saved, cotangents: Any, *, moving: Any, **params: Any) -> Any:
        f, point = restricted(functools.partial(self.reference, **params), saved.operands, moving)
        (first, *rest), tree = jax.tree.flatten(cotangents)
        first = first if saved.addend is None else first + saved.addend
        return jax.vjp(f, *point)[1](jax.tree.unflatten(tree, [first, *rest]))

    def _backward_by_shards(
        self, context: Context, saved: Saved, cotangents: Any, *, axes: BatchAxes, **params: Any
    ) -> Any:
        tree: Any = jax.tree.structure(saved.operands)
        of_leaves = tree.flatten_up_to(map_axes(lambda _, a: a, axes.operands, saved.operands))
        axes = axes._replace(
            operands=(Saved(axes.operands, axes.results, 0), axes.results),
            results=tuple(itertools.compress(of_leaves, params["moving"])),
        )
        return _by_shards(self._run_backward, context, (saved, cotangents), axes, **params)

    def _run_backward(
        self, context: Context, saved: Saved, cotangents: Any, *, moving: Any, **params: Any
    ) -> Any:
        tree: Any = jax.tree.structure(saved.operands)
        saved = saved._replace(wanted=tree.unflatten(moving))
        gradients = tree.flatten_up_to(tuple(self.backward(context, saved, cotangents, **params)))
        return tuple(g for g, is_wanted in zip(gradients, moving, strict=True) if is_wanted)


def over_groups(f: Rule, static: int = 0) -> Rule:
    """Maps `f` over the first `groups` axes of its arguments, after so many `static` ones."""

    def mapped(*args: Any, groups: int, **params: Any) -> Any:
        g: Rule = functools.partial(f, *args[:static], **params)
        for _ in range(groups):
            g = jax.vmap(g)
        return g(*args[static:])

    return mapped


def of_groups(f: Rule) -> Rule:
    """A function of one group, as the reference of a primitive that has `axes` and `groups`."""
    return lambda *operands, axes, **params: over_groups(f)(*operands, **params)


def _like_results(saved: Saved, tangents: Any, **_: Any) -> Any:
    return saved.results


def _like_operands(saved: Saved, cotangents: Any, *, moving: Any, **_: Any) -> Any:
    return tuple(itertools.compress(jax.tree.leaves(saved.operands), moving))


def _by_shards(
    run: Rule, context: Context, operands: Any, axes: BatchAxes, *, groups: int, **params: Any
) -> Any:
    """Calls `run` with one more group axis, for the shards that the batch may have."""
    f = functools.partial(over_groups(run, static=1), context, **params)
    # While it is being traced, a call has not yet met the `vmap`s that `depth` counts.
    shape, at = jax.tree.leaves(operands)[0].shape, max(0, groups - axes.depth)
    shards = 1 if axes.first is None else context.shards(shape[groups + axes.first])
    if shards == 1:
        return f(*operands, groups=groups)
    parts = map_axes(lambda x, axis: split(x, axis, groups, shards, at), axes.operands, operands)
    results = f(*parts, groups=groups + 1)
    return map_axes(lambda y, axis: join(y, axis, groups, at), axes.results, results)


def _transpose_into(other: Op, cotangents: Any, operands: Any, **params: Any) -> Any:
    saved, linear = operands
    found = other(saved, cotangents, **params)
    return jax.tree.map(lambda x, y: y if is_linear(x) else None, linear, found)


def _drop_unused_residuals(eqn: JaxprEqn, used: Sequence[bool]) -> JaxprEqn:
    trees = eqn.params["trees"]
    results, _ = trees.results.unflatten(eqn.outvars)
    outvars, tree = jax.tree.flatten((results, None))
    if not any(used[len(outvars) :]):
        changes = dict(training=False, trees=trees._replace(results=tree))
        eqn = eqn.replace(outvars=outvars, params=eqn.params | changes)
    return eqn


def _split_cotangent(takes_addend: Rule, ctx: Any, values: Any, params: Any) -> Any:
    """JAX adds the cotangents of a result with two users, and XLA cannot fuse that into a call.

    So the backward pass gets the sum's two terms. No earlier rule sees the sum, unless it rewrites
    the caller's whole jaxpr.
    """
    trees = params["trees"]
    saved, cotangents = trees.operands.unflatten(values)
    at = len(jax.tree.leaves(saved))
    if not (takes_addend(*saved.operands) and (terms := neighbours.terms(values[at]))):
        return ctx, values, params
    operands = jax.tree.structure((saved._replace(addend=0), cotangents))
    return (
        ctx.replace(avals_in=[*ctx.avals_in[: at + 1], *ctx.avals_in[at:]]),
        (*values[:at], *terms, *values[at + 1 :]),
        params | dict(trees=trees._replace(operands=operands)),
    )
