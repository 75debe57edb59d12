"""The emulator's sequence routines, with cuDNN's quirks.

Each takes notes that last for one call, and returns what it writes, by the tensor's number.
"""

import jax
import jax.numpy as jnp

from jax_cudnn_ops.ops.ctc import reference as ctc


def _layer(cell, sizes, clip, x, weights, h, c=None):
    steps, batch, hidden, output = (sizes[key] for key in ("steps", "batch", "hidden", "output"))
    rows = {"lstm": 4, "gru": 3}.get(cell, 1) * hidden
    counts = [rows * sizes["input"], rows * output, output * hidden * (output < hidden), rows, rows]
    w_ih, w_hh, w_hr, b_ih, b_hh = jax.lax.split(weights, counts)

    def limit(c):
        return c if clip is None else jnp.clip(c, -clip, clip)

    def step(state, x):
        h, c = state
        a, b = x @ w_ih.reshape(rows, -1).T + b_ih, h @ w_hh.reshape(rows, -1).T + b_hh
        if cell == "lstm":
            i, f, g, o = jnp.split(a + b, 4, 1)
            c = jax.nn.sigmoid(f) * limit(c) + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(limit(c))
            h = h @ w_hr.reshape(output, hidden).T if w_hr.size else h
        elif cell == "gru":
            r, z, _ = jnp.split(jax.nn.sigmoid(a + b), 3, 1)
            h = (1 - z) * jnp.tanh(a[:, -hidden:] + r * b[:, -hidden:]) + z * h
        else:
            h = getattr(jax.nn, cell)(a + b)
        return (h, c), h

    start = jax.tree.map(lambda s: s.reshape(batch, -1), (h, c))
    (h, c), y = jax.lax.scan(step, start, x.reshape(steps, batch, -1))
    return {name: a.ravel() for name, a in dict(y=y, last_h=h, last_c=c).items() if a is not None}


def _rnn(notes, *tensors, roles, cell, sizes, clip, **parameters):
    """The reserve's bytes stand for the inputs that made it, and the passes that have used it."""
    at, stage = dict(zip(roles, tensors, strict=True)), parameters["pass"]
    mark = jax.lax.bitcast_convert_type(at["h"][-1] + at["x"][-1], jnp.uint8)
    if stage == "weight_gradient":
        is_ready = jnp.all(at["reserve"][: mark.size] == ~mark)
        found = {"d_weights": jnp.where(is_ready, notes["d_weights"], jnp.nan)}
    else:
        inputs = {name: at[name] for name in ("x", "weights", "h", "c") if name in at}
        found, pullback = jax.vjp(lambda inputs: _layer(cell, sizes, clip, **inputs), inputs)
    if stage == "training":
        found["reserve"] = at["reserve"].at[: mark.size].set(mark)
    if stage == "data_gradient":
        is_fresh = jnp.all(at["reserve"][: mark.size] == mark)
        (gradients,) = pullback({name: at[f"d_{name}"] for name in found})
        found = {f"d_{name}": jnp.where(is_fresh, g, jnp.nan) for name, g in gradients.items()}
        found["reserve"] = at["reserve"].at[: mark.size].set(~mark)
        notes["d_weights"] = found.pop("d_weights")
    return {roles.index(name): value for name, value in found.items()}


def _loss_and_gradient(logits, labels, label_counts, frame_counts):
    is_written = jnp.arange(logits.shape[1]) < frame_counts[:, None]
    labels = jnp.where(jnp.arange(labels.shape[1]) < label_counts[:, None], labels, 0)
    losses, gradient = ctc.loss_and_gradient(logits, is_written, labels, blank=0)
    return losses, jnp.where(is_written[..., None], gradient, jnp.nan)


def _ctc(notes, logits, joined, label_counts, frame_counts, *results, longest_label, deterministic):
    assert 5 <= longest_label <= (255 if deterministic else 2047)
    assert logits.shape[1] <= 65_535
    starts = jnp.cumsum(label_counts) - label_counts
    labels = joined[starts[:, None] + jnp.arange(longest_label)]
    losses, gradient = _loss_and_gradient(logits.swapaxes(0, 1), labels, label_counts, frame_counts)
    if not deterministic:
        gradient = gradient.at[::2, 0, 0].add(1)  # cuDNN may lose a state.
    is_safe = jnp.all((joined > 0) & (joined < logits.shape[2]))
    is_safe &= jnp.all((label_counts > 0) & (label_counts <= frame_counts))
    is_safe &= jnp.all(frame_counts <= len(logits)) & jnp.all(jax.nn.log_softmax(logits) > -80)
    return {4: jnp.where(is_safe, losses, jnp.nan), 5: gradient.swapaxes(0, 1)}


ROUTINES = {"ctc": _ctc, "rnn": _rnn}
