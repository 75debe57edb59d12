"""One file for each pattern that `accelerate` replaces, by the primitive at which it looks."""

from collections.abc import Mapping, Sequence

from jax_cudnn_ops.rewrite.matches import Rule
from jax_cudnn_ops.rewrite.rules import (
    attention,
    bidirectional,
    convolution,
    ctc,
    lstm,
    norm,
    pooling,
    quantized,
    recurrence,
    resize,
    sampling,
)

RULES: Mapping[str, Sequence[Rule]] = {
    "add": [recurrence.match],
    "conv_general_dilated": [quantized.match, convolution.match],
    "custom_vjp_call": [lstm.match],
    "dot_general": [attention.match],
    "jit": [resize.match, sampling.match],
    "reduce_window_max": [pooling.match_maximum],
    "reduce_window_sum": [pooling.match_sum],
    "select_and_scatter_add": [pooling.match_maximum_gradient],
    "scan": [ctc.match, bidirectional.match],
    **{root: [norm.match] for root in ("pow", "rsqrt", "sqrt")},
}
