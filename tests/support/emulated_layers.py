"""The emulator's layer routines and graph nodes, with cuDNN's limits and quirks.

Images are `(N, C, *spatial)`. A routine takes all its tensors, and returns the last of them.
"""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates


def _pullback(f, inputs, dy):
    return list(jax.vjp(f, *inputs)[1](dy))


def _convolution(shape, a, b, *, wanted, padding, strides, dilation, compute=None):
    assert compute == ("int32" if a.dtype == "int8" else None)
    if compute:
        assert b.shape[1] % 4 == 0
        assert max(b.shape[2:]) <= 32
        a, b = a.astype(compute), b.astype(compute)

    def forward(x, w):
        assert x.ndim in (4, 5)
        assert all(p <= (k - 1) * d for p, k, d in zip(padding, w.shape[2:], dilation, strict=True))
        pairs, groups = [(p, p) for p in padding], x.shape[1] // w.shape[1]
        return lax.conv_general_dilated(x, w, strides, pairs, None, dilation, None, groups)

    if wanted == "y":
        return [forward(a, b)]
    other = partial(forward, w=a) if wanted == "x" else partial(forward, a)
    return _pullback(other, [jnp.zeros_like(b, shape=shape)], b)


def _norm_axes(kind, x):
    assert x.dtype != "float64"
    assert kind != "batch" or x.shape[1] % 8 == 0
    return (0, 2, 3) if kind == "batch" else (1, 2, 3)


def _norm(shape, epsilon, x, scale, bias=0, *running, kind):
    axes = _norm_axes(kind, x)
    mean = x.mean(axes, keepdims=True) * (kind != "rms")
    variance = ((x - mean) ** 2).mean(axes, keepdims=True)
    inverse, count = lax.rsqrt(variance + epsilon), x.size // mean.size
    y = (x - mean) * inverse * scale + bias
    if kind == "batch":
        *old, momentum = running
        new = zip(old, [mean, variance * count / (count - 1)], strict=True)
        return [y, mean, inverse, *(a * (1 - momentum) + b * momentum for a, b in new)]
    return [y, inverse] if kind == "rms" else [y, mean, inverse]


def _norm_backward(shape, dy, x, scale, *statistics, kind):
    mean = partial(jnp.mean, axis=_norm_axes(kind, x), keepdims=True)
    unit = (x if kind == "rms" else x - statistics[0]) * statistics[-1]
    scaled = dy * scale
    dx = (scaled - mean(scaled) * (kind != "rms") - unit * mean(scaled * unit)) * statistics[-1]
    sums = [a.sum((0, 2, 3), keepdims=True) for a in (dy * unit, dy)]
    return [dx, *sums[: 1 if kind == "rms" else 2]]


def _pool(*tensors, mode, window, padding, strides, backward):
    assert len(tensors[0]) <= 65_535
    assert all(p < k for p, k in zip(padding, window, strict=True))
    sizes = tensors[0 if backward else 1].shape[2:]

    def taps(x, fill):
        x = jnp.pad(x, [(0, 0)] * 2 + list(zip(padding, window, strict=True)), constant_values=fill)
        ends = np.multiply(sizes, strides)
        return jnp.stack(
            [x[(..., *map(slice, at, ends + at, strides))] for at in np.ndindex(*window)]
        )

    def forward(x):
        if mode == "average":
            return taps(x, 0).mean(0)
        values = taps(x, -np.inf)
        is_max = taps(jnp.ones(x.shape, bool), False) & (
            (values == values.max(0)) | jnp.isnan(values)
        )
        return jnp.take_along_axis(values, is_max.argmax(0)[None], 0)[0]

    if backward:
        return _pullback(
            forward,
            [tensors[1] if mode == "max" else jnp.zeros_like(tensors[0], shape=tensors[1].shape)],
            tensors[-2],
        )
    y = forward(tensors[0])
    return [jnp.maximum(y, jnp.finfo(y.dtype).min) if mode == "max" else y]


def _softmax(a, *rest, log, backward):
    if backward:
        dy = rest[0]
        return [
            dy - jnp.exp(a) * dy.sum(1, keepdims=True)
            if log
            else a * (dy - (a * dy).sum(1, keepdims=True))
        ]
    return [(jax.nn.log_softmax if log else jax.nn.softmax)(a, 1, where=a != -np.inf)]


