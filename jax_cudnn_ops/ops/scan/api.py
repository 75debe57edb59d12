"""`scan` and `linear_recurrence`, and the replacement of a `lax.scan` that they share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, mapped_aval
from jax.typing import ArrayLike

from jax_cudnn_ops.core import (
    Backend,
    Context,
    Implementation,
    accumulator,
    arguments,
    choose,
    functions,
    sharding,
)
from jax_cudnn_ops.core.explanation import equations
from jax_cudnn_ops.ops.common.shapes import broadcasts_to, with_rank
from jax_cudnn_ops.ops.scan import loop as loops
from jax_cudnn_ops.ops.scan import native, primitive
from jax_cudnn_ops.ops.scan.hoisting import hoist
from jax_cudnn_ops.ops.scan.loop import Arrays, Loop, with_weak_type

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")


def unsupported(loop: Loop) -> str | None:
    """Of a loop as the user wrote it. `primitive.BACKENDS` judge what hoisting leaves of one."""
    if loop.body.effects or not all(map(_is_array, loop.body.in_avals)):
        return native.EFFECTS
    for eqn in equations(loop.body.jaxpr):
        if eqn.primitive.name == "rng_uniform" or not all(_is_array(y.aval) for y in eqn.outvars):
            return f"the body has {eqn.primitive.name}"
    return native.unsupported(hoist(loop).loop)


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


def has_room_for_two(loop: Loop) -> bool:
    """Whether it is a cell that a kernel runs twice over in about the time of once."""
    sizes = [loop.length, *(size for x in loop.body.in_avals for size in getattr(x, "shape", ()))]
    if any(map(jax.export.is_symbolic_dim, sizes)) or unsupported(loop):
        return False
    return native.has_small_constants(loop) and native.has_room_for_two(hoist(loop).loop)


BACKENDS = [Backend("native", None, unsupported, lambda loop: native.slower(hoist(loop).loop))]


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: Implementation | None = None,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, as one kernel that is generated from `f`, and one more for its gradient.

    The carry may go through elementwise operations, slices, short sums and products with matrices
    that `f` closes over. Any other body stays a `lax.scan`, and `explain` says what stopped it.

    Args:
        f: takes the carry and one step's slice of `xs`, and returns the next carry and `y`.
        init: the first carry, a pytree of arrays.
        xs: a pytree of arrays, each `(T, ...)`.
        length: `T`, which is needed if `xs` is empty.
        reverse: whether to run from the last step to the first.
        unroll: for a scan that stays on XLA.

    Returns:
        The last carry, and each `y` stacked as `(T, ...)`.

    Examples:
        >>> def leak(v, x):
        ...     return 0.5 * v + x, v
        >>> last, seen = jco.scan(leak, 0.0, jnp.ones(4))
        >>> print(last, seen)
        1.875 [0.   1.   1.5  1.75]
    """
    plain = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return plain()  # type: ignore[return-value]
    return _replacing(plain, lambda eqn: replacement(eqn, implementation))


def scan_in(context: Context, *arguments: Any) -> Any:
    """`scan`, as a part of another op, which has chosen the backends."""
    return _replacing(functools.partial(lax.scan, *arguments), lambda eqn: _fused(eqn, context))


def _replacing(plain: Callable[[], Any], replace: Callable[[JaxprEqn], JaxprEqn | None]) -> Any:
    """`lax.scan` itself checks the arguments, and finds what the body closes over."""
    traced, shapes = jax.make_jaxpr(plain, return_shape=True)()
    eqns = [(replace(eqn) or eqn) if eqn.primitive.name == "scan" else eqn for eqn in traced.eqns]
    found = jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=eqns), traced.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, found))


def replacement(eqn: JaxprEqn, implementation: str | None) -> JaxprEqn | None:
    """An equation that computes what that of a `lax.scan` does, unless it is left to XLA."""
    loop, types = loops.of_equation(eqn), [x.aval for x in eqn.invars]
    arrays: list[Any] = [x for x in types[loop.num_consts :] if _is_array(x)]
    sizes = [loop.length, *(size for x in types for size in getattr(x, "shape", ()))]
    context = choose(
        "scan", implementation, BACKENDS, arrays, loop, sizes=sizes, takes_any_dtype=True
    )
    return _fused(eqn, context)


