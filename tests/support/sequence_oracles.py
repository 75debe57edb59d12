"""Recurrent networks and the CTC loss in NumPy, one row and one step at a time."""

import itertools

import numpy as np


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
