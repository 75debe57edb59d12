"""The least work for which a custom call beats XLA, whose own kernels are quicker to launch."""


def too_few(count: int, exponent: int, things: str = "elements") -> str | None:
    """A reason for `"auto"` to take the reference, unless there are `2**exponent` or more."""
    return f"XLA is as fast on under {2**exponent:,} {things}" if count < 2**exponent else None
