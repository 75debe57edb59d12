"""The rows of `resize`, and its oracle."""

from functools import partial

import numpy as np

import jax_cudnn_ops as jco
from support.rows.common import IMAGE, SIGNAL, VOLUME, Linear, first


def matrix(old, new, method="linear", align_corners=False, antialias=True, cubic_coef=-0.5):
    """The weights along one axis, `(new, old)`, from the textbook's filters."""
    j, a = np.arange(new)[:, None], cubic_coef
    if align_corners:
        step = (old - 1) / (new - 1) if new > 1 else 0
        centres = corners = j * step
    else:
        step = old / new
        centres, corners = (j + 0.5) * step - 0.5, j * step
    if method.startswith("nearest"):
        places = corners if method == "nearest_floor" else centres + 0.5
        return 1.0 * (np.floor(places + 1e-9) == np.arange(old))
    pixels = np.arange(-2, old + 2)
    d = np.abs(pixels - centres) / (max(step, 1) if antialias else 1)
    near, far = np.polyval([a + 2, -a - 3, 0, 1], d), a * np.polyval([1, -5, 8, -4], d)
    weights = np.maximum(0, 1 - d) if method == "linear" else np.select([d < 1, d < 2], [near, far])
    if not antialias and (align_corners or a != -0.5):
        return weights @ (np.clip(pixels, 0, old - 1)[:, None] == np.arange(old))
    return weights[:, 2:-2] / weights[:, 2:-2].sum(1, keepdims=True)


def resize(x, size, *, is_transposed=False, **options):
    """With `is_transposed`, `x` is a cotangent, and `size` that of the operand."""
    for at, n in enumerate(size, 1):
        m = x.shape[at]
        weights = matrix(n, m, **options).T if is_transposed else matrix(m, n, **options)
        x = np.moveaxis(np.tensordot(weights, x, (1, at)), 0, at)
    return x


def row(name, shape, size, *, channels_first=False, transformed=False, **options):
    oracle = partial(resize, size=size, **options)
    return Linear(
        name,
        partial(jco.resize, size=size, channels_first=channels_first, **options),
        first(oracle) if channels_first else oracle,
        (shape,),
        backend="native",
        transformed=transformed,
    )


ROWS = [
    row("resize", IMAGE, (7, 3), transformed=True),
    row("resize-cubic-first", SIGNAL, (5,), method="cubic", channels_first=True),
    row("resize-nearest-volume", VOLUME, (3, 3, 2), method="nearest"),
]
