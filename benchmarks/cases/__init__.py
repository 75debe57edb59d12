"""The cases by family. Each module has `all_cases(scale)`, where `scale` multiplies each batch."""

from benchmarks.cases import (
    attention,
    band,
    convolution,
    ctc,
    dropout,
    layout,
    local_norm,
    models,
    norm,
    pointwise,
    pooling,
    recurrent,
    reduction,
    resnet,
    sampling,
    softmax,
)

FAMILIES = (
    band,
    pointwise,
    reduction,
    layout,
    ctc,
    recurrent,
    convolution,
    pooling,
    norm,
    local_norm,
    softmax,
    dropout,
    sampling,
    attention,
    models,
    resnet,
)
