"""The GPU that programs are lowered for."""

import dataclasses
import functools

import jax

from jax_cudnn_ops.core import settings

PORTABLE_CLUSTER = 8
"""The blocks in a cluster that every GPU from compute capability 9.0 takes."""


@dataclasses.dataclass(frozen=True)
class Device:
    """One that is not attached has an H100's sizes, and stands for all later GPUs too."""

    ordinal: int | None = None
    compute_capability: float | None = None
    multiprocessors: int = 132
    peers: tuple[int, ...] = ()  # The ordinals of the process's other GPUs.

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
        if self.compute_capability is None:
            return 16
        if self.compute_capability < 9:
            return 1
        return 16 if self.is_attached else PORTABLE_CLUSTER


def target() -> Device:
    """The GPU that the options name, or else the attached one."""
    if capability := settings.ambient.value.compute_capability:
        return Device(compute_capability=float("{}.{}".format(*capability)))
    return attached()


@functools.cache
def attached() -> Device:
    try:
        gpu, *others = jax.local_devices(backend="cuda")
    except RuntimeError:
        return Device()
    peers = tuple(other.local_hardware_id for other in others)
    return Device(gpu.local_hardware_id, float(gpu.compute_capability), gpu.core_count, peers)
