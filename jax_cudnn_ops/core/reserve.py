"""Primitives for a routine whose forward pass leaves a *reserve* for its backward pass.

`infer` is what the op binds. Its JVP binds `forward`, which adds the reserve, and then `tangent`.
That transposes into `backward`, so `grad` runs only kernels. `tangent` and all higher derivatives
come from the reference.

Every operand and result has `groups` leading axes, over which the routine is mapped. A reserve is
opaque, so once one exists, `vmap` and sharding add such axes and never touch the batch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters import ad, partial_eval

from jax_cudnn_ops.core import sharding
from jax_cudnn_ops.core.primitive import Context, Op
from jax_cudnn_ops.core.settings import Options

Arrays = Sequence[Array]
Axes = Sequence[int | None]


class Routine(Protocol):
    """A hashable description of one op. Its first operand has the batch axis."""

    @property
    def operand_axes(self) -> Axes:
        """The batch axis of each operand, and None for a weight."""

    @property
    def result_axes(self) -> Sequence[int]: ...

    def reference(self, *operands: Array) -> list[Array]: ...

    def reserve_bytes(self, *operands: Array) -> int: ...

    def forward(self, *operands: Array, training: bool) -> list[Array]:
        """On cuDNN: the results, and in training then the reserve."""

    def backward(
        self,
        operands: Arrays,
        results: Arrays,
        reserve: Array,
        cotangents: Arrays,
        wanted: Sequence[int],
    ) -> list[Array]:
        """On cuDNN: the gradients of the operands numbered in `wanted`.

        It must be refused whenever `forward` is, since the reference leaves no reserve.
        """


def run(routine: Routine, operands: Arrays, options: Options, *, groups: int = 0) -> list[Array]:
    return _infer(*operands, routine=routine, groups=groups, options=options)


def _over_groups(f: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def mapped(*operands: Array, groups: int, **params: Any) -> list[Array]:
        g: Callable[..., list[Array]] = functools.partial(f, **params)
        for _ in range(groups):
            g = jax.vmap(g)
        return g(*operands)

    return mapped


def _define(name: str, reference: Callable[..., Any], route: Callable[..., Any] | None) -> Op:
    def on_cudnn(context: Context, *operands: Array, **params: Any) -> list[Array]:
        assert route is not None
        return _over_groups(route)(*operands, **params)

    op = Op(
        name,
        _over_groups(reference),
        route and on_cudnn,
        multiple_results=True,
        other_dtypes=[jnp.uint8],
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


def _join(x: Array, axis: int, groups: int) -> Array:
    """The inverse of `_split`."""
    at = groups + axis
    return jax.lax.collapse(jnp.moveaxis(x, 0, at), at, at + 2)


def _batch_size(routine: Routine, operands: Arrays, groups: int) -> int:
    axis = routine.operand_axes[0]
    assert axis is not None
    return operands[0].shape[groups + axis]


def _by_shards(
    f: Callable[..., list[Array]], routine: Routine, groups: int, devices: int, *operands: Array
) -> list[Array]:
    """Calls `f(*operands, groups=...)` with one group for each shard that the batch may have."""
    shards = math.gcd(_batch_size(routine, operands, groups), devices)
    if shards == 1:
        return f(*operands, groups=groups)
    split = [
        _split(x, axis, groups, shards)
        for x, axis in zip(operands, routine.operand_axes, strict=True)
    ]
    results = f(*split, groups=groups + 1)
    return [_join(y, axis, groups) for y, axis in zip(results, routine.result_axes, strict=True)]


def _infer_route(context: Context, *operands: Array, routine: Routine, groups: int) -> list[Array]:
    forward = functools.partial(_over_groups(routine.forward), training=False)
    return _by_shards(forward, routine, groups, context.devices, *operands)


_infer = Op(
    "infer",
    _over_groups(lambda *operands, routine: routine.reference(*operands)),
    _infer_route,
    multiple_results=True,
)


def _batch_infer(*operands: Array, routine: Routine, groups: int, options: Options) -> list[Array]:
    """With shared weights, a mapped axis is just more batch."""
    (size,) = jnp.broadcast_shapes(*(x.shape[:1] for x in operands))
    pairs = list(zip(operands, routine.operand_axes, strict=True))

    def spread(x: Array) -> Array:
        return jnp.broadcast_to(x, (size, *x.shape[1:]))

    if size == 0 or any(x.shape[0] != 1 for x, axis in pairs if axis is None):
        return run(routine, list(map(spread, operands)), options, groups=groups + 1)
    folded = [x[0] if axis is None else _join(spread(x), axis, groups) for x, axis in pairs]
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
        return _forward(*operands, routine=routine, groups=groups, training=True, options=options)[
            :-1
        ]

    moving = {i: t for i, t in enumerate(tangents) if t is not None}

    def of_moving(moving: dict[int, Array]) -> list[Array]:
        current = [moving.get(i, x) for i, x in enumerate(operands)]
        return _by_shards(forward, routine, groups, sharding.devices_in_sight(current), *current)

    return jax.jvp(of_moving, [{i: operands[i] for i in moving}], [moving])


def _forward_reference(*operands: Array, routine: Routine, training: bool) -> list[Array]:
    results = routine.reference(*operands)
    reserve = jnp.zeros_like(results[0], jnp.uint8, shape=(routine.reserve_bytes(*operands),))
    return [*results, reserve] if training else results


_forward = _define(
    "forward",
    _forward_reference,
    lambda *operands, routine, training: routine.forward(*operands, training=training),
)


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


def _linearised(routine: Routine, operands: Arrays, moving: Sequence[int]) -> tuple[Any, Arrays]:
    """The reference as a function of the moving operands, and those."""

    def reference(*values: Array) -> list[Array]:
        changed = dict(zip(moving, values, strict=True))
        return routine.reference(*(changed.get(i, x) for i, x in enumerate(operands)))

    return reference, tuple(operands[i] for i in moving)


def _tangent_reference(*arrays: Array, routine: Routine, moving: Sequence[int]) -> list[Array]:
    operands, _, _, tangents = _unpack(routine, arrays)
    return jax.jvp(*_linearised(routine, operands, moving), tangents)[1]


def _backward_reference(*arrays: Array, routine: Routine, moving: Sequence[int]) -> list[Array]:
    operands, _, _, cotangents = _unpack(routine, arrays)
    reference, point = _linearised(routine, operands, moving)
    return list(jax.vjp(reference, *point)[1](list(cotangents)))


_tangent = _define("tangent", _tangent_reference, route=None)
_backward = _define(
    "backward",
    _backward_reference,
    lambda *arrays, routine, moving: routine.backward(*_unpack(routine, arrays), moving),
)


def _transpose_into(other: Op, cotangents: Any, *arrays: Any, **params: Any) -> list[Any]:
    linear = _unpack(params["routine"], arrays)[-1]
    known = arrays[: -len(linear)]
    transposed = other(*known, *map(ad.instantiate_zeros, cotangents), **params)
    return [None for _ in known] + [
        y if ad.is_undefined_primal(x) else None for x, y in zip(linear, transposed, strict=True)
    ]


ad.primitive_transposes[_tangent.primitive] = functools.partial(_transpose_into, _backward)
ad.primitive_transposes[_backward.primitive] = functools.partial(_transpose_into, _tangent)
