"""Stand-ins on the GPU for a job's arrays: the same layouts and alignment, and made-up values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numpy.typing import NDArray

from gemmery.problem.arithmetic import round_up
from gemmery.problem.job import Job
from gemmery.problem.signature import Places
from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.driver import Gpu, api, check
from gemmery.runtime.cuda.pool import ALIGNMENT, STREAM, drain, pool_of
from gemmery.runtime.cuda.timing import Replay, graph_of, sets_for
from gemmery.runtime.stand_ins import patterns


class Scratch:
    """Sets of buffers that together outgrow the L2 cache, and one workspace."""

    def __init__(self, job: Job, allocate: Callable[[int], int], workspace_bytes: int, max_sets: int) -> None:
        self._job, self._views, self._size = job, job.views(), 0
        offsets = []
        for view in self._views:
            low, high = view.extent()
            offsets.append(self._size + round_up(-low, ALIGNMENT) + view.misalignment)
            self._size = round_up(offsets[-1] + high, ALIGNMENT)
        if job.own_transpose:
            a, b = Places.of(job.signature).operands
            offsets[b] = offsets[a]
        count = min(max_sets, sets_for(self._size))
        self._base, workspace = allocate(count * self._size), allocate(workspace_bytes)
        self._sets = [[*(self._base + i * self._size + at for at in offsets), workspace] for i in range(count)]

    def _spans(self, buffers: slice) -> list[tuple[int, int]]:
        """The start and the size of each, in the first set."""
        pairs = list(zip(self._sets[0], (view.extent() for view in self._views), strict=False))[buffers]
        return [(address + low, high - low) for address, (low, high) in pairs]

    def fill(self, exact: bool) -> None:
        """With the values of stand_ins.py."""
        for values, (start, size) in zip(
            patterns(self._job, exact), self._spans(slice(-self._job.outputs)), strict=True
        ):
            if not size:
                continue
            first = min(size, values.nbytes)
            check(api().cuMemcpyHtoDAsync(start, values.ctypes.data, first, STREAM), "to fill a scratch buffer")
            drain()
            _repeat(start, first, size)
        _repeat(self._base, self._size, len(self._sets) * self._size)

    def results(self, executable: CudaExecutable, numbers: list[float]) -> list[NDArray[np.uint8]]:
        """All the bytes that each output spans, after one run."""
        spans = self._spans(slice(-self._job.outputs, None))
        for start, size in spans:
            check(api().cuMemsetD8Async(start, 0xFF, size, STREAM), "to clear a scratch buffer")
        executable.run(self._sets[0], numbers, STREAM)
        copies = [np.empty(size, np.uint8) for _, size in spans]
        for copy, (start, size) in zip(copies, spans, strict=True):
            check(api().cuMemcpyDtoHAsync(copy.ctypes.data, start, size, STREAM), "to copy from the GPU")
        drain()
        return copies

    def graph(self, executable: CudaExecutable, numbers: list[float]) -> AbstractContextManager[Replay]:
        return graph_of(executable, self._sets, numbers)


def _repeat(start: int, filled: int, size: int) -> None:
    while 0 < filled < size:
        check(api().cuMemcpyDtoDAsync(start + filled, start, min(filled, size - filled), STREAM), "to copy on the GPU")
        filled *= 2


@contextmanager
def scratch_for(job: Job, gpu: Gpu, workspace_bytes: int, max_sets: int = 64) -> Iterator[Scratch]:
    with pool_of(gpu).lease() as allocate:
        yield Scratch(job, allocate, workspace_bytes, max_sets)
