"""Exact division of evenly spaced places, such as the edges of pixels, at any length."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def divide(xp: Any, count: int, step: Any, offset: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod(j * step + offset, divisor)` for each `j` under `count`.

    JAX may lack the 64 bits that the product needs, so there it is built up by doubling.
    """
    if xp is np:
        quotients, rests = divmod(np.arange(count, dtype=np.int64) * step + offset, divisor)
        return quotients.astype(np.int32), rests

    def split(n: Any) -> tuple[Array, Array]:
        return jnp.asarray(n // divisor, np.int32), jnp.asarray(n % divisor, np.uint32)

    def add(a: Any, b: Any) -> tuple[Array, Array]:
        room = jnp.asarray(divisor, np.uint32) - b[1]
        carries = a[1] >= room
        return a[0] + b[0] + carries.astype(np.int32), jnp.where(carries, a[1] - room, a[1] + b[1])

    def add_digit(_: Any, state: Any) -> Any:
        digits, power, total = state
        term = [jnp.where(digits & 1 == 1, part, 0) for part in power]
        return digits >> 1, add(power, power), add(total, term)

    bits = count.bit_length() if isinstance(count, int) else 31
    first = tuple(jnp.broadcast_to(part, (count,)) for part in split(offset))
    start = jnp.arange(count, dtype=np.int32), split(step), first
    return lax.fori_loop(0, bits, add_digit, start, unroll=True)[2]
