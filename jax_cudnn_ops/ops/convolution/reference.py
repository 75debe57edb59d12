"""A convolution and its gradients in `lax`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import Shape
from jax_cudnn_ops.ops.common import windows

ROLES = ("x", "w", "y")


@dataclasses.dataclass(frozen=True)
class Convolution:
    window: windows.Window
    groups: int
    precision: lax.Precision

    def __str__(self) -> str:
        return "x".join(map(str, self.window.shape))  # Keeps printed jaxprs short.

    def shape_of(self, wanted: str, known: Mapping[str, Any]) -> Shape:
        match wanted:
            case "x":
                return known["y"].shape[0], *self.window.sizes, known["w"].shape[-2] * self.groups
            case "w":
                return *self.window.shape, known["x"].shape[-1] // self.groups, known["y"].shape[-1]
        return known["x"].shape[0], *self.window.output_sizes, known["w"].shape[-1]


def by_role(wanted: str, operands: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((role for role in ROLES if role != wanted), operands, strict=True))


def _convolve(x: Array, w: Array, *, conv: Convolution) -> Array:
    window = conv.window
    shape = conv.shape_of("y", dict(x=x, w=w))
    if 0 in (*shape, x.size):
        return jnp.zeros_like(x, shape=shape)
    padding = window.padding
    if any(jax.export.is_symbolic_dim(n) for pair in padding for n in pair):
        x, padding = windows.pad(x, padding), ((0, 0),) * len(padding)
    spatial = "DHW"[-len(window.shape) :]
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=conv.groups,
        precision=conv.precision,
    )


def solve(*operands: Array, conv: Convolution, wanted: str) -> Array:
    """Of `y = conv(x, w)`, gives `y`, or else applies the transpose in `wanted` to `y`."""
    known = by_role(wanted, operands)
    if wanted == "y":
        return _convolve(**known, conv=conv)
    like, y = jnp.zeros_like(operands[0], shape=conv.shape_of(wanted, known)), known.pop("y")
    return jax.linear_transpose(lambda a: _convolve(**known, **{wanted: a}, conv=conv), like)(y)[0]
