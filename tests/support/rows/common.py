"""The shapes and helpers that the rows of several families share."""

from functools import partial

import numpy as np

from support.harness import Row

LAST, FIRST, ODD = (4, 2, 3, 8), (4, 3, 2, 4), (4, 3, 5)
IMAGE, SIGNAL, VOLUME = (4, 4, 5, 3), (4, 7, 2), (4, 2, 3, 3, 2)
BANDS = (8,)

Linear = partial(Row, linear=True)


def first(f):
    """The same function with the channels first in its first operand and its result."""

    def moved(x, *rest):
        return np.moveaxis(f(np.moveaxis(x, 1, -1), *rest), -1, 1)

    return moved
