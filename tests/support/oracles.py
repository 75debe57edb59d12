"""The ops in plain NumPy. Images are `(N, *spatial, C)`, and padding is pairs."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, shape, strides=1, padding=0, dilation=1, fill=0):
    """Returns `(N, *windows, C, places)`."""
    rank = len(shape)
    strides, dilation = (np.broadcast_to(n, rank) for n in (strides, dilation))
    x = np.pad(x, [(0, 0), *np.broadcast_to(padding, (rank, 2)), (0, 0)], constant_values=fill)
    views = sliding_window_view(x, (np.array(shape) - 1) * dilation + 1, range(1, rank + 1))
    steps = [slice(None, None, n) for n in (1, *strides, 1, *dilation)]
    return views[tuple(steps)].reshape(*views[tuple(steps)].shape[: rank + 2], -1)


def adaptive_pool(x, size, reduce):
    for axis, bins in enumerate(size, 1):
        n = x.shape[axis]
        spans = [range(i * n // bins, -(-(i + 1) * n // bins)) for i in range(bins)]
        x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
    return x


def conv(x, w, groups=1, **geometry):
    patches = windows(x, w.shape[:-2], **geometry)
    pairs = zip(np.split(patches, groups, -2), np.split(w, groups, -1), strict=True)
    return np.concatenate(
        [np.einsum("...cp,pco->...o", a, b.reshape(-1, *b.shape[-2:])) for a, b in pairs], -1
    )


def conv_transpose(x, w, strides=1, crop=0, dilation=1, groups=1):
    """Adds a copy of the kernel for each input, then crops. Negative `crop` pads."""
    rank = x.ndim - 2
    strides, dilation = (np.broadcast_to(n, rank) for n in (strides, dilation))
    sizes = (np.array(x.shape[1:-1]) - 1) * strides + (np.array(w.shape[:-2]) - 1) * dilation + 1
    y = np.zeros((len(x), *sizes, w.shape[-2] * groups))
    for place in np.ndindex(w.shape[:-2]):
        pairs = zip(np.split(x, groups, -1), np.split(w[place], groups, -1), strict=True)
        start = place * dilation
        at = map(slice, start, start + (np.array(x.shape[1:-1]) - 1) * strides + 1, strides)
        y[(slice(None), *at)] += np.concatenate([a @ b.T for a, b in pairs], -1)
    crop = np.broadcast_to(crop, (rank, 2))
    y = np.pad(y, [(0, 0), *np.maximum(-crop, 0), (0, 0)])
    return y[(slice(None), *(slice(low, -high or None) for low, high in np.maximum(crop, 0)))]


def standardise(x, axes, epsilon=1e-6):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def local_response_norm(x, size, alpha, beta, k):
    squares = windows(x.reshape(-1, x.shape[-1], 1) ** 2, [size], 1, (size // 2, (size - 1) // 2))
    return x / (k + alpha * squares.mean(-1).reshape(x.shape)) ** beta


def divisive_norm(x, means, size, alpha, beta, k):
    around = windows(x, [size] * (x.ndim - 2), 1, ((size - 1) // 2, size // 2), fill=np.nan)
    return x / (k + alpha * np.nan_to_num((around - means[..., None]) ** 2).mean(-1)) ** beta


def centres(size, align_corners):
    return np.linspace(-1, 1, size) if align_corners else (2 * np.arange(size) + 1) / size - 1


def affine_grid(theta, size, align_corners):
    lines = np.meshgrid(*(centres(n, align_corners) for n in size), indexing="ij")
    return np.einsum("nij,j...->n...i", theta, np.stack([*lines[::-1], np.ones(size)]))


def grid_sample(x, grid, align_corners):
    """Linear, with zeros outside: each pixel is a tent."""

    def tents(points, size):
        at = centres(size, align_corners)
        return np.maximum(0, 1 - np.abs(points[..., None] - at) / (at[1] - at[0]))

    axes = "dhw"[5 - x.ndim :]
    weights = [tents(grid[..., -1 - i], size) for i, size in enumerate(x.shape[1:-1])]
    return np.einsum("".join(f"n...{a}," for a in axes) + f"n{axes}c->n...c", *weights, x)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def cell_step(kind, x, h, c, w, clip):
    from_x = np.tile(x, len(w.w_hh) // len(x)) if w.w_ih is None else w.w_ih @ x
    from_x = from_x + (0 if w.b_ih is None else w.b_ih)
    from_h = w.w_hh @ h + (0 if w.b_hh is None else w.b_hh)
    if kind == "lstm":
        i, f, g, o = (from_x + from_h).reshape(4, -1)
        c = sigmoid(f) * np.clip(c, -clip, clip) + sigmoid(i) * np.tanh(g)
        c = np.clip(c, -clip, clip)
        h = sigmoid(o) * np.tanh(c)
        return h if w.w_hr is None else w.w_hr @ h, c
    if kind == "gru":
        r, z, _ = sigmoid(from_x + from_h).reshape(3, -1)
        n = np.tanh(from_x[-len(h) :] + r * from_h[-len(h) :])
        return (1 - z) * n + z * h, c
    return np.tanh(from_x + from_h) if kind == "tanh" else np.maximum(from_x + from_h, 0), c


def recurrent(kind, x, weights, h, c, lengths, clip=np.inf, resets=None):
    """Batch first. Returns `y`, `h` and `c`, which passes through a cell that has none."""
    h, c, places = h.copy(), c.copy(), itertools.count()
    for layer in weights:
        outputs = []
        for direction, w in enumerate(layer if len(layer) == 2 else [layer]):
            at, y = next(places), np.zeros((*x.shape[:2], h.shape[2]))
            for b, length in enumerate(lengths):
                for t in range(length)[:: -1 if direction else 1]:
                    if resets is not None and resets[b, t]:
                        h[at, b], c[at, b] = 0, 0 if kind == "lstm" else c[at, b]
                    h[at, b], c[at, b] = cell_step(kind, x[b, t], h[at, b], c[at, b], w, clip)
                    y[b, t] = h[at, b]
            outputs.append(y)
        x = np.concatenate(outputs, -1)
    return x, h, c


def ctc(logits, label, blank=0):
    """The loss of one row, as a sum over every path that spells the label."""
    log_probs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    paths = itertools.product({blank, *label}, repeat=len(logits))
    scores = [
        log_probs[np.arange(len(path)), np.array(path, int)].sum()
        for path in paths
        if [k for k, _ in itertools.groupby(path) if k != blank] == list(label)
    ]
    return -np.logaddexp.reduce(scores)
