"""Training steps of recurrent layers and of a speech model, beside Flax and PyTorch."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.experimental import rnn as experimental

import jax_cudnn_ops as jco
from benchmarks.cases.ctc import draw_labels, torch_ctc
from benchmarks.measure import Case, Function, normal, scaled, torch

RNN_SHAPES = [(16, 1000, 128, 1), (32, 400, 256, 1), (64, 256, 512, 2), (128, 128, 1024, 1)]
TOLERANCES = {"float32": 1e-2, "bfloat16": 5e-2, "float16": 1e-2}  # Products run in TF32.


def draw_weights(cell: str, features: int, size: int, dtype: str, **options) -> list:
    """With one bias, as Flax's cells have."""
    like = jax.eval_shape(lambda: jco.init_rnn(jax.random.key(0), cell, features, size, **options))
    like = jax.tree.map(lambda w: w._replace(b_hh=None), like, is_leaf=lambda w: hasattr(w, "b_hh"))
    leaves, structure = jax.tree.flatten(like)
    rng = np.random.default_rng(0)
    return structure.unflatten(
        jnp.asarray((rng.uniform(-1, 1, w.shape) / size**0.5).astype(dtype)) for w in leaves
    )


def flax_layer(x: jax.Array, w: jco.RNNWeights, reverse: bool = False) -> jax.Array:
    size, zeros = w.w_hh.shape[1], nnx.initializers.zeros
    is_lstm = len(w.w_hh) == 4 * size
    cell = (nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell)(
        x.shape[2], size, kernel_init=zeros, recurrent_kernel_init=zeros, rngs=nnx.Rngs(0)
    )
    cell.dense_i.kernel, cell.dense_h.kernel = nnx.Param(w.w_ih.T), nnx.Param(w.w_hh.T)
    (cell.dense_h if is_lstm else cell.dense_i).bias = nnx.Param(w.b_ih)
    h = jnp.zeros((len(x), size), x.dtype)
    return nnx.RNN(cell, reverse=reverse, keep_order=True)(
        x, initial_carry=(h, h) if is_lstm else h
    )


def unrolled_layer(x: jax.Array, w: jco.RNNWeights) -> jax.Array:
    """What a user would write for speed: the input projection hoisted, and 16 steps unrolled."""
    size, sigmoid = w.w_hh.shape[1], jax.nn.sigmoid

    def step(state, from_x):
        h, c = state
        from_h = h @ w.w_hh.T
        if len(w.w_hh) == 4 * size:
            i, f, g, o = jnp.split(from_x + from_h, 4, 1)
            c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
            h = sigmoid(o) * jnp.tanh(c)
        else:
            r, z = jnp.split(sigmoid(from_x + from_h)[:, :-size], 2, 1)
            h = (1 - z) * jnp.tanh(from_x[:, -size:] + r * from_h[:, -size:]) + z * h
        return (h, c), h

    h = jnp.zeros((len(x), size), x.dtype)
    return jax.lax.scan(step, (h, h), x.swapaxes(0, 1) @ w.w_ih.T + w.b_ih, unroll=16)[1].swapaxes(
        0, 1
    )


def stacked(layer: Function) -> Function:
    def network(x, weights, *_):
        for w in weights:
            x = (
                jnp.concatenate([layer(x, w[0]), layer(x, w[1], True)], 2)
                if len(w) == 2
                else layer(x, w)
            )
        return x

    return network


def experimental_lstm(x: jax.Array, weights: list, *_) -> jax.Array:
    batch, steps, size = x.shape
    matrices = [m.ravel() for w in weights for m in (w.w_ih, w.w_hh)]
    biases = [b for w in weights for b in (w.b_ih, jnp.zeros_like(w.b_ih))]
    h = jnp.zeros((len(weights), batch, size))
    packed, lengths = jnp.concatenate(matrices + biases), jnp.full(batch, steps, jnp.int32)
    return experimental.lstm(x, h, h, packed, lengths, size, size, len(weights), 0.0, False)[0]


def torch_network(cell: str, weights: list):
    is_paired = len(weights[0]) == 2
    first = weights[0][0] if is_paired else weights[0]
    module = getattr(torch.nn, cell.upper())(
        first.w_ih.shape[1],
        first.w_hh.shape[1],
        len(weights),
        batch_first=True,
        bidirectional=is_paired,
    )
    arrays = jco.convert.rnn_to_torch(jax.tree.map(lambda w: w.float().cpu().numpy(), weights))
    module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return module.to("cuda", first.w_hh.dtype)


