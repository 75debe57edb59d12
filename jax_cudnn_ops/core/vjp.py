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
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir, partial_eval

from jax_cudnn_ops.core.backend import Backend, Context
from jax_cudnn_ops.core.batch_axes import BatchAxes, join, map_axes, split
from jax_cudnn_ops.core.primitive import Op, Rule, Trees, is_linear, moving_leaves, restricted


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
            made on another platform hands those to `backward`.
        residual_axis: their batch axis.
        takes_addend: `(*operands)` says whether `backward` would add `Saved.addend` to the first
            cotangent, which saves a pass over memory.
    """

    backend: str
    op: str
    reference: Rule
    forward: Rule
    backward: Rule
    residuals: Rule = lambda *_, **__: None
    residual_axis: int = 0
    takes_addend: Rule | None = None

    def __post_init__(self) -> None:
        self._forward = self._define("forward", self._forward_reference, self._forward_by_shards)
        self._tangent = self._define("tangent", self._tangent_reference)
        passes, lowering = (self._pullback, self._backward_by_shards), None
        if self.takes_addend:
            of_terms = self._define("backward_of_terms", *passes)
            lowering = functools.partial(_lower_with_addend, of_terms, self.takes_addend)
        self._backward = self._define("backward", *passes, lowering=lowering)
        self._forward.def_value_and_jvp(self._jvp)
        self._tangent.def_transpose(functools.partial(_transpose_into, self._backward))
        self._backward.def_transpose(functools.partial(_transpose_into, self._tangent))
        partial_eval.dce_rules[self._forward.primitive] = _drop_unused_residuals

    def __call__(self, context: Context, *operands: Any, **params: Any) -> Any:
        return self._forward(*operands, context=context, groups=0, training=False, **params)[0]

    def _define(self, name: str, reference: Rule, *runs: Rule, lowering: Any = None) -> Op:
        op = Op(
            f"{self.backend}_{self.op}_{name}",
            lambda *operands, axes, **params: over_groups(reference)(*operands, **params),
            [Backend(self.backend, run) for run in runs],
            lowering,
        )
        op.def_batch(lambda *operands, groups, **params: op(*operands, groups=groups + 1, **params))
        return op

    def _forward_reference(self, *operands: Any, training: bool, **params: Any) -> Any:
        results = self.reference(*operands, **params)
        return results, self.residuals(operands, results, **params) if training else None

    def _forward_by_shards(self, context: Context, *operands: Any, **params: Any) -> Any:
        axes = params.pop("axes")
        axes = axes._replace(results=(axes.results, self.residual_axis))
        return _by_shards(self._run_forward, context, operands, axes, **params)

    def _run_forward(self, context: Context, *operands: Any, training: bool, **params: Any) -> Any:
        results, residuals = self.forward(context, *operands, training=training, **params)
        return results, residuals if training else None

    def _jvp(self, operands: Any, tangents: Any, *, training: bool, **params: Any) -> Any:
        results, residuals = self._forward(*operands, training=True, **params)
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
            operands=(Saved(axes.operands, axes.results, self.residual_axis), axes.results),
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


def _drop_unused_residuals(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    (eqn,) = (item for item in rest if isinstance(item, JaxprEqn))  # Its place varies with JAX.
    if not any(used):
        return [False] * len(eqn.invars), None
    trees = eqn.params["trees"]
    results, _ = trees.results.unflatten(eqn.outvars)
    outvars, tree = jax.tree.flatten((results, None))
    if not any(used[len(outvars) :]):
        changes = dict(training=False, trees=trees._replace(results=tree))
        eqn = eqn.replace(outvars=outvars, params=eqn.params | changes)
    return [True] * len(eqn.invars), eqn


def _lower_with_addend(
    backward: Op, takes_addend: Rule, ctx: Any, *values: Any, trees: Trees, **params: Any
) -> Any:
    """JAX adds the cotangents of a result with two users, and XLA cannot fuse that into a call.

    So `backward` gets the sum's two terms. No earlier rule sees the sum, unless it rewrites the
    caller's whole jaxpr.
    """
    saved, cotangents = trees.operands.unflatten(values)
    at = len(jax.tree.leaves(saved))
    if takes_addend(*saved.operands) and (terms := _terms(values[at])):
        values = (*values[:at], *terms, *values[at + 1 :])
        trees = trees._replace(operands=jax.tree.structure((saved._replace(addend=0), cotangents)))
        ctx = ctx.replace(avals_in=[*ctx.avals_in[: at + 1], *ctx.avals_in[at:]])
    return mlir.lower_fun(backward.primitive.bind)(ctx, *values, trees=trees, **params)


def _terms(value: Any) -> list[Any]:
    """The two MLIR values whose sum this is, through any reshapes, or else none."""
    match getattr(value.owner, "name", None):
        case "stablehlo.add":
            return list(value.owner.operands)[::-1]
        case "stablehlo.reshape":
            return [stablehlo.reshape(value.type, term) for term in _terms(value.owner.operands[0])]
    return []
