"""The GPU that programs are lowered for."""

import dataclasses
import functools

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    """With no GPU attached, the sizes are an H100's and the compute capability is unknown."""

    ordinal: int | None = None
    compute_capability: float | None = None
    multiprocessors: int = 132

    @property
    def is_attached(self) -> bool:
        return self.ordinal is not None

    @property
    def lanes(self) -> int:
        """About how many threads compute at one time, as a power of two."""
        return 128 << self.multiprocessors.bit_length() - 1

    @property
    def clustered_multiprocessors(self) -> int:
        """About how many are left in clusters, which cannot span the GPU's sections."""
        return self.multiprocessors * 10 // 11

    @property
    def largest_cluster(self) -> int:
        """In blocks."""
        return 16 if (self.compute_capability or 9) >= 9 else 1


@functools.cache
def target() -> Device:
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return Device()
    return Device(gpu.local_hardware_id, float(gpu.compute_capability), gpu.core_count)