def rnn_case(
    cell: str, dtype: str, batch: int, steps: int, size: int, layers: int, *, brief: bool = False
) -> Case:
    def draw():
        lengths = np.linspace(steps, steps // 2, batch).astype(np.int32)
        x, dy = (normal(seed, (batch, steps, size), dtype) for seed in (0, 1))
        return x, draw_weights(cell, size, size, dtype, num_layers=layers), jnp.asarray(lengths), dy

    def step(network: Function) -> Function:
        def both(x, weights, lengths, dy):
            y, pullback = jax.vjp(lambda x, weights: network(x, weights, lengths), x, weights)
            return y, pullback(dy)

        return both

    def in_torch(x, weights, _, dy):
        module, x = torch_network(cell, weights), x.requires_grad_()
        wanted = [x, *module.parameters()]
        return lambda: (y := module(x)[0], torch.autograd.grad(y, wanted, dy)[0])

    op = getattr(jco, cell)
    is_full = not brief and dtype != "float16"
    peers = {"flax": stacked(flax_layer)} | (
        {"unrolled": stacked(unrolled_layer)} if is_full else {}
    )
    if (cell, dtype, jax.default_backend(), brief) == ("lstm", "float32", "gpu", False):
        peers["experimental"] = experimental_lstm
    ragged = step(lambda x, weights, lengths: op(x, weights, lengths=lengths)[0])
    return Case(
        f"{cell}/{batch}x{steps}x{size}x{layers}/{dtype}",
        draw,
        step(lambda x, weights, _: op(x, weights)[0]),
        {name: step(network) for name, network in peers.items()},
        None if brief else in_torch,
        TOLERANCES[dtype],
        variants={"ragged": ragged} if is_full else {},
    )


def speech_case(batch: int) -> Case:
    frames, features, size, length, classes = 400, 80, 256, 80, 32

    def draw():
        weights = draw_weights("lstm", features, size, "float32", num_layers=3, bidirectional=True)
        parameters = normal(1, (2 * size, classes)), weights
        return parameters, normal(0, (batch, frames, features)), draw_labels(batch, length, classes)

    def step(network: Function, ctc_loss: Function) -> Function:
        def loss(parameters, x, labels):
            logits = network(x, parameters[1]) @ parameters[0]
            return ctc_loss(logits, jnp.zeros(x.shape[:2]), labels, jnp.zeros(labels.shape)).sum()

        return jax.value_and_grad(loss)

    def in_torch(parameters, x, labels):
        head, module, labels = (
            parameters[0].requires_grad_(),
            torch_network("lstm", parameters[1]),
            labels.long(),
        )
        wanted = [head, *module.parameters()]
        return lambda: (
            loss := torch_ctc(module(x)[0] @ head, labels),
            torch.autograd.grad(loss, wanted)[0],
        )

    return Case(
        f"speech/{batch}x{frames}/float32",
        draw,
        step(lambda x, weights: jco.lstm(x, weights)[0], jco.ctc_loss),
        {"flax": step(stacked(flax_layer), optax.ctc_loss)},
        in_torch,
        TOLERANCES["float32"],
    )


def all_cases(scale: float) -> Iterator[Case]:
    """Names are `op/shape/dtype`. `scale` multiplies each batch."""

    def sizes(batch: int, *rest: int) -> tuple[int, ...]:
        return scaled(batch, scale), *rest

    for cell in ("lstm", "gru"):
        for dtype in ("float32", "bfloat16"):
            yield from (rnn_case(cell, dtype, *sizes(*shape)) for shape in RNN_SHAPES)
        # cuDNN's persistent algorithms take float16, and not bfloat16.
        yield from (rnn_case(cell, "float16", *sizes(*shape)) for shape in RNN_SHAPES[:2])
    # So small that the time is the latency of its steps alone: the floor of a recurrence.
    yield rnn_case("lstm", "bfloat16", *sizes(2, 1000, 16, 1), brief=True)
    yield speech_case(*sizes(32))
    # Ten times the length, for memory.
    yield rnn_case("lstm", "float32", *sizes(16, 10_000, 128, 1), brief=True)
