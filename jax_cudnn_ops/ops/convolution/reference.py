"""A convolution and its gradients in `lax`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import Shape, sharding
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


def solve(*operands: Array, conv: Convolution, wanted: str) -> Array:
    """Of `y = conv(x, w)`, gives `y`, or else applies the transpose in `wanted` to `y`."""
    known, window = by_role(wanted, operands), conv.window
    shape = conv.shape_of(wanted, known)
    if 0 in (*shape, *(x.size for x in operands)):
        return jnp.zeros_like(operands[0], shape=shape)
    convolve = functools.partial(_convolve, precision=conv.precision)
    if wanted == "y":
        return convolve(
            known["x"],
            known["w"],
            ("N.C", ".IO", "N.C"),
            window.padding,
            window_strides=window.strides,
            rhs_dilation=window.dilation,
            feature_group_count=conv.groups,
        )
    # In both transposes `y` is spread out by the strides, which leaves so much of `x` beyond it.
    axes = zip(window.sizes, window.output_sizes, window.strides, window.padding, strict=True)
    margins = [(low, low + size - (count - 1) * step - 1) for size, count, step, (low, _) in axes]
    pairs = list(zip(margins, window.spans, strict=True))
    if wanted == "w":
        return convolve(
            known["x"],
            known["y"],
            ("C.N", "I.O", ".NC"),
            [(low, span - 1 - high) for (low, high), span in pairs],
            window_strides=window.dilation,
            rhs_dilation=window.strides,
            batch_group_count=conv.groups,
        )
    w = known["w"]
    if conv.groups > 1:  # From (*window, C / groups, O) to (*window, C, O / groups).
        w = w.reshape(*w.shape[:-1], conv.groups, w.shape[-1] // conv.groups).swapaxes(-3, -2)
        w = lax.collapse(w, -3, -1)
    return convolve(
        known["y"],
        lax.rev(w, range(len(window.shape))),
        ("N.C", ".OI", "N.C"),
        [(span - 1 - low, high) for (low, high), span in pairs],
        lhs_dilation=window.strides,
        rhs_dilation=window.dilation,
        feature_group_count=conv.groups,
    )


def _convolve(
    lhs: Array,
    rhs: Array,
    layouts: Sequence[str],
    padding: Sequence[tuple[int, int]],
    *,
    precision: lax.Precision,
    **params: Any,
) -> Array:
    """`lax.conv_general_dilated`, where a dot in a layout stands for the spatial axes.

    Quantizers such as Qwix patch that function, which JAX's transposes call too. Our traces are
    cached for every model, so they bind the primitive itself.
    """
    ones, spatial = (1,) * len(padding), "DHW"[-len(padding) :]
    names: Any = tuple(layout.replace(".", spatial) for layout in layouts)
    defaults = dict(
        window_strides=ones, lhs_dilation=ones, feature_group_count=1, batch_group_count=1
    )
    return lax.conv_general_dilated_p.bind(
        *sharding.vary_together([lhs, rhs]),
        padding=tuple(padding),
        dimension_numbers=lax.conv_dimension_numbers(lhs.shape, rhs.shape, names),
        precision=(precision, precision),
        preferred_element_type=None,
        out_sharding=None,
        **defaults | params,
    )
