"""Oracles for one row of the speech ops, in NumPy, and ragged problems to try them on."""

import itertools

import numpy as np

from support.harness import normal, wide


def log_softmax(logits):
    shifted = wide(logits) - wide(logits).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def spelling(path, blank):
    return [int(k) for k, _ in itertools.groupby(path) if k != blank]


def path_score(logits, path):
    return log_softmax(logits)[np.arange(len(path)), np.array(path, int)].sum()


def best_of_all_paths(logits, label, blank):
    """The likeliest path and its score."""
    paths = itertools.product({blank, *label}, repeat=len(logits))
    spelt = [path for path in paths if spelling(path, blank) == list(label)]
    scored = [(path, path_score(logits, path)) for path in spelt]
    return max(scored, key=lambda pair: pair[1], default=([blank] * len(logits), -np.inf))


def best_score(logits, label, blank):
    """By Viterbi's algorithm."""
    states = np.full(2 * len(label) + 1, blank)
    states[1::2] = label
    best = np.r_[-np.inf, -np.inf, 0, np.full(len(states) - 1, -np.inf)]
    skip = np.where(states != np.r_[blank, blank, states][:-2], 0, -np.inf)
    for frame in log_softmax(logits):
        best[2:] = np.max([best[2:], best[1:-1], best[:-2] + skip], 0) + frame[states]
    return best[-2:].max()


def transducer_over_all_paths(logits, label, blank):
    """A path is the frame in which each label is emitted."""
    log_probs, frames = log_softmax(logits), np.arange(len(logits))
    scores = [
        log_probs[np.array(path, int), np.arange(len(label)), label].sum()
        + log_probs[frames, np.searchsorted(path, frames, "right"), blank].sum()
        for path in itertools.combinations_with_replacement(frames, len(label))
    ]
    return -np.logaddexp.reduce(scores)


def transducer(logits, label, blank):
    """The loss and its gradient, from the sums over the ways to each node and from it."""
    log_probs, frames, places = log_softmax(logits), len(logits), np.arange(len(label))
    by_blank, by_label = log_probs[..., blank], log_probs[:, places, label]
    so_far = np.pad(by_label.cumsum(1), [(0, 0), (1, 0)])
    alpha, beta = np.full((2, frames + 1, len(label) + 1), -np.inf)
    alpha[0, 0] = beta[-1, -1] = 0
    for t in range(frames):
        alpha[t] = so_far[t] + np.logaddexp.accumulate(alpha[t] - so_far[t])
        alpha[t + 1] = alpha[t] + by_blank[t]
    for t in reversed(range(frames)):
        leaving = so_far[t] + by_blank[t] + beta[t + 1]
        beta[t] = np.logaddexp.accumulate(leaving[::-1])[::-1] - so_far[t]
    flows = np.zeros(logits.shape)
    flows[..., blank] = np.exp(alpha[:-1] + by_blank + beta[1:] - beta[0, 0])
    flows[:, places, label] = np.exp(alpha[:-1, :-1] + by_label + beta[:-1, 1:] - beta[0, 0])
    return -beta[0, 0], np.exp(log_probs) * flows.sum(2, keepdims=True) - flows


def problem(shape, length, dtype="float32", blank=0, seed=0):
    """The first row is full. The others have gaps anywhere, which hold NaN and wrong labels."""
    rng, (batch, frames), classes = np.random.default_rng(seed), shape[:2], shape[-1]
    gaps, label_gaps = (
        rng.random((batch, n)) < rng.uniform(0, most, (batch, 1)) * (np.arange(batch) > 0)[:, None]
        for n, most in [(frames, 0.4), (length, 1)]
    )
    gaps[:, frames // 2] = False
    labels = (blank + rng.integers(1, classes, (batch, length))) % classes
    logits = normal(shape, dtype, seed)
    logits[gaps] = np.nan
    if len(shape) == 4:
        logits.swapaxes(1, 2)[np.arange(length + 1) > np.sum(~label_gaps, 1)[:, None]] = np.nan
    return logits, gaps, np.int32(np.where(label_gaps, -7, labels)), label_gaps
