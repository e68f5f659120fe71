"""Runs a case on a byte-for-byte copy of its arena, in the memory of a GPU or of the emulator.

So kernels meet the real strides, misalignment and guards. The workspace follows, between guards of its own.
"""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gemmery.api import devices
from gemmery.cli.fuzz.arena import Arena, Bytes, aligned_bytes
from gemmery.errors import DeviceError
from gemmery.interop import describe
from gemmery.kernels.target import Target
from gemmery.runtime.backend import Backend
from gemmery.runtime.cuda.backend import CudaBackend
from gemmery.runtime.cuda.driver import api, check, gpu
from gemmery.runtime.cuda.pool import STREAM
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.pipeline import prepare

POISON = 0xFF
WORKSPACE_GUARD_BYTES = 4096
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


_MEMORIES: dict[str, _GpuMemory | _HostMemory] = {"cuda": _GpuMemory(), "emulator": _HostMemory()}


class Aftermath(NamedTuple):
    memory: Bytes
    workspace_overrun: bool


@dataclass(frozen=True, repr=False)
class Device:
    """Where a case runs, as in `gm.device`. A GPU takes `sms` too, and then plans as if it had so few."""

    name: str
    arch: str | None = None
    sms: int | None = None
    seed: int | None = None

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in vars(self).items() if name != "name" and value is not None]
        return f"Device({', '.join([repr(self.name), *given])})"

    @property
    def target(self) -> Target:
        target = _backend(self).target
        assert target
        return target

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
        call, memory, size = arena.call(), _MEMORIES[self.name], arena.memory.size
        executable = prepare(describe(call, "check")._replace(host=_backend(self))).executable
        scratch = executable.workspace_bytes + 2 * WORKSPACE_GUARD_BYTES
        with memory.lease(size + scratch) as base:
            shift = base - arena.memory.ctypes.data
            addresses = [array.ctypes.data + shift for array in (*call.inputs, *(call.outs or ()))]
            memory.write(base, arena.memory)
            memory.fill(base + size, scratch)
            executable.run([*addresses, base + size + WORKSPACE_GUARD_BYTES], call.numbers, STREAM)
            front = memory.read(base, size + WORKSPACE_GUARD_BYTES)
            back = memory.read(base + size + scratch - WORKSPACE_GUARD_BYTES, WORKSPACE_GUARD_BYTES)
        return Aftermath(front[:size], bool((front[size:] != POISON).any() or (back != POISON).any()))


@cache
def _backend(device: Device) -> Backend:
    if device.name == "cuda":
        smaller = copy.copy(gpu(0))
        smaller.target = replace(smaller.target, sms=device.sms or smaller.target.sms)
        return CudaBackend(smaller)
    with devices.device(device.name, arch=device.arch, sms=device.sms, seed=device.seed):
        return host_backend.get()
