"""Chooses where host arrays run. Arrays on a GPU always run on that GPU."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager

from gemmery.errors import ConfigError, DeviceError
from gemmery.kernels.target import Target
from gemmery.problem.arithmetic import whole_number
from gemmery.runtime.cuda.driver import Gpu, gpu
from gemmery.runtime.cuda.host_copies import HostCopyBackend
from gemmery.runtime.cuda.pool import MemoryPool, pool_of, resize_pool
from gemmery.runtime.hosts import NUMPY, host_backend, running_on


def device(
    name: str, *, arch: str | None = None, sms: int | None = None, seed: int | None = None
) -> AbstractContextManager[None]:
    """Inside this context, host arrays run on "cpu", "cuda" (or "cuda:1"), or "emulator".

    The emulator stands for a GPU of `arch` (default "sm_90") with `sms` multiprocessors (default
    4). `seed` (default 0) sets the order in which its threads run and its copies complete.
    """
    match = re.fullmatch(r"(cpu|emulator|cuda)(?:(?<=cuda):(\d+))?", str(name).strip().lower())
    if not match:
        raise DeviceError(f'the device must be "cpu", "cuda", "cuda:N" or "emulator", not {name!r}')
    if match[1] == "emulator":
        from gemmery.runtime.emulator.backend import EmulatorBackend  # Its imports would slow every program's start.

        target = Target.named("sm_90" if arch is None else arch, 4 if sms is None else sms)
        return running_on(EmulatorBackend(target, whole_number("seed", seed or 0, 0, ConfigError)))
    if (arch, sms, seed) != (None, None, None):
        raise ConfigError(f"arch, sms and seed describe the emulator, not {name!r}")
    return running_on(NUMPY if match[1] == "cpu" else HostCopyBackend(gpu(int(match[2] or 0))))


def memory_pool(initial_bytes: int | None = None, max_bytes: int | None = None) -> MemoryPool:
    """The pool that serves host arrays sent to the GPU: the one of `gm.device`, or else GPU 0.

    With a size, a new pool replaces it. That pool reserves `initial_bytes` at once and keeps them,
    and a call that needs more than `max_bytes` raises DeviceError.
    """
    if initial_bytes is None and max_bytes is None:
        return pool_of(_current_gpu())
    return resize_pool(_current_gpu, initial_bytes, max_bytes)


def _current_gpu() -> Gpu:
    return host_backend.get().gpu or gpu(0)
