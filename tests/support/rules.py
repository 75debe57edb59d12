"""Lifts the rules by which `"auto"` leaves small or unpromising layers to XLA.

The tests' arrays are tiny, so under the real rules `"auto"` would hardly reach a kernel. A module
that is marked `real_rules` keeps them.
"""

import jax
import pytest

from jax_cudnn_ops.core import Need
from jax_cudnn_ops.ops.common import sizes
from jax_cudnn_ops.ops.convolution import choice
from jax_cudnn_ops.ops.norm import backends as norm
from jax_cudnn_ops.ops.pooling import api as pooling

_patch = pytest.MonkeyPatch()


def lift():
    convolution, average, rule = choice.CUDNN[1], pooling.AVG_BACKENDS[0], norm._slower_kernel
    _patch.setattr(sizes, "too_few", lambda *_: None)
    _patch.setattr(norm, "_slower_kernel", lambda call, fused: rule(call, True))
    _patch.setitem(vars(convolution), "slower", None)
    _patch.setitem(vars(average), "slower", pooling.native.slower)
    norms = norm.BATCH[0], norm.GROUP[0], norm.LAYER[0], norm.RMS[0]
    for backend in (convolution, average, pooling.MAX_BACKENDS[0], *norms):
        _patch.setitem(vars(backend), "needs", Need.NOTHING)
    jax.clear_caches()


def restore():
    _patch.undo()
    jax.clear_caches()
