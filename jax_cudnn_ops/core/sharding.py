"""How ops meet meshes: the types of sharded values, and the devices that share a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The sharding in a type, if its mesh has Explicit axes."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def is_half_manual(avals: Sequence[Any]) -> bool:
    """Whether an array inside `shard_map` is still sharded on an Explicit axis.

    JAX cannot transpose a non-linear function under `auto_axes` there.
    """
    return any(a.sharding.mesh.manual_axes and any(a.sharding.spec) for a in avals)


def reshard_as(x: Array, aval: Any) -> Array:
    sharding = explicit_sharding(aval)
    if sharding is None or jax.typeof(x).sharding == sharding:
        return x
    return jax.sharding.reshard(x, sharding)


def reshape_behind(x: Array, leading: int, shape: Sequence[int]) -> Array:
    """Reshapes all but the `leading` axes, which alone stay sharded on an Explicit mesh."""
    if sharding := explicit_sharding(jax.typeof(x)):
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:leading]))
    return jnp.reshape(x, (*x.shape[:leading], *shape), out_sharding=sharding)


def vary_together(operands: Any) -> Any:
    """Inside `shard_map`, makes all arrays of a pytree vary over the same mesh axes.

    The transpose of the cast is what sums the gradient of a weight that the shards share.
    """

    def axes(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    def cast(x: Array) -> Array:
        missing = tuple(sorted(union - axes(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    union = frozenset().union(*map(axes, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands) if union else operands


def devices(axis_context: Any) -> int:
    """The number of devices that run the code being lowered."""
    is_mapped = isinstance(axis_context, mlir.SPMDAxisContext)
    return axis_context.mesh.size if is_mapped else axis_context.num_devices


def partitions(axis_context: Any) -> int:
    """The number of devices among which XLA may divide the code being lowered."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in axis_context.manual_axes)
    return axis_context.num_devices


def devices_in_sight(avals: Sequence[Any], default: int = 1) -> int:
    """`partitions`, as far as it shows while tracing."""
    meshes = [*(aval.sharding.mesh for aval in avals), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[-1])
    sizes = (size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return default if mesh.empty else math.prod(sizes)


def keep_batch_sharded(
    f: Callable[..., Any], operands: Any, batch: tuple[Array, int | None], result_axes: Any
) -> Any:
    """`f(*operands)`, free to reshape and mix arrays as types on an Explicit mesh are not.

    Each result is sharded along its entry of `result_axes` as the array in `batch` is on its axis.
    """
    x, batch_axis = batch

    def specs() -> Any:
        names = None if batch_axis is None else jax.typeof(x).sharding.spec[batch_axis]
        return jax.tree.map(lambda axis: PartitionSpec(*[None] * axis, names), result_axes)

    return _with_auto_axes(f, operands, specs)


def keep_sharded(f: Callable[..., Any], x: Array, *rest: Any, replicated: int = 0) -> Any:
    """As `keep_batch_sharded`, for a result sharded as `x`, and so many more that are not."""

    def specs() -> Any:
        spec = jax.typeof(x).sharding.spec
        return (spec, *[PartitionSpec()] * replicated) if replicated else spec

    return _with_auto_axes(f, (x, *rest), specs)


def keep_types(f: Callable[..., list[Array]], operands: Any, avals: Sequence[Any]) -> list[Array]:
    """As `keep_batch_sharded`, for results sharded as the types `avals`."""
    return _with_auto_axes(f, operands, lambda: [aval.sharding.spec for aval in avals])


def _with_auto_axes(f: Callable[..., Any], operands: Any, specs: Callable[[], Any]) -> Any:
    types = list(map(jax.typeof, jax.tree.leaves(operands)))
    explicit = next(filter(None, map(explicit_sharding, types)), None)
    if explicit is None or (explicit.mesh.manual_axes and not is_half_manual(types)):
        return f(*operands)
    shardings = jax.tree.map(lambda spec: NamedSharding(explicit.mesh, spec), specs())
    axes = explicit.mesh.explicit_axes
    return jax.sharding.auto_axes(f, axes=axes, out_sharding=shardings)(*operands)