def _fused(eqn: JaxprEqn, context: Context) -> JaxprEqn | None:
    loop, types = loops.of_equation(eqn), [x.aval for x in eqn.invars]
    if context.backend == "xla" or native.is_empty(loop):
        return None
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(_jitted(loop, context))(*types).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


@functions.cached
def _jitted(loop: Loop, context: Context) -> Callable[..., Arrays]:
    def fused_scan(*operands: Array) -> Arrays:
        found = hoist(loop)(
            functools.partial(primitive.scan, context=context), *loop.operands(operands)
        )
        are_weak = (y.weak_type for y in loop.body.out_avals)
        return list(map(with_weak_type, jax.tree.leaves(found), are_weak))

    return jax.jit(fused_scan)


def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    initial: ArrayLike | None = None,
    *,
    axis: int = 1,
    reverse: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns every `h[t] = a[t] * h[t - 1] + b[t]` along an axis.

    The arrays may be complex. With 16-bit ones, the state is kept in float32.

    Args:
        a: broadcasts to `b`, so it may be the same in every step.
        b: such as `(B, T, F)`.
        initial: the state before the first step, by default zero. It broadcasts to the shape of
            `b` without `axis`.
        axis: that of the steps, in `b`.
        reverse: whether `h[t]` follows from `h[t + 1]` instead.

    Returns:
        An array of the shape of `b`.

    Examples:
        >>> print(jco.linear_recurrence([0.5, 0, 0.5], [1, 1, 1], 2, axis=0))
        [2.  1.  1.5]
    """
    op = "linear_recurrence"
    a, b = arguments.array(op, "a", a), arguments.array(op, "b", b)
    given = [] if initial is None else [arguments.array(op, "initial", initial)]
    axis, reverse = arguments.axis(op, axis, b.shape), arguments.flag(op, "reverse", reverse)
    state = (*b.shape[:axis], *b.shape[axis + 1 :])
    _check_broadcast("a", a, b.shape, "that of b")
    for x in given:
        _check_broadcast("initial", x, state, "that of b without its steps")
    dtype = arguments.inexact_dtype(jnp.result_type(a, b, *given))
    first = (given[0] if given else jnp.zeros(())).astype(accumulator(dtype))
    a, b = with_rank(a.astype(dtype), b.ndim), b.astype(dtype)

    def run(b: Array, a: Array, first: Array) -> Array:
        a, b, first = sharding.vary_together((a, b, jnp.broadcast_to(first, state)))
        loop = _linear_loop(*map(jax.typeof, (a, b, first)), axis, reverse)
        context = choose(op, implementation, primitive.BACKENDS, [a, b], loop, takes_any_dtype=True)
        consts, xs = ([a.squeeze(axis)], [b]) if loop.num_consts else ([], [a, b])
        return primitive.scan(consts, [first], xs, context=context, loop=loop)[1][0]

    return sharding.keep_sharded(run, b, a, first)


def _check_broadcast(name: str, x: Array, shape: tuple[int, ...], whose: str) -> None:
    if not broadcasts_to(x.shape, shape):
        raise ValueError(
            f"linear_recurrence: {name} must broadcast to {shape}, which is {whose}, "
            f"got {x.shape}. Check axis, and give it axes of size 1 where it is shared."
        )


@functions.cached
def _linear_loop(a: Any, b: Any, state: Any, axis: int, reverse: bool) -> Loop:
    def step(a: Array, h: Array, b: Array) -> tuple[Array, Array]:
        h = a.astype(h.dtype) * h + b.astype(h.dtype)
        return h, h.astype(b.dtype)

    def of_stepwise(h: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return step(a, h, b)

    is_fixed, length = a.shape[axis] == 1, b.shape[axis]
    a, b = (mapped_aval(x.shape[axis], axis, x) for x in (a, b))
    body = (
        jax.make_jaxpr(step)(a, state, b) if is_fixed else jax.make_jaxpr(of_stepwise)(state, a, b)
    )
    return Loop(body, int(is_fixed), 1, length, reverse, axis=axis, is_linear=True)