def _lrn(*tensors, size, alpha, beta, k, backward):
    def forward(x):
        squares = jnp.pad(x * x, [(0, 0), ((size - 1) // 2 + 1, size // 2), (0, 0), (0, 0)])
        running = jnp.cumsum(squares, 1)
        return x / (k + alpha / size * (running[:, size:] - running[:, :-size])) ** beta

    assert size <= 16
    return _pullback(forward, [tensors[2]], tensors[1]) if backward else [forward(tensors[0])]


def _divisive_norm(x, means, *rest, size, alpha, beta, k, backward):
    def forward(x, means):
        pad = partial(jnp.pad, pad_width=[(0, 0)] * 2 + [((size - 1) // 2, size // 2)] * rank)
        places = [(..., *map(slice, at, np.add(at, x.shape[2:]))) for at in np.ndindex(*window)]
        total = sum(pad(jnp.ones_like(x))[at] * (pad(x)[at] - means) ** 2 for at in places)
        return x / (k + alpha / math.prod(window) * total) ** beta

    rank = x.ndim - 2
    window = [size] * rank
    assert size % 2 or not backward, "wrong on cuDNN"
    return _pullback(forward, [x, means], rest[0]) if backward else [forward(x, means)]


def _grid(a, b, *, backward):
    height, width = (a if backward else b).shape[1:3]
    pixels = itertools.product(np.linspace(-1, 1, height), np.linspace(-1, 1, width))
    base = np.array([(x, y, 1) for y, x in pixels], a.dtype).reshape(height, width, 3)
    if backward:
        return [jnp.einsum("nhwi,hwj->nij", a, base)[:, None]]
    return [jnp.einsum("nij,hwj->nhwi", a[:, 0], base)]


def _sampler(x, grid, *rest, backward):
    def channel(image, grid):
        places = [(grid[..., 1 - i] + 1) / 2 * (n - 1) for i, n in enumerate(image.shape)]
        return map_coordinates(image, places, 1)

    assert len(x) <= 65_535
    assert x.shape[1] <= 1024
    forward = jax.vmap(jax.vmap(channel, (0, None)))
    return _pullback(forward, [x, grid], rest[0]) if backward else [forward(x, grid)]


def _logits(query, key, optional, *, scale, has_bias, has_lengths, left=None, right=None):
    (_, heads, queries, size), keys = query.shape, key.shape[2]
    assert size % 8 == 0
    assert has_lengths or left is None or queries <= keys
    assert len(optional) == has_bias + 2 * has_lengths
    logits = scale * query @ jnp.repeat(key, heads // key.shape[1], 1).mT
    i, j = np.ogrid[:queries, :keys]
    is_seen = (i - j <= (queries if left is None else left)) & (
        j - i <= (keys if right is None else right)
    )
    is_seen = is_seen & (i < optional[-2]) & (j < optional[-1]) if has_lengths else is_seen
    return jnp.where(is_seen, logits + optional[0] if has_bias else logits, -jnp.inf)


def _attention(shape, query, key, value, *optional, statistics, **options):
    """A query that sees no key gives NaN."""
    logits = _logits(query, key, optional, **options)
    y = jax.nn.softmax(logits) @ jnp.repeat(value, query.shape[1] // value.shape[1], 1)
    return [y, jax.nn.logsumexp(logits, -1, keepdims=True)][: 1 + statistics]


def _attention_backward(
    shape, query, key, value, y, dy, statistics, *optional, bias_gradient, deterministic, **options
):
    assert query.shape[2] * key.shape[2] > 1
    assert not options["has_bias"] or optional[0].shape[2] == query.shape[2], "wrong on cuDNN"
    logits, pullback = jax.vjp(
        lambda q, k, *bias: _logits(q, k, [*bias, *optional[len(bias) :]], **options),
        query,
        key,
        *optional[:bias_gradient],
    )
    weights = jnp.exp(logits - statistics)
    if not options["has_lengths"] and (key.shape[2] % 128 or query.shape[2] == 1):
        weights += 0 * jnp.exp(-statistics)  # The zeros that pad the last tile of keys.
    dweights, dv = _pullback(
        lambda w, v: w @ jnp.repeat(v, query.shape[1] // v.shape[1], 1), [weights, value], dy
    )
    dq, dk, *dbias = pullback(weights * (dweights - (y * dy).sum(-1, keepdims=True)))
    gradients = [dq, dk, dv]
    if options["has_lengths"]:
        ends = optional[-2], optional[-1], optional[-1]
        unwritten = [
            np.arange(d.shape[2])[:, None] >= n for d, n in zip(gradients, ends, strict=True)
        ]
        gradients = [jnp.where(at, jnp.nan, d) for at, d in zip(unwritten, gradients, strict=True)]
    return gradients + dbias


NODES = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "convolution": _convolution,
    "norm": _norm,
    "norm_backward": _norm_backward,
}
ROUTINES = {
    "divisive_norm": _divisive_norm,
    "grid": _grid,
    "lrn": _lrn,
    "pool": _pool,
    "sampler": _sampler,
    "softmax": _softmax,
}
