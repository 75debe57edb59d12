"""A bidirectional LSTM learns with the CTC loss to read ragged strips of handwritten digits.

It reads a strip one column of pixels at a time, and is never told where a digit lies. A forced
alignment then finds the digits in the strips that it trained on. The data is scikit-learn's copy of
the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import argparse
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_cudnn_ops as jco

SIDE, WIDEST_GAP, MOST_DIGITS, BLANK = 8, 2, 5, 10
COLUMNS = MOST_DIGITS * (SIDE + WIDEST_GAP)
HIDDEN, STEPS, BATCH = 64, 1000, 32
REQUIRED_ERROR_RATE = 0.05


class Strips(NamedTuple):
    pixels: np.ndarray  # (strips, COLUMNS, SIDE)
    widths: np.ndarray
    digits: np.ndarray  # (strips, MOST_DIGITS)
    counts: np.ndarray
    starts: np.ndarray  # Each digit's first column, which only checks the alignments.


def draw_strips(rng: np.random.Generator, images: np.ndarray, labels: np.ndarray, n: int) -> Strips:
    picks = rng.integers(len(images), size=(n, MOST_DIGITS))
    counts = rng.integers(2, MOST_DIGITS + 1, n)
    ends = np.cumsum(SIDE + rng.integers(WIDEST_GAP + 1, size=picks.shape), 1)
    pixels = np.zeros((n, COLUMNS, SIDE), np.float32)
    for row, count in enumerate(counts):
        for pick, end in zip(picks[row, :count], ends[row], strict=False):
            pixels[row, end - SIDE : end] = images[pick].T / 16
    return Strips(pixels, ends[np.arange(n), counts - 1], labels[picks], counts, ends - SIDE)


def init(key: jax.Array) -> dict:
    return {
        "lstm": jco.init_rnn(key, "lstm", SIDE, HIDDEN, bidirectional=True),
        "kernel": jnp.zeros((2 * HIDDEN, BLANK + 1)),
        "bias": jnp.zeros(BLANK + 1),
    }


def network(params: dict, strips: Strips) -> jax.Array:
    y, _ = jco.lstm(4 * strips.pixels - 1, params["lstm"], lengths=strips.widths)
    return y @ params["kernel"] + params["bias"]


def ctc_arguments(params: dict, strips: Strips) -> tuple:
    return (
        network(params, strips),
        jco.lengths_to_paddings(strips.widths, COLUMNS),
        strips.digits,
        jco.lengths_to_paddings(strips.counts, MOST_DIGITS),
    )


def loss(params: dict, strips: Strips) -> jax.Array:
    return jco.ctc_loss(*ctc_arguments(params, strips), blank_id=BLANK).mean()


@jax.jit
def decode_and_align(params: dict, strips: Strips) -> tuple:
    logits, paddings, *labels = ctc_arguments(params, strips)
    path, _ = jco.ctc_align(logits, paddings, *labels, blank_id=BLANK)
    return *jco.ctc_greedy_decode(logits, paddings, blank_id=BLANK), path


def read(params: dict, strips: Strips) -> tuple[list[str], list[np.ndarray]]:
    """What each strip seems to say, and the column at which each of its true digits is emitted."""
    digits, paddings, paths = jax.device_get(decode_and_align(params, strips))
    is_onset = (paths != BLANK) & (np.diff(paths, prepend=BLANK) != 0)
    return as_text(digits, np.sum(paddings == 0, 1)), list(map(np.flatnonzero, is_onset))


def as_text(digits: np.ndarray, counts: np.ndarray) -> list[str]:
    return ["".join(map(str, row[:n])) for row, n in zip(digits, counts, strict=True)]


def error_rate(readings: list[str], strips: Strips) -> float:
    truths = as_text(strips.digits, strips.counts)
    return sum(map(edit_distance, readings, truths)) / strips.counts.sum()


def edit_distance(a: str, b: str) -> int:
    above = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        row = [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]


def save_picture(path: str, strips: Strips, readings: list[str], onsets: list[np.ndarray]) -> None:
    rows, zoom, truths = 10, 5, as_text(strips.digits, strips.counts)
    pitch = (SIDE + 2) * zoom
    picture = Image.new("RGB", (COLUMNS * zoom + 260, rows * pitch), "white")
    pen = ImageDraw.Draw(picture)
    for row, (reading, truth) in enumerate(zip(readings[:rows], truths, strict=False)):
        ink = np.kron(1 - strips.pixels[row].T, np.full((zoom, zoom), 255)).astype(np.uint8)
        picture.paste(Image.fromarray(ink), (zoom, row * pitch + zoom))
        for column in onsets[row]:
            left, top = (column + 1) * zoom, (row + 1) * pitch - zoom
            pen.rectangle((left, top, left + zoom - 1, top + zoom - 1), "blue")
        text, colour = (
            (reading, "black") if reading == truth else (f"{reading}, not {truth}", "red")
        )
        pen.text((COLUMNS * zoom + 20, row * pitch + 10), text, colour, font_size=26)
    picture.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="digit_strips.png", help="default: %(default)s")
    args = parser.parse_args()

    data = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        data.images, data.target, test_size=0.25, random_state=0, stratify=data.target
    )
    rng = np.random.default_rng(0)
    held_out = draw_strips(rng, x_test, y_test, 1000)
    schedule = optax.cosine_onecycle_schedule(STEPS, 2e-2, pct_start=0.1)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.05)
    )
    params = init(jax.random.key(0))
    state = optimizer.init(params)

    def train_step(params, state, strips):
        value, gradients = jax.value_and_grad(loss)(params, strips)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    batches = [draw_strips(rng, x_train, y_train, BATCH) for _ in range(STEPS)]
    print(jco.explain(loss, params, batches[0]), end="\n\n")
    step = jax.jit(train_step).lower(params, state, batches[0]).compile()
    calls = step.as_text().count('custom_call_target="jax_cudnn_ops')
    ran = f"{calls} custom calls a step" if calls else "the XLA reference"
    print(f"Training on {jax.devices()[0].device_kind} with {ran}")

    start = time.perf_counter()
    for index, batch in enumerate(batches, 1):
        params, state, value = step(params, state, batch)
        if index % 100 == 0:
            print(f"step {index:4}  loss {value:.4f}  {time.perf_counter() - start:5.1f} s")

    seen = Strips(*map(np.concatenate, zip(*batches[-25:], strict=True)))
    readings, onsets = read(params, seen)
    offsets = np.concatenate(
        [x - row[: len(x)] for x, row in zip(onsets, seen.starts, strict=True)]
    )
    usual = np.median(offsets)  # The network is free to emit all digits early or late.
    print(f"Misread in training strips: {error_rate(readings, seen):.1%}")
    print(f"Usual offset of an aligned digit from its left edge: {usual:+.0f} columns")
    print(f"Aligned within half a digit of that: {np.mean(abs(offsets - usual) <= SIDE / 2):.1%}")

    readings, onsets = read(params, held_out)
    rate = error_rate(readings, held_out)
    print(f"Character error rate: {rate:.1%} on {len(readings)} strips of held-out digits")
    save_picture(args.picture, held_out, readings, onsets)
    print(f"Saved some readings, and their alignments in blue, to {args.picture}")
    if rate >= REQUIRED_ERROR_RATE:
        raise SystemExit(f"That is not under the expected {REQUIRED_ERROR_RATE:.0%}.")


if __name__ == "__main__":
    main()
