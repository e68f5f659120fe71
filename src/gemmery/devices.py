"""Chooses where host arrays run. Arrays on a GPU always run on that GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from gemmery.arithmetic import whole_number
from gemmery.backends.base import Backend
from gemmery.backends.cpu import CpuBackend
from gemmery.backends.cuda.driver import Gpu, gpu
from gemmery.backends.cuda.pool import MemoryPool, pool_of, resize_pool
from gemmery.backends.cuda.staging import StagingBackend
from gemmery.backends.emulator.backend import EmulatorBackend
from gemmery.errors import ConfigError, DeviceError
from gemmery.planning.target import Target

_CPU = CpuBackend()
host_backend: ContextVar[Backend] = ContextVar("gemmery_host_backend", default=_CPU)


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
        target = Target.named("sm_90" if arch is None else arch, 4 if sms is None else sms)
        return running_on(EmulatorBackend(target, whole_number("seed", seed or 0, 0, ConfigError)))
    if (arch, sms, seed) != (None, None, None):
        raise ConfigError(f"arch, sms and seed describe the emulator, not {name!r}")
    return running_on(_CPU if match[1] == "cpu" else StagingBackend(gpu(int(match[2] or 0))))


@contextmanager
def running_on(backend: Backend) -> Iterator[None]:
    token = host_backend.set(backend)
    try:
        yield
    finally:
        host_backend.reset(token)


def memory_pool(initial_bytes: int | None = None, max_bytes: int | None = None) -> MemoryPool:
    """The pool that serves host arrays sent to the GPU: the one of `gm.device`, or else GPU 0.

    With a size, a new pool replaces it. That pool reserves `initial_bytes` at once and keeps them,
    and a call that needs more than `max_bytes` raises DeviceError.
    """
    if initial_bytes is None and max_bytes is None:
        return pool_of(_current_gpu())
    return resize_pool(_current_gpu, initial_bytes, max_bytes)


def _current_gpu() -> Gpu:
    backend = host_backend.get()
    return backend.gpu if isinstance(backend, StagingBackend) else gpu(0)
