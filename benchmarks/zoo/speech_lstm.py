"""Three bidirectional LSTM layers and the CTC loss, in Linen and Optax."""

import optax
from flax import linen

from benchmarks.zoo._data import utterances

BATCH, DTYPE = 32, "float32"


class Listener(linen.Module):
    @linen.compact
    def __call__(self, x, lengths):
        for _ in range(3):
            directions = (linen.RNN(linen.OptimizedLSTMCell(256)) for _ in range(2))
            x = linen.Bidirectional(*directions)(x, seq_lengths=lengths)
        return linen.Dense(32)(x)


def setup(key, batch):
    inputs = utterances(key, batch, 400, 80, 32)
    return Listener().init(key, inputs[0][:1, :2], None), inputs


def loss(parameters, inputs):
    features, paddings, *labels = inputs
    logits = Listener().apply(parameters, features, (1 - paddings).sum(1).astype(int))
    return optax.ctc_loss(logits, paddings, *labels).mean(), None
