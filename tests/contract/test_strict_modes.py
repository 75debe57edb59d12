"""Every op under JAX's strict modes. Their faults show while tracing, so nothing is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.harness import lower_for_cuda
from support.rows import ON_EACH_BACKEND

import jax_cudnn_ops as jco

KEY, LENGTHS = np.zeros(2, np.uint32), np.array([3, 2], np.int32)


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def strict(young_heap):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.enable_x64(),
    ):
        yield


def check(f, inputs, implementation):
    """Lowers `f` and its gradient for a GPU."""

    def step(*inputs):
        y, pullback = jax.vjp(f, *inputs)
        assert all(a.itemsize <= 4 for a in jax.tree.leaves(y)), "x64 must widen no result"
        return y, pullback(y)

    with jco.options(implementation=implementation), jax.checking_leaks():
        lower_for_cuda(step, *inputs)


@pytest.mark.by_family
@pytest.mark.parametrize("on", ["reference", "gpu"])
@pytest.mark.parametrize("row", ON_EACH_BACKEND, ids=str)
def test_every_row(row, on, dtype):
    check(row.call, row.inputs(dtype), row.backend if on == "gpu" else "xla")


def recurrent(cell, x, **options):
    weights = jco.init_rnn(KEY, cell, 8, 8, dtype=x.dtype)
    return getattr(jco, cell)(x[:, 0], weights, **options)


def attention(x, **options):
    return jco.dot_product_attention(x, x, x, **options)


def ctc(x, dtype):
    paddings = jco.lengths_to_paddings(LENGTHS.astype(dtype), 4).astype(dtype)
    return jco.ctc_loss(x[:, 0], paddings, jnp.ones((2, 4), dtype), paddings, impossible_loss=0)


# Functions of data `(2, 4, 4, 8)` and of float32 parameters `(8,)`.
EXTRAS = {
    **{f"ctc_loss-{t}": lambda x, w, t=t: ctc(x, t) for t in ("bool", "uint32", "float32")},
    "warp": lambda x, w: jco.grid_sample(x, jco.affine_grid(x[:, 0, :2, :3], (3, 3))),
    "warp-bicubic": lambda x, w: jco.grid_sample(x, x[..., :2], "bicubic", "reflection"),
    "warp-nearest": lambda x, w: jco.grid_sample(x, x[..., :2], "nearest", "border"),
    "affine_grid-long": lambda x, w: jco.affine_grid(x[:, 0, :2, :3], (1, 5000)),
    "im2col-long": lambda x, w: jco.im2col(x, (40,), padding="SAME"),
    "dropout-traced": lambda x, w: jco.dropout(KEY, x, w[0]),
    "dropout-own": lambda x, w: jco.dropout(KEY, x, x[0, 0, 0, 0]),
    "local_response_norm-traced": lambda x, w: jco.local_response_norm(x, 3, k=x[0, 0, 0, 0]),
    "divisive_norm-traced": lambda x, w: jco.divisive_norm(x, 3, means=w, alpha=w[0]),
    "activation-traced": lambda x, w: jco.activation(x, "elu", coef=w[0]),
    "transform-cast": lambda x, w: jco.transform(x, scale=2, dtype="float16"),
    "batch_norm": lambda x, w: jco.batch_norm(x, w, w, residual=x, activation="relu"),
    "batch_norm_inference": lambda x, w: jco.batch_norm_inference(x, w, w, w, w),
    "layer_norm": lambda x, w: jco.layer_norm(x, w, w),
    "rms_norm": lambda x, w: jco.rms_norm(x, w),
    "instance_norm": lambda x, w: jco.instance_norm(x, w, w),
    "group_norm": lambda x, w: jco.group_norm(x, 2, w, w, activation="silu"),
    "lstm-lengths": lambda x, w: recurrent("lstm", x, lengths=LENGTHS),
    "gru-resets": lambda x, w: recurrent("gru", x, resets=np.eye(2, 4, dtype=bool)),
    "rnn-resets": lambda x, w: recurrent("rnn", x, lengths=LENGTHS, resets=np.eye(2, 4)),
    "attention-bias": lambda x, w: attention(x, bias=x[:, None, :, :, 0], is_causal=True),
    "attention-mask": lambda x, w: attention(x, mask=np.tri(4, dtype=bool), local_window_size=1),
    "attention-lengths": lambda x, w: attention(
        x, query_seq_lengths=LENGTHS, key_value_seq_lengths=LENGTHS
    ),
}


@pytest.mark.parametrize("on", ["xla", "auto"])
@pytest.mark.parametrize("name", EXTRAS)
def test_lengths_masks_and_parameters(name, on, dtype):
    check(EXTRAS[name], [np.ones((2, 4, 4, 8), dtype), np.ones(8, "float32")], on)
