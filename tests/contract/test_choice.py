"""The classes of shapes in which `"auto"` takes a kernel, each beside a near miss."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from support.harness import lower_for_cuda, lowered_on, targets, value_and_pullback

import jax_cudnn_ops as jco

pytestmark = [pytest.mark.every_case, pytest.mark.real_rules]
MAPS = (64, 56, 56, 128)


def arrays(*shapes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def conv(x, window, features, groups=1, **options):
    return partial(jco.conv, groups=groups, **options), arrays(
        x, (*window, x[-1] // groups, features)
    )


def with_addends(x):
    def f(x, kernel, bias):
        return jco.conv(x, kernel, bias, residual=x, activation="relu")

    return f, arrays(x, (1, 1, 128, 128), (128,))


def transposed(x, stride):
    return partial(jco.conv_transpose, strides=stride), arrays(x, (4, 4, 64, x[-1]))


def pool(op, x, size, stride, dtype="bfloat16"):
    return partial(op, window_shape=(size, size), strides=stride), arrays(x, dtype=dtype)


def attention(batch, queries, keys):
    return jco.dot_product_attention, arrays(*((batch, n, 8, 64) for n in (queries, keys, keys)))


def gru(steps, size):
    def f(x, w):
        return jco.gru(x, [jco.RNNWeights(w, w)])[0]

    return f, arrays((32, steps, size), (3 * size, size), dtype="float32")


def batch_norm(x, **options):
    return lambda x: jco.batch_norm(x, **options)[0], arrays(x)


def group_norm(x, **options):
    return partial(jco.group_norm, num_groups=32, **options), arrays(x)


# The function and its inputs, and the backend of its forward pass alone and of a training step.
CASES = {
    "dense": (conv(MAPS, (3, 3), 128), "xla", "xla"),
    "bias and residual": (with_addends(MAPS), "cudnn", "cudnn"),
    "bias and residual, small": (with_addends((1, 7, 7, 128)), "xla", "xla"),
    "dilated": (conv(MAPS, (3, 3), 128, dilation=2), "xla", "cudnn"),
    "dilated, small": (conv((1, 8, 8, 16), (3, 3), 16, dilation=2), "xla", "xla"),
    "grouped": (conv((16, 500, 768), (128,), 768, 16), "xla", "xla"),
    "3-D": (conv((2, 32, 32, 32, 64), (3, 3, 3), 64), "xla", "cudnn"),
    "3-D, pointwise": (conv((2, 32, 32, 32, 64), (1, 1, 1), 64), "xla", "xla"),
    "depthwise": (conv(MAPS, (3, 3), 128, 128), "native", "native"),
    "depthwise, 1-D": (conv((32, 1024, 513), (5,), 513, 513), "native", "native"),
    "depthwise, small": (conv((1, 14, 14, 128), (3, 3), 128, 128), "xla", "xla"),
    "depthwise, pointwise": (conv(MAPS, (1, 1), 128, 128), "xla", "xla"),
    "one channel": (conv((512, 28, 28, 1), (3, 3), 32), "xla", "xla"),
    "patches": (conv((128, 224, 224, 3), (16, 16), 768, strides=16), "cudnn", "cudnn"),
    "stem": (conv((64, 224, 224, 3), (7, 7), 64, strides=2), "cudnn", "cudnn"),
    "stem, small": (conv((1, 32, 32, 3), (7, 7), 64, strides=2), "xla", "xla"),
    "transposed": (transposed(MAPS, 2), "xla", "cudnn"),
    "transposed, no stride": (transposed(MAPS, 1), "xla", "xla"),
    "max pool": (pool(jco.max_pool, MAPS, 2, 2), "xla", "native"),
    "max pool, small": (pool(jco.max_pool, (2, 56, 56, 64), 2, 2), "xla", "xla"),
    "max pool, global": (pool(jco.max_pool, MAPS, 56, 56), "xla", "xla"),
    "average": (pool(jco.avg_pool, MAPS, 3, 2), "xla", "native"),
    "average, float32": (pool(jco.avg_pool, MAPS, 3, 2, "float32"), "xla", "xla"),
    "average, 2x2": (pool(jco.avg_pool, MAPS, 2, 2), "xla", "xla"),
    "batch norm and relu": (batch_norm(MAPS, activation="relu"), "xla", "native"),
    "batch norm": (batch_norm(MAPS), "xla", "xla"),
    "batch norm, small": (batch_norm((8, 7, 7, 64), activation="relu"), "xla", "xla"),
    "group norm and silu": (group_norm(MAPS, activation="silu"), "xla", "native"),
    "group norm": (group_norm(MAPS), "xla", "xla"),
    "attention": (attention(4096, 49, 49), "cudnn", "cudnn"),
    "attention, short": (attention(4096, 16, 16), "xla", "xla"),
    "attention, small": (attention(2, 128, 128), "xla", "xla"),
    "recurrent": (gru(4, 64), "native", "native"),
    "recurrent, one step": (gru(1, 64), "xla", "xla"),
    "recurrent, wide": (gru(128, 1024), "cudnn", "cudnn"),
    "recurrent, wide and short": (gru(20, 1024), "xla", "xla"),
}


def check(f, inputs, forward, training):
    step = partial(value_and_pullback, f), inputs, jax.eval_shape(f, *inputs)
    for call, taken in [((f, *inputs), forward), (step, training)]:
        assert [entry.implementation for entry in jco.explain(*call)] == [taken]
        assert taken in lowered_on(*call)


@pytest.mark.parametrize("name", CASES)
def test_a_class_of_shapes(name):
    call, *taken = CASES[name]
    check(*call, *taken)


def test_accelerate_keeps_to_the_same_classes():
    def dilated(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, (2,), ("NWC", "WIO", "NWC"))

    inputs = arrays((16, 8192, 128), (3, 128, 128))
    check(jco.accelerate(dilated), inputs, "xla", "cudnn")
    of_kernel = jax.grad(lambda x, w: dilated(x, w).sum(), 1)
    assert targets(lower_for_cuda(jco.accelerate(of_kernel), *inputs)) == ["cudnn_graph_v1"]
    (small,) = jco.explain(jco.accelerate(dilated), np.ones((1, 9, 8)), np.ones((3, 8, 8)))
    assert small.implementation == "xla"
    assert "elements" in small.reason


def test_accelerate_takes_all_three_passes_of_a_depthwise_convolution():
    def loss(x, w):
        numbers = "NHWC", "HWIO", "NHWC"
        return (lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, 128) ** 2).sum()

    step, inputs = jco.accelerate(jax.grad(loss, (0, 1))), arrays(MAPS, (3, 3, 1, 128))
    assert targets(lower_for_cuda(step, *inputs)) == ["native_kernel_v1"] * 3
