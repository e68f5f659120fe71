"""Runs a case on a byte-for-byte copy of its arena, in the memory of a GPU or of the emulator.

So kernels meet the real strides, misalignment and guards. The results that a call allocates, and its workspace, follow
the arena, between guards of their own.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gemmery.api import devices
from gemmery.cli.fuzz.arena import ALIGNMENT, Arena, Bytes, aligned_bytes
from gemmery.cli.fuzz.case import brief_repr
from gemmery.errors import DeviceError
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import HOPPER, Target
from gemmery.problem.arithmetic import round_up
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend, Executable
from gemmery.runtime.cuda.backend import CudaBackend
from gemmery.runtime.cuda.driver import api, check, gpu
from gemmery.runtime.cuda.pool import STREAM
from gemmery.runtime.hosts import NUMPY, host_backend, running_on

POISON = 0xFF
SCRATCH_GUARD_BYTES = 4096
PATIENCE = 60
"""Seconds, after which a GPU's kernel counts as deadlocked."""


class _HostMemory:
    @contextmanager
    def lease(self, size: int) -> Iterator[int]:
        memory = aligned_bytes(size)
        yield memory.ctypes.data

    def fill(self, address: int, size: int) -> None:
        ctypes.memset(address, POISON, size)

    def write(self, address: int, data: Bytes) -> None:
        ctypes.memmove(address, data.ctypes.data, data.size)

    def read(self, address: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        ctypes.memmove(data.ctypes.data, address, size)
        return data


class _GpuMemory:
    """One allocation that only grows, since allocating takes longer than a case."""

    def __init__(self) -> None:
        self._address, self._size = 0, 0

    @contextmanager
    def lease(self, size: int) -> Iterator[int]:
        with gpu(0).current() as cuda:
            if size > self._size:
                if self._size:
                    self._size = 0
                    check(cuda.cuMemFree(self._address), "to free memory")
                self._address = int(check(cuda.cuMemAlloc(size), f"to allocate {size:,} bytes"))
                self._size = size
            yield self._address

    def fill(self, address: int, size: int) -> None:
        check(api().cuMemsetD8Async(address, POISON, size, STREAM), "to fill memory")

    def write(self, address: int, data: Bytes) -> None:
        check(api().cuMemcpyHtoDAsync(address, data.ctypes.data, data.size, STREAM), "to copy to the GPU")

    def read(self, address: int, size: int) -> Bytes:
        cuda, data, deadline = api(), np.empty(size, np.uint8), time.monotonic() + PATIENCE
        while (status := cuda.cuStreamQuery(STREAM))[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
            if time.monotonic() > deadline:
                raise DeviceError(f"the kernel is still running after {PATIENCE} s")
            time.sleep(1e-5)
        check(status, "while running a kernel")
        check(cuda.cuMemcpyDtoHAsync(data.ctypes.data, address, size, STREAM), "to copy from the GPU")
        check(cuda.cuStreamSynchronize(STREAM), "to copy from the GPU")
        return data


_GPU_MEMORY = _GpuMemory()


class _Mirror(Backend):
    """Stands before a device's back end for one call on an arena's arrays."""

    gpu = None
    """So that no tuning result replaces the kernel that was drawn."""

    def __init__(self, device: Device, memory: Bytes) -> None:
        self._backend, self._there = _backend(device), _GPU_MEMORY if device.name == "cuda" else _HostMemory()
        self._target, self.memory, self.overrun = device.target, memory, False

    @property
    def target(self) -> Target:
        return self._target

    def load(self, job: Job, launches: LaunchList) -> Executable:
        return _Mirrored(self, self._backend.load(job, launches), job)

    def run(self, executable: Executable, job: Job, addresses: list[int], numbers: list[float]) -> None:
        """Where `addresses` are not in the arena, they are those of new results."""
        there, start, size, views = self._there, self.memory.ctypes.data, self.memory.size, job.views()
        offsets = [address - start for address in addresses[:-1]]
        new = {index: views[index].extent()[1] for index, offset in enumerate(offsets) if not 0 <= offset < size}
        guards = [(size, size + SCRATCH_GUARD_BYTES)]
        for length in (*new.values(), executable.workspace_bytes):
            end = guards[-1][1] + length
            guards.append((end, round_up(end, ALIGNMENT) + SCRATCH_GUARD_BYTES))
        *places, workspace = (end for _, end in guards[:-1])
        for index, place in zip(new, places, strict=True):
            offsets[index] = place
        last, total = guards.pop()
        with there.lease(total) as base:
            there.write(base, self.memory)
            there.fill(base + size, total - size)
            executable.run([base + offset for offset in (*offsets, workspace)], numbers, STREAM)
            front, back = there.read(base, workspace), there.read(base + last, total - last)
        self.memory[...] = front[:size]
        for index, length in new.items():
            ctypes.memmove(addresses[index], front.ctypes.data + offsets[index], length)
        self.overrun |= any((each != POISON).any() for each in (back, *(front[slice(*guard)] for guard in guards)))


@dataclass
class _Mirrored:
    mirror: _Mirror
    executable: Executable
    job: Job
    workspace_bytes: int = 0

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        self.mirror.run(self.executable, self.job, addresses, numbers)


class Aftermath(NamedTuple):
    returned: Any
    overrun: bool
    """Whether a guard of the workspace, or of a result that the call allocated, was written."""


@dataclass(frozen=True, repr=False)
class Device:
    """Where a case runs, as in `gm.device`.

    A GPU takes `sms` too, and then plans as if it had so few. "cpu" plans for a GPU of `arch`, and computes on NumPy.
    """

    name: str
    arch: str | None = None
    sms: int | None = None
    seed: int | None = None

    def __repr__(self) -> str:
        return brief_repr(self, 1)

    @property
    def target(self) -> Target:
        whole = _backend(self).target or Target.named(self.arch or HOPPER)
        return replace(whole, sms=self.sms) if self.sms else whole

    def is_lost(self) -> bool:
        """After a kernel's fault or deadlock, a process can run nothing more on its GPU."""
        if self.name != "cuda":
            return False
        card = gpu(0)
        try:
            with card.current() as cuda:
                return bool(cuda.cuStreamQuery(STREAM)[0])
        except DeviceError:
            return True

    def run(self, arena: Arena) -> Aftermath:
        """The arena then holds what the device's copy of it does."""
        mirror = _Mirror(self, arena.memory)
        try:
            with running_on(mirror):
                return Aftermath(arena.case.run(arena.view), mirror.overrun)
        finally:
            del mirror.memory  # The memo of prepared calls keeps the mirror.


@cache
def _backend(device: Device) -> Backend:
    if device.name == "cuda":
        return CudaBackend(gpu(0))
    if device.name == "cpu":
        return NUMPY
    with devices.device(device.name, arch=device.arch, sms=device.sms, seed=device.seed):
        return host_backend.get()
