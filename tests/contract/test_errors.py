"""Bad input is refused at trace time, with the rule, what was received and the fix."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_ops as jco

x = np.ones((2, 4, 6, 8), np.float32)
LABELS = np.ones((4, 2), int)
KERNEL = np.ones((3, 3, 8, 5), np.float32)


BYTES, FP8 = x.astype("int8"), "float8_e4m3fn"


def quantized(data=BYTES, kernel=KERNEL, **options):
    return jco.quantized_conv(data, kernel.astype("int8"), **options)


def enter(**options):
    with jco.options(**options):
        pass


def ctc(logits=x[0], frames=x[0, ..., 0], labels=LABELS, ends=LABELS, **options):
    return jco.ctc_loss(logits, frames, labels, ends, **options)


def transposed(**options):
    return jco.conv_transpose(x, KERNEL.swapaxes(2, 3), **options)


def recurrent(cell="lstm", op=None, data=x[0], change=lambda w: w, sizes=(), **options):
    weights = jco.init_rnn(jax.random.key(0), cell, 8, 5, **dict(sizes))
    return getattr(jco, op or cell)(data, change(weights), **options)


BAD_CALLS = [
    (ValueError, r"logits must have shape \(batch", lambda: ctc(x[0, 0])),
    (TypeError, "logits must be real", lambda: ctc(1j * x[0])),
    (ValueError, "whole numbers, got 1.5", lambda: ctc(labels=1.5 * LABELS, ends=0 * LABELS)),
    (TypeError, "labels must be real", lambda: ctc(labels=1j * LABELS)),
    (TypeError, "impossible_loss must be real", lambda: ctc(impossible_loss=1j)),
    (ValueError, "whole numbers, got nan", lambda: jco.lengths_to_paddings([np.nan], 4)),
    (ValueError, "whole numbers, got inf", lambda: jco.lengths_to_paddings(np.inf, 4)),
    (ValueError, "got 2.000000001", lambda: jco.lengths_to_paddings([2 + 1e-9], 4)),
    (TypeError, "over 256", lambda: jco.lengths_to_paddings(np.array(257, "bfloat16"), 300)),
    (TypeError, "over 2048", lambda: jco.lengths_to_paddings(jnp.ones(1, "float16"), 2049)),
    (ValueError, r"labels must have shape \(4, length\)", lambda: ctc(labels=LABELS.T)),
    (ValueError, "use lengths_to_paddings", lambda: ctc(frames=np.full(4, 6))),
    (ValueError, r"label_paddings must have shape \(4, 2\)", lambda: ctc(ends=LABELS.T)),
    (ValueError, "blank_id must be one of the 8 classes", lambda: ctc(blank_id=8)),
    (ValueError, "size must be at least 0", lambda: jco.lengths_to_paddings([1], -1)),
    (ValueError, "x must have shape", lambda: recurrent(data=x)),
    (ValueError, r"weights\[0\].w_ih must have shape \(20, 6\)", lambda: recurrent(data=x[..., 0])),
    (ValueError, "weights are for 'gru'", lambda: recurrent(op="gru")),
    (TypeError, "weights must be a list", lambda: recurrent(change=lambda w: {"a": 1})),
    (
        TypeError,
        r"weights\[0\] must be an RNNWeights",
        lambda: recurrent(change=lambda w: [w[0][:4]]),
    ),
    (ValueError, "same directions", lambda: recurrent(change=lambda w: [w[0], (w[0], w[0])])),
    (ValueError, "without w_ih", lambda: recurrent(change=lambda w: [w[0]._replace(w_ih=None)])),
    (TypeError, "state must be an LSTMState", lambda: recurrent(state=(x, x))),
    (
        ValueError,
        r"state must have shape \(1, 4, 5\)",
        lambda: recurrent("gru", state=np.ones((4, 5))),
    ),
    (
        ValueError,
        r"lengths must have shape \(6,\)",
        lambda: recurrent(lengths=[1] * 4, time_major=True),
    ),
    (ValueError, "lengths must hold whole", lambda: recurrent(lengths=np.full(4, 1.5))),
    (ValueError, r"resets must have shape \(4, 6\)", lambda: recurrent(resets=x[0])),
    (
        ValueError,
        "one direction",
        lambda: recurrent(sizes={"bidirectional": True}, resets=x[0, ..., 0]),
    ),
    (ValueError, "must come with a key", lambda: recurrent(dropout_rate=0.1)),
    (ValueError, r"must lie in \[0, 1\]", lambda: recurrent(dropout_rate=2)),
    (TypeError, "key must be one random key", lambda: recurrent(dropout_rate=0.1, key=0)),
    (TypeError, "cell_clip must be a static number", lambda: recurrent(cell_clip="1")),
    (ValueError, "cell_clip must be positive", lambda: recurrent(cell_clip=0)),
    (ValueError, "precision must be", lambda: recurrent(precision="best")),
    (ValueError, "activation must be a known name", lambda: recurrent("rnn", activation="gelu")),
    (ValueError, "proj_size must go with", lambda: recurrent("gru", sizes={"proj_size": 2})),
    (TypeError, "dtype must be a float type", lambda: recurrent(sizes={"dtype": int})),
    (TypeError, "dtype must be a float type", lambda: recurrent(sizes={"dtype": "text"})),
    (
        TypeError,
        "dtype must be a float type",
        lambda: jco.dot_product_attention(x, x, x, dtype="text"),
    ),
    (ValueError, "axis must be an axis of shape", lambda: jco.band_bias(x, x[0, 0, 0], axis=4)),
    (ValueError, "use gate_bias", lambda: jco.band_bias(x, x[:1, :1, :1])),
    (ValueError, "got 'swiss'", lambda: jco.band_bias(x, x[0, 0, 0], activation="swiss")),
    (TypeError, "bias must be an array", lambda: jco.band_bias(x, None)),
    (TypeError, "x must be an array", lambda: jco.square("x")),
    (TypeError, "x must be an array", lambda: jco.square(jax.random.key(0))),
    (ValueError, "must follow the batch axis", lambda: jco.band_mean(x, axis=0)),
    (ValueError, "scale must be a scalar", lambda: jco.band_mean(x, scale=np.ones(8))),
    (TypeError, "axis must be a static integer", lambda: jco.band_mean(x, axis=1.0)),
    (ValueError, "must have a batch axis", lambda: jco.item_mean(1.0)),
    (TypeError, "list or tuple", lambda: jco.band_concat(x)),
    (ValueError, "at least one array", lambda: jco.band_concat([])),
    (ValueError, r"arrays\[1\] must match", lambda: jco.band_concat([x, x[:, :2]])),
    (ValueError, r"arrays\[1\] must match", lambda: jco.band_concat([x, x[..., 0]])),
    (ValueError, "max_bands must be at least 0", lambda: jco.band_concat([x], max_bands=-1)),
    (ValueError, "stop=9", lambda: jco.band_select(x, 0, 9)),
    (ValueError, "start=-1", lambda: jco.band_select(x, -1, 4)),
    (ValueError, "start=5", lambda: jco.band_select(x, 5, 4)),
    (TypeError, "static", lambda: jax.jit(lambda i: jco.band_select(x, i, 4))(0)),
    (ValueError, "gate must broadcast", lambda: jco.gate_bias(x[:1], x)),
    (ValueError, "must hold 2 scalars", lambda: jco.weighted_sum([x, x], [1.0])),
    (ValueError, "must hold 1 scalars", lambda: jco.weighted_sum([x], 1.0)),
    (ValueError, "broadcast together", lambda: jco.weighted_sum([x, x[..., :3]])),
    (ValueError, "broadcast together", lambda: jco.binary(x, x[..., :3], "max")),
    (ValueError, "got 'sub'", lambda: jco.binary(x, x, "sub")),
    (ValueError, "must not repeat", lambda: jco.reduce(x, "sum", (1, -3))),
    (ValueError, "got 'median'", lambda: jco.reduce(x, "median")),
    (ValueError, "at least one element", lambda: jco.arg_reduce(x[:0], "max", 0)),
    (TypeError, "static integer", lambda: jco.arg_reduce(x, "max", (0, 1))),
    (ValueError, "coef must go with", lambda: jco.activation(x, "relu", coef=1.0)),
    (ValueError, "must not be negative", lambda: jco.activation(x, "clipped_relu", coef=-1)),
    (TypeError, "derivative must be a function", lambda: jco.custom_activation(abs, 1.0)),
    (ValueError, "must keep the shape", lambda: jco.custom_activation(jnp.sum, jnp.sum)(x)),
    (ValueError, "must name all 4 axes", lambda: jco.transform(x, permutation=(1, 0))),
    (ValueError, "must hold 4", lambda: jco.transform(x, padding=(1, 1))),
    (ValueError, "at least 0", lambda: jco.transform(x, padding=[(0, -1)] * 4)),
    (TypeError, "numeric type", lambda: jco.transform(x, dtype="text")),
    (ValueError, "must divide the height", lambda: jco.space_to_depth(x, 4)),
    (ValueError, "at least 1", lambda: jco.space_to_depth(x, 0)),
    (ValueError, "a height, a width and bands", lambda: jco.space_to_depth(x[0, 0], 2)),
    (ValueError, "must divide the 8 bands", lambda: jco.depth_to_space(x, 3)),
    (
        ValueError,
        r"kernel must have shape \(\*window, 8 / 1",
        lambda: jco.conv(x, KERNEL[:, :, :4]),
    ),
    (ValueError, "a multiple of 2", lambda: jco.conv(x, KERNEL[:, :, :4], groups=2)),
    (ValueError, "1 to 3 window axes", lambda: jco.conv(x, KERNEL[0, 0])),
    (ValueError, "none empty", lambda: jco.conv(x, KERNEL[:0])),
    (ValueError, "2 spatial axes", lambda: jco.conv(x[0, 0], KERNEL)),
    (ValueError, r"bias must have shape \(5,\)", lambda: jco.conv(x, KERNEL, np.ones(8))),
    (ValueError, "residual must have the result's", lambda: jco.conv(x, KERNEL, residual=x)),
    (ValueError, "strides must have 2 entries", lambda: jco.conv(x, KERNEL, strides=(1, 1, 1))),
    (ValueError, "dilation must be at least 1", lambda: jco.conv(x, KERNEL, dilation=0)),
    (ValueError, "got 'CIRCULAR'", lambda: jco.conv(x, KERNEL, padding="circular")),
    (ValueError, "low, high", lambda: jco.conv(x, KERNEL, padding=[(1, 1, 1), 1])),
    (TypeError, "padding must be a static integer", lambda: jco.conv(x, KERNEL, padding=1.5)),
    (ValueError, "kernel must end in the 8 channels", lambda: jco.conv_transpose(x, KERNEL)),
    (ValueError, "must be 0 with", lambda: transposed(strides=2, output_padding=1)),
    (ValueError, "less than the strides", lambda: transposed(padding=0, output_padding=1)),
    (ValueError, "must leave a result", lambda: transposed(padding=4)),
    (TypeError, "got float32 and int8", lambda: quantized(x)),
    (TypeError, "got uint8 and int8", lambda: quantized(x.astype("uint8"))),
    (TypeError, "got float8_e4m3fn and int8", lambda: quantized(x.astype(FP8))),
    (TypeError, "got float32 and float32", lambda: jco.quantized_conv(x, KERNEL)),
    (TypeError, "dtype must be one of int8", lambda: quantized(dtype="uint8")),
    (TypeError, "dtype must be one of int8", lambda: quantized(dtype=BYTES)),
    (ValueError, r"scale must be a scalar or have shape \(5,", lambda: quantized(scale=x[0, 0, 0])),
    (ValueError, "bias must be a scalar or", lambda: quantized(bias=np.ones((5, 1)))),
    (TypeError, "scale must be real", lambda: quantized(scale=1j)),
    (TypeError, "residual must be real", lambda: quantized(residual=1j * x[..., :5])),
    (ValueError, "residual must have the result's shape", lambda: quantized(residual=x)),
    (ValueError, "must go with a residual", lambda: quantized(residual_scale=2.0)),
    (ValueError, "kernel must have shape", lambda: quantized(BYTES[..., :4])),
    (ValueError, "vector_size must be 4 or 32", lambda: quantized(vector_size=8)),
    (ValueError, "must fill vectors of 4, got 8 and 5", lambda: quantized(vector_size=4)),
    (
        ValueError,
        r"\(\*batch, 2, \*spatial, 4\)",
        lambda: quantized(BYTES, KERNEL[..., :4], vector_size=4),
    ),
    (TypeError, "dtype must be one of int8", lambda: jco.quantize(x, 1, "int16")),
    (TypeError, "dtype must be one of int8", lambda: jco.quantize(x, 1, None)),
    (TypeError, "x must be real", lambda: jco.quantize(1j * x, 1)),
    (ValueError, "scale must broadcast to the shape", lambda: jco.quantize(x, np.ones(4))),
    (ValueError, "scale must broadcast to the shape", lambda: jco.quantize(x[0], x)),
    (ValueError, "a sequence of 1 to 3 sizes", lambda: jco.max_pool(x, 2)),
    (ValueError, "window_shape must be at least 1", lambda: jco.im2col(x, (2, 0))),
    (ValueError, "must not be negative", lambda: jco.avg_pool(x, (2, 2), padding=-1)),
    (ValueError, r"scale must have shape \(8,\)", lambda: jco.batch_norm(x, np.ones(4))),
    (ValueError, "residual must have the shape", lambda: jco.batch_norm(x, residual=x[0])),
    (ValueError, "var must have shape", lambda: jco.batch_norm_inference(x, x[0, 0, 0], 1.0)),
    (ValueError, "epsilon must be finite and not", lambda: jco.layer_norm(x, epsilon=-1)),
    (ValueError, "must be an axis", lambda: jco.rms_norm(1.0)),
    (ValueError, "must follow the batch", lambda: jco.instance_norm(x, axis=0)),
    (ValueError, "must divide the 8 channels", lambda: jco.group_norm(x, 3)),
    (ValueError, "size must be at least 1", lambda: jco.local_response_norm(x, 0)),
    (ValueError, "1 to 3 spatial axes", lambda: jco.divisive_norm(x[0, 0], 3)),
    (ValueError, "means must broadcast", lambda: jco.divisive_norm(x[0], 3, means=x)),
    (ValueError, "must not repeat", lambda: jco.softmax(x, (3, -1))),
    (TypeError, "one random key", lambda: jco.dropout(0, x, 0.5)),
    (ValueError, r"rate must lie in \[0, 1\]", lambda: jco.dropout(jax.random.key(0), x, 1.5)),
    (ValueError, r"shape \(N, 2, 3\)", lambda: jco.affine_grid(np.eye(2, 3), (2, 2))),
    (ValueError, r"size must be \(H, W\)", lambda: jco.affine_grid(np.ones((1, 2, 3)), x.shape)),
    (ValueError, "grid must have shape", lambda: jco.grid_sample(x, x)),
    (ValueError, "at least one pixel", lambda: jco.grid_sample(x[:, :0], x[..., :2])),
    (ValueError, "got 'linear'", lambda: jco.grid_sample(x, x[..., :2], "linear")),
    (ValueError, "got 'cuda'", lambda: jco.square(x, implementation="cuda")),
    (ValueError, "got 'fast'", lambda: enter(implementation="fast")),
    (TypeError, "must be a bool", lambda: enter(deterministic="yes")),
    (ValueError, "at least 0", lambda: enter(workspace_limit=-1)),
]


@pytest.mark.parametrize(("kind", "pattern", "call"), BAD_CALLS)
def test_bad_input(kind, pattern, call):
    with pytest.raises(kind, match=pattern) as caught:
        jax.eval_shape(call)
    assert re.match(r"\w+: .+, got .+\. [A-Z].+\.$", str(caught.value))


FLAGS = [
    ("keepdims", partial(jco.band_mean, x)),
    ("keepdims", partial(jco.item_mean, x)),
    ("keepdims", partial(jco.reduce, x, "max")),
    ("flip_kernel", partial(jco.conv, x, KERNEL)),
    ("count_include_pad", partial(jco.avg_pool, x, (2, 2))),
    ("align_corners", partial(jco.affine_grid, x[:, 0, :2, :3], (2, 2))),
    ("align_corners", partial(jco.grid_sample, x, x[..., :2])),
    ("channels_first", partial(jco.grid_sample, x, x[..., :2])),
    ("channels_first", partial(jco.conv, x, KERNEL)),
    ("channels_first", partial(jco.max_pool, x, (2, 2))),
    ("channels_first", partial(jco.space_to_depth, x, 2)),
    ("channels_first", partial(jco.divisive_norm, x, 3)),
]


@pytest.mark.every_case
@pytest.mark.parametrize(("name", "op"), FLAGS)
def test_a_flag_is_a_static_bool(name, op):
    for value in ("False", [False], 2):
        with pytest.raises(TypeError, match=f"{name} must be a static bool"):
            jax.eval_shape(partial(op, **{name: value}))
    with pytest.raises(TypeError, match=f"{name} must be a static bool"):
        jax.eval_shape(op, **{name: False})
    programs = {str(jax.make_jaxpr(partial(op, **{name: x}))()) for x in (False, np.False_, 0)}
    assert len(programs) == 1


def test_band_bias_suggests_channels_first():
    message = (
        "band_bias: bias must have shape (64,) to match axis -1 of x (8, 32, 32, 64), got (32,). "
        "For channels-first data pass axis=1."
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        jco.band_bias(np.ones((8, 32, 32, 64)), np.ones(32))


UNSUPPORTED = [
    ("not int32", lambda: jco.square(np.arange(8))),
    ("no native kernel", lambda: jco.square(x, implementation="native")),
    ("coef as a finite constant", lambda: jax.jit(lambda c: jco.activation(x, "elu", coef=c))(1.0)),
    ("at most 8 axes", lambda: jco.transform(np.ones((2,) * 9), permutation=range(8, -1, -1))),
    ("Python function", lambda: jco.custom_activation(abs, abs)(x, implementation="cudnn")),
    (
        "static shapes",
        lambda: jax.eval_shape(
            jco.square, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f4")
        ),
    ),
]


@pytest.mark.parametrize(("limit", "call"), UNSUPPORTED)
def test_cudnn_names_its_limit(limit, call, cudnn):
    with pytest.raises(jco.UnsupportedError, match=f'{limit}.*Pass implementation="auto"'):
        jax.eval_shape(call)


def test_a_product_has_no_transpose():
    with pytest.raises(ValueError, match="linear function"):
        jax.linear_transpose(jco.square, x)(x)
