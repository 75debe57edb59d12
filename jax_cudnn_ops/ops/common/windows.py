"""What convolutions and pools share: the axes of their data, and the geometry of their windows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_cudnn_ops.core import Shape, arguments, sharding
from jax_cudnn_ops.core.arguments import LARGEST_SIZE
from jax_cudnn_ops.ops.common import limits

Pairs = tuple[tuple[int, int], ...]
PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

SAME = ("SAME", "SAME_LOWER")  # An odd pixel of padding goes after the data, or before it.


@dataclasses.dataclass(frozen=True)
class Images:
    """The axes of a user's array. Ops see it as `(N, *sizes, channels)`."""

    batch: Shape
    sizes: Shape
    channels: int
    channels_first: bool

    @classmethod
    def parse(cls, op: str, name: str, x: Array, rank: int, channels_first: bool) -> "Images":
        if x.ndim <= rank:
            raise ValueError(
                f"{op}: {name} must have {rank} spatial axes and channels, to match the window, "
                f"got {x.shape}. For one channel add an axis of size 1."
            )
        batch, rest = x.shape[: -rank - 1], x.shape[-rank - 1 :]
        if arguments.flag(op, "channels_first", channels_first):
            return cls(batch, rest[1:], rest[0], True)
        return cls(batch, rest[:-1], rest[-1], False)

    def shape(self, sizes: Shape, channels: int) -> Shape:
        """Of an array with these batch axes and this layout."""
        return self.batch + ((channels, *sizes) if self.channels_first else (*sizes, channels))

    def canonical(self, x: Array) -> Array:
        x = x.reshape(math.prod(self.batch), *x.shape[len(self.batch) :])
        return jnp.moveaxis(x, 1, -1) if self.channels_first else x

    def restored(self, y: Array) -> Array:
        """The inverse of `canonical`."""
        y = jnp.moveaxis(y, -1, 1) if self.channels_first else y
        return y.reshape(self.batch + y.shape[1:])

    def apply(self, f: Callable[..., Array], x: Array, *rest: Any) -> Array:
        """`f(self.canonical(x), *rest)`, given back the user's axes."""

        def wrapped(x: Array, *rest: Any) -> Array:
            return self.restored(f(self.canonical(x), *rest))

        return sharding.keep_batch_sharded(wrapped, (x, *rest), (x, 0 if self.batch else None), 0)


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's walk over spatial axes of `sizes`. Negative padding crops."""

    shape: Shape
    strides: Shape
    dilation: Shape
    padding: Pairs
    sizes: Shape

    @classmethod
    def parse(
        cls, op: str, shape: Shape, sizes: Shape, strides: Any, padding: Any, dilation: Any = 1
    ) -> "Window":
        strides = per_axis(op, "strides", strides, len(shape))
        dilation = per_axis(op, "dilation", dilation, len(shape))
        window = cls(shape, strides, dilation, ((0, 0),) * len(shape), sizes)
        if isinstance(padding, str):
            name = arguments.choice(op, "padding", padding.upper(), (*SAME, "VALID"))
            pairs = tuple(lax.padtype_to_pads(sizes, window.spans, strides, name))
        else:
            pairs = tuple(_pair(op, item) for item in _spread(op, "padding", padding, len(shape)))
        window = dataclasses.replace(window, padding=pairs)
        window.check_limits(op)
        return window

    def check_limits(self, op: str) -> None:
        limits.check_window(op, "window", self.shape, self.sizes)
        for size, (low, high), span in zip(self.sizes, self.padding, self.spans, strict=True):
            is_too_long = any(limits.exceeds(n, LARGEST_SIZE) for n in (low + size + high, span))
            if is_too_long and not limits.exceeds(size, LARGEST_SIZE):
                raise ValueError(
                    f"{op}: a padded axis and a dilated window must span under 2^31 places, got "
                    f"{low + size + high} and {span}. Check padding and dilation."
                )

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.shape, self.dilation, strict=True))

    @property
    def output_sizes(self) -> Shape:
        axes = zip(self.sizes, self.padding, self.spans, self.strides, strict=True)
        return tuple(jax.core.max_dim(0, (n + sum(p) - k) // s + 1) for n, p, k, s in axes)

    def for_cudnn(self) -> tuple[dict[str, Shape], Pairs]:
        """cuDNN's parameters, for two axes or more and even padding, and the padding left over."""
        even, rest = [], []
        axes = zip(self.sizes, self.padding, self.spans, self.strides, strict=True)
        for size, (low, high), span, stride in axes:
            # The high padding matters only where it changes the number of windows.
            if (size + 2 * low - span) // stride == (size + low + high - span) // stride:
                high = low
            even.append(max(0, min(low, high, span - 1)))
            rest.append((low - even[-1], high - even[-1]))
        ones = (1,) * (2 - len(even))
        parameters = dict(
            padding=(*(0 for _ in ones), *even),
            strides=ones + self.strides,
            window=ones + self.shape,
            dilation=ones + self.dilation,
        )
        return parameters, tuple(rest)


def is_zero(padding: Pairs) -> bool:
    return all(pair == (0, 0) for pair in padding)


def pad(x: Array, padding: Pairs) -> Array:
    """Pads or crops the spatial axes of a canonical array."""
    if is_zero(padding):
        return x
    return lax.pad(
        x, jnp.zeros_like(x, shape=()), [(0, 0, 0), *((*p, 0) for p in padding), (0, 0, 0)]
    )


def unpad(x: Array, padding: Pairs) -> Array:
    """The transpose of `pad`."""
    return pad(x, tuple((-low, -high) for low, high in padding))


def padded_shape(shape: Shape, padding: Pairs) -> Shape:
    return shape[0], *(n + sum(p) for n, p in zip(shape[1:-1], padding, strict=True)), shape[-1]


def window_shape(op: str, value: Any) -> Shape:
    if not arguments.is_sequence(value) or not 1 <= len(value) <= 3:
        raise ValueError(
            f"{op}: window_shape must be a sequence of 1 to 3 sizes, got {value!r}. "
            "Pass one for each spatial axis, such as (3, 3)."
        )
    return per_axis(op, "window_shape", value, len(value))


def per_axis(op: str, name: str, value: Any, rank: int, *, minimum: int = 1) -> Shape:
    items = _spread(op, name, value, rank)
    return tuple(arguments.size(op, name, item, minimum=minimum) for item in items)


def _spread(op: str, name: str, value: Any, rank: int) -> Sequence[Any]:
    if not arguments.is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{op}: {name} must have {rank} entries, one for each spatial axis, got {value!r}. "
            "Pass an int for all axes, or a sequence of that length."
        )
    return value


def _pair(op: str, value: Any) -> tuple[int, int]:
    items = value if arguments.is_sequence(value) else [value] * 2
    if len(items) != 2:
        raise ValueError(
            f"{op}: padding must hold ints or (low, high) pairs, got {value!r}. Pass two numbers."
        )
    low, high = (arguments.size(op, "padding", item, minimum=-LARGEST_SIZE) for item in items)
    return low, high
