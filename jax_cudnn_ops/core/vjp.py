"""Primitives for a routine with a forward pass, which may leave a *reserve*, and a backward pass.

`infer` is what the op binds. Its JVP binds `forward`, which adds the reserve, and then `tangent`.
That transposes into `backward`, so `grad` runs only kernels. `tangent` and all higher derivatives
come from the reference.

Every operand and result has `groups` leading axes, over which the routine is mapped. A reserve is
opaque, so once one exists, `vmap` and sharding add such axes and never touch the batch.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, partial_eval

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.errors import UnsupportedError
from jax_cudnn_ops.core.primitive import Context, Op, jvp_of, restricted, spread
from jax_cudnn_ops.core.settings import Options
from jax_cudnn_ops.runtime import custom_call

Arrays = Sequence[Array]
Axes = Sequence[int | None]

_OTHER_DTYPES = (jnp.uint8, jnp.int32)  # Reserves, flags and lengths.


class Routine(abc.ABC):
    """A hashable description of one op."""

    needs_its_reserve = False
    """Whether `backward` cannot use `reference_reserve`. It is then refused where `forward` is."""

    @property
    def takes_a_sum(self) -> bool:
        """Whether `backward` can add `Saved.addend` to its first cotangent, to save a pass."""
        return False

    @property
    @abc.abstractmethod
    def operand_axes(self) -> Axes:
        """The batch axis of each operand, and None for a weight.

        If the first has none, the op mixes its rows, and they are never split or joined.
        """

    @property
    def result_axes(self) -> Axes:
        return [0]

    @abc.abstractmethod
    def reference(self, *operands: Array) -> list[Array]: ...

    def reference_reserve(self, operands: Arrays, results: Arrays) -> Array:
        """The reserve to go with the reference's results."""
        return jnp.zeros_like(results[0], jnp.uint8, shape=(0,))

    @abc.abstractmethod
    def forward(self, context: Context, *operands: Array, training: bool) -> list[Array]:
        """On the GPU: the results, and in training then the reserve, if it writes one."""

    @abc.abstractmethod
    def backward(self, context: Context, saved: "Saved", cotangents: Arrays) -> Sequence[Any]:
        """On the GPU: each operand's gradient. Those that are not wanted may be None."""

    def simpler(self) -> "Routine | None":
        """The same op by other means, for a pass that cuDNN refuses."""
        return None

    def __str__(self) -> str:
        return type(self).__name__.strip("_")  # Keeps printed jaxprs short.


class Saved(NamedTuple):
    """What a backward pass knows. `wanted` numbers the operands whose gradients are used."""

    operands: Arrays
    results: Arrays
    reserve: Array
    wanted: Sequence[int]
    addend: Array | None = None


def run(routine: Routine, operands: Arrays, options: Options, *, groups: int = 0) -> list[Array]:
    return _infer(*operands, routine=routine, groups=groups, options=options)


