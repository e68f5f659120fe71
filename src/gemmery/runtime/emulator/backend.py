"""Launches a job's kernels on the emulator, which may touch only the job's own memory."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gemmery.errors import DeviceError
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import Target
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend
from gemmery.runtime.emulator import compiler
from gemmery.runtime.emulator.limits import check_launch, encode_map
from gemmery.runtime.parameters import ParameterBlock

_running = threading.Lock()
"""The runtime has one set of stacks."""


class _Launch(ctypes.Structure):
    """Launch in native/threads.hpp."""

    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("enter", "params", "regions", "region_count", "seed", "arch")),
        *((name, ctypes.c_uint64) for name in ("blocks", "threads", "cluster", "shared_bytes")),
        ("error", ctypes.c_char * 1024),
    )


@dataclass(frozen=True)
class EmulatorBackend(Backend):
    target: Target
    seed: int
    gpu = None

    def load(self, job: Job, launches: LaunchList) -> EmulatedExecutable:
        extents = [view.extent() for view in job.views()]
        return EmulatedExecutable(self, launches, extents, len(extents) - job.outputs)


class EmulatedExecutable:
    def __init__(
        self, backend: EmulatorBackend, launches: LaunchList, extents: Sequence[tuple[int, int]], first_output: int
    ) -> None:
        self.workspace_bytes = launches.workspace_bytes
        self._backend, self._first_output = backend, first_output
        self._extents = [*extents, (0, launches.workspace_bytes)]
        for launch in launches:
            check_launch(launch, backend.target)
        self._runtime = compiler.runtime()
        self._launches = [(launch, compiler.entry_of(launch.source)) for launch in launches]

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        spans = [(address + low, address + high) for address, (low, high) in zip(addresses, self._extents, strict=True)]
        regions = np.array([*_regions(spans, False), *_regions(spans[self._first_output :], True)], dtype=np.uint64)
        ctypes.memset(addresses[-1], 0xFF, self.workspace_bytes)
        for launch, entry in self._launches:
            params = ParameterBlock(launch)
            ParameterBlock.set_addresses([params], addresses)
            params.set_numbers(numbers)
            for at, described in launch.params.maps:
                encoded = encode_map(described, addresses[described.address.buffer] + described.address.offset)
                ctypes.memmove(params.address + at, encoded, len(encoded))
            shape = launch.blocks, launch.threads, launch.cluster, launch.shared_bytes
            machine = self._backend.seed, self._backend.target.arch
            native = _Launch(entry, params.address, regions.ctypes.data, len(regions), *machine, *shape)
            with _running:
                self._runtime.gemmery_launch(ctypes.byref(native))
            if native.error:
                raise DeviceError(f"{launch.source.name} on the emulator, {native.error.decode()}")


def _regions(spans: Iterable[tuple[int, int]], writable: bool) -> list[list[int]]:
    """Sorted, with those that overlap joined."""
    regions: list[list[int]] = []
    for begin, end in sorted(span for span in spans if span[0] < span[1]):
        if regions and begin < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], end)
        else:
            regions.append([begin, end, writable])
    return regions
