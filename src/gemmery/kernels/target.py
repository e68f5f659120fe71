"""What selection needs to know of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from gemmery.errors import ConfigError
from gemmery.problem.arithmetic import whole_number

KIB = 1024
HOPPER = 90
BLACKWELL = 100
OLDEST = 70
MEMORY_SPEEDS = (2040, 3350, 4810)
"""GB/s, of an H100 PCIe, an H100 SXM and an H200. They are few, so that kernels can be compiled ahead for all."""
_STRONG_F64 = (70, 80, 90, 100)

# The shared memory that a block may have, in KiB, and the multiprocessors of a typical card.
_ARCHITECTURES = {
    70: (96, 80),
    72: (96, 8),
    75: (64, 40),
    80: (163, 108),
    86: (99, 84),
    87: (163, 16),
    88: (99, 12),
    89: (99, 128),
    90: (227, 132),
    100: (227, 148),
    101: (227, 20),
    103: (227, 148),
    110: (227, 20),
    120: (99, 170),
    121: (99, 48),
}


@dataclass(frozen=True)
class Target:
    arch: int
    """The compute capability times ten."""
    sms: int
    shared_bytes: int
    memory_speed: int = MEMORY_SPEEDS[-1]
    """The nearest of MEMORY_SPEEDS on Hopper. The cost model has no other architecture's rates to set it against."""
    cut_down: bool = False
    """Whether it lacks its architecture's f64 rate, as the H800 and the H20 do."""

    def for_card(self, name: str) -> Target:
        """Only its name tells a full Hopper from a cut-down one."""
        return replace(self, cut_down=self.arch == HOPPER and not re.search("H[12]00", name))

    def with_memory(self, gigabytes_per_second: float) -> Target:
        nearest = min(MEMORY_SPEEDS, key=lambda each: abs(each - gigabytes_per_second))
        return replace(self, memory_speed=nearest) if self.arch == HOPPER else self

    @property
    def variants(self) -> list[Target]:
        """With each memory that a card of this name may have."""
        return list(dict.fromkeys(map(self.with_memory, MEMORY_SPEEDS)))

    @staticmethod
    def named(arch: object, sms: object = None) -> Target:
        """A GPU that need not be there, from a name such as "sm_90", "sm_90a" or "9.0"."""
        match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", str(arch).strip().lower())
        number = int(match[1] + match[2]) if match else 0
        family = [known for known in _ARCHITECTURES if known // 10 == number // 10 and known <= number]
        if not family:
            raise ConfigError(
                f"arch must be one of {', '.join(f'sm_{known}' for known in _ARCHITECTURES)}, not {arch!r}"
            )
        shared, typical = _ARCHITECTURES[max(family)]
        return Target(number, typical if sms is None else whole_number("sms", sms, 1, ConfigError), shared * KIB)

    @property
    def name(self) -> str:
        """As the compiler wants it. wgmma needs Hopper's architecture-specific target."""
        return f"sm_{self.arch}{'a' * (self.arch == HOPPER)}"

    @property
    def has_wgmma(self) -> bool:
        return self.arch == HOPPER

    @property
    def has_strong_f64(self) -> bool:
        return self.arch in _STRONG_F64 and not self.cut_down

    @property
    def sums_f32_in_f64(self) -> bool:
        """Whether its f64 tensor cores are faster than its f32 multiply-adds."""
        return self.arch == HOPPER and self.has_strong_f64

    @property
    def resident_threads(self) -> int:
        """On one multiprocessor."""
        return 2048 if self.arch in (70, 72, 80, 90, 100, 103) else 1024 if self.arch == 75 else 1536

    @property
    def _reserved_bytes(self) -> int:
        """The system's share of each block's shared memory."""
        return KIB if self.arch >= 80 else 0

    def sms_for(self, cluster: int) -> int:
        """A cluster lies within one group of multiprocessors, and large ones leave some of each group idle."""
        return self.sms if cluster <= 2 else max(1, self.sms * 10 // 11)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        return (self.shared_bytes + self._reserved_bytes) // (shared_bytes + self._reserved_bytes)

    def bytes_that_admit(self, blocks: int) -> int:
        """The minimum shared memory with which a multiprocessor holds no more than so many blocks."""
        return (self.shared_bytes + self._reserved_bytes) // (blocks + 1) + 1 - self._reserved_bytes