def _over_groups(f: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def mapped(*operands: Array, groups: int, **params: Any) -> list[Array]:
        g: Callable[..., list[Array]] = functools.partial(f, **params)
        for _ in range(groups):
            g = jax.vmap(g)
        return g(*operands)

    return mapped


def _on_gpu(
    route: Callable[..., Any], context: Context, *arrays: Array, routine: Routine, **params: Any
) -> list[Array]:
    """`route` over the groups, for the routine or else the first simpler one that the GPU takes."""
    attempt = functools.partial(_over_groups(functools.partial(route, context)), **params)
    while simpler := routine.simpler():
        with contextlib.suppress(UnsupportedError):
            return custom_call.follow(functools.partial(attempt, routine=routine), *arrays)
        routine = simpler
    return attempt(*arrays, routine=routine)


def _define(
    name: str, reference: Callable[..., Any], route: Callable[..., Any] | None, cls: type[Op] = Op
) -> Op:
    op = cls(
        name,
        _over_groups(reference),
        route and functools.partial(_on_gpu, route),
        multiple_results=True,
        other_dtypes=_OTHER_DTYPES,
    )
    op.def_batch(lambda *operands, groups, **params: op(*operands, groups=groups + 1, **params))
    return op


def _split(x: Array, axis: int | None, groups: int, shards: int) -> Array:
    """Makes the shards of a batch axis the first group axis. A weight goes to every shard."""
    if axis is None:
        return jnp.broadcast_to(x, (shards, *x.shape))
    at = groups + axis
    return jnp.moveaxis(
        x.reshape(*x.shape[:at], shards, x.shape[at] // shards, *x.shape[at + 1 :]), at, 0
    )


def _join(x: Array, axis: int | None, groups: int) -> Array:
    """The inverse of `_split`."""
    if axis is None:
        return x[0]
    at = groups + axis
    return jax.lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2)


def _by_shards(
    f: Callable[..., list[Array]], routine: Routine, groups: int, devices: int, *operands: Array
) -> list[Array]:
    """Calls `f(*operands, groups=...)` with one group for each shard that the batch may have."""
    axis = routine.operand_axes[0]
    shards = 1 if axis is None else math.gcd(operands[0].shape[groups + axis], devices)
    if shards == 1:
        return f(*operands, groups=groups)
    split = [
        _split(x, axis, groups, shards)
        for x, axis in zip(operands, routine.operand_axes, strict=True)
    ]
    results = f(*split, groups=groups + 1)
    return [_join(y, axis, groups) for y, axis in zip(results, routine.result_axes, strict=True)]


def _infer_route(context: Context, *operands: Array, routine: Routine, groups: int) -> list[Array]:
    forward = functools.partial(_on_gpu, _forward_route, context, routine=routine, training=False)
    return _by_shards(forward, routine, groups, context.devices, *operands)


_infer = Op(
    "infer",
    _over_groups(lambda *operands, routine: routine.reference(*operands)),
    _infer_route,
    multiple_results=True,
    other_dtypes=_OTHER_DTYPES,
)


def _batch_infer(*operands: Array, routine: Routine, groups: int, options: Options) -> list[Array]:
    """With shared weights, a mapped axis is just more batch."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    pairs = list(zip(operands, routine.operand_axes, strict=True))

    if size == 0 or any(x.shape[0] != 1 for x, axis in pairs if axis is None):
        return run(routine, [spread(x, size) for x in operands], options, groups=groups + 1)
    folded = [_join(x if axis is None else spread(x, size), axis, groups) for x, axis in pairs]
    results = run(routine, folded, options, groups=groups)
    return [
        _split(y, axis, groups, size) for y, axis in zip(results, routine.result_axes, strict=True)
    ]


_infer.def_batch(_batch_infer, broadcasts=True)


@_infer.def_value_and_jvp
def _infer_jvp(
    operands: Arrays, tangents: Sequence[Any], *, routine: Routine, groups: int, options: Options
) -> tuple[list[Array], list[Array]]:
    def forward(*operands: Array, groups: int) -> list[Array]:
        results = _forward(
            *operands, routine=routine, groups=groups, training=True, options=options
        )
        return results[:-1]

    def by_shards(*operands: Array) -> list[Array]:
        return _by_shards(forward, routine, groups, sharding.devices_in_sight(operands), *operands)

    return jvp_of(by_shards, operands, tangents)


def _forward_reference(*operands: Array, routine: Routine, training: bool) -> list[Array]:
    results = routine.reference(*operands)
    return [*results, routine.reference_reserve(operands, results)] if training else results


def _forward_route(
    context: Context, *operands: Array, routine: Routine, training: bool
) -> list[Array]:
    results = routine.forward(context, *operands, training=training)
    if training and len(results) == len(routine.result_axes):
        return [*results, routine.reference_reserve(operands, results)]
    return results


_forward = _define("forward", _forward_reference, _forward_route)


@_forward.def_value_and_jvp
def _forward_jvp(
    operands: Arrays, tangents: Sequence[Any], *, training: bool, **params: Any
) -> tuple[list[Array], list[Any]]:
    results = _forward(*operands, training=True, **params)
    moving = {i: t for i, t in enumerate(tangents) if t is not None}
    result_tangents = _tangent(
        *operands, *results, *moving.values(), moving=tuple(moving), **params
    )
    if not training:
        return results[:-1], result_tangents
    return results, [*result_tangents, ad.Zero(jax.typeof(results[-1]).to_tangent_aval())]


def _drop_unused_reserve(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    (eqn,) = (item for item in rest if isinstance(item, JaxprEqn))  # Its place varies with JAX.
    if not any(used):
        return [False] * len(eqn.invars), None
    if eqn.params["training"] and not used[-1]:
        eqn = eqn.replace(outvars=eqn.outvars[:-1], params={**eqn.params, "training": False})
    return [True] * len(eqn.invars), eqn


partial_eval.dce_rules[_forward.primitive] = _drop_unused_reserve


def _unpack(routine: Routine, arrays: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """The operands, results, reserve and linear arguments of `tangent` or `backward`."""
    operands, results = len(routine.operand_axes), len(routine.result_axes)
    reserve = operands + results
    return arrays[:operands], arrays[operands:reserve], arrays[reserve], arrays[reserve + 1 :]


def _tangent_reference(*arrays: Array, routine: Routine, moving: Sequence[int]) -> list[Array]:
    operands, _, _, tangents = _unpack(routine, arrays)
    return jax.jvp(*restricted(routine.reference, operands, moving), tuple(tangents))[1]


def _backward_reference(*arrays: Array, routine: Routine, moving: Sequence[int]) -> list[Array]:
    operands, _, _, cotangents = _unpack(routine, arrays)
    reference, point = restricted(routine.reference, operands, moving)
    first, *rest = cotangents
    if len(cotangents) > len(routine.result_axes):
        first += rest.pop()
    return list(jax.vjp(reference, *point)[1]([first, *rest]))


def _backward_route(
    context: Context, *arrays: Array, routine: Routine, moving: Sequence[int]
) -> list[Array]:
    operands, results, reserve, cotangents = _unpack(routine, arrays)
    if routine.needs_its_reserve:
        forward = functools.partial(routine.forward, context, training=True)
        custom_call.ask_gpu(jax.make_jaxpr(forward)(*operands))
    saved = Saved(operands, results, reserve, moving, *cotangents[len(results) :])
    gradients = routine.backward(context, saved, cotangents[: len(results)])
    return [gradients[index] for index in moving]


class _Backward(Op):
    """JAX adds the cotangents of a result with two users, and XLA cannot fuse that into a call.

    So where the routine can, the lowering takes the sum's two terms, the second as a last operand.
    """

    is_cacheable = False  # A cached lowering would not see where its operands come from.

    def lower_route(self, ctx: Any, *operands: Any, options: Options, **params: Any) -> Any:
        routine = params["routine"]
        at = len(operands) - len(routine.result_axes)
        if routine.takes_a_sum and (terms := _terms(operands[at])):
            first, second = terms
            operands = (*operands[:at], first, *operands[at + 1 :], second)
            ctx = ctx.replace(avals_in=[*ctx.avals_in, ctx.avals_in[at]])
        return super().lower_route(ctx, *operands, options=options, **params)


def _terms(value: Any) -> list[Any]:
    """The two MLIR values whose sum this is, through any reshapes, or else none."""
    match getattr(value.owner, "name", None):
        case "stablehlo.add":
            return list(value.owner.operands)
        case "stablehlo.reshape":
            return [stablehlo.reshape(value.type, term) for term in _terms(value.owner.operands[0])]
    return []


_tangent = _define("tangent", _tangent_reference, route=None)
_backward = _define("backward", _backward_reference, _backward_route, _Backward)


def _transpose_into(other: Op, cotangents: Any, *arrays: Any, **params: Any) -> list[Any]:
    linear = _unpack(params["routine"], arrays)[-1]
    known = arrays[: -len(linear)]
    transposed = other(*known, *map(ad.instantiate_zeros, cotangents), **params)
    return [None for _ in known] + [
        y if ad.is_undefined_primal(x) else None for x, y in zip(linear, transposed, strict=True)
    ]


ad.primitive_transposes[_tangent.primitive] = functools.partial(_transpose_into, _backward)
ad.primitive_transposes[_backward.primitive] = functools.partial(_transpose_into, _tangent)
