"""The rows of the scans, which have no cuDNN routine. Their steps are axis 1."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jax_cudnn_ops as jco
from support.harness import Row


def python_scan(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def gated_cell(xp, scan, x, weights):
    def step(h, x):
        a, b = xp.split(xp.einsum("bi,ij->bj", h, weights / 8, **exact), 2, 1)
        h = xp.tanh(a + x) + h / (2 + b * b)
        return h, h

    exact = dict(precision="highest") if xp is jnp else {}
    return scan(step, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)


def leaky_maximum(xp, scan, x, leak):
    def step(peak, x):
        return xp.maximum(x, peak * xp.sin(leak)), peak.sum(1)

    return scan(step, x[:, -1], x.swapaxes(0, 1))[1].T


def recurrence(a, b, initial):
    return python_scan(
        lambda h, x: (x[0] * h + x[1],) * 2, initial, np.stack([a, b]).transpose(2, 0, 1, 3)
    )[1].swapaxes(0, 1)


def scan_row(name, f, shapes, **options):
    return Native(name, partial(f, jnp, jco.scan), partial(f, np, python_scan), shapes, **options)


Native = partial(Row, calls=(1, 2), backend="native", slack=4)
ROWS = [
    scan_row("scan-cell-native", gated_cell, ((4, 4, 9), (9, 18)), transformed=True),
    scan_row("scan-elementwise-native", leaky_maximum, ((4, 5, 4), (1, 4)), second_order=False),
    Native(
        "linear_recurrence-native",
        lambda a, b, initial: jco.linear_recurrence(a / 4, b, initial),
        lambda a, b, initial: recurrence(a / 4, b, initial),
        ((4, 5, 3), (4, 5, 3), (4, 3)),
        transformed=True,
    ),
]
