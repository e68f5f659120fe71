"""Stand-ins on the GPU for a job's arrays: the same layouts and alignment, and made-up values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.coding import BAND_ROWS, MXFP4
from gemmery.problem.dtypes import FLOATS, DType
from gemmery.problem.job import Job
from gemmery.problem.problem import Operand
from gemmery.problem.signature import Places
from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.driver import Gpu, api, check
from gemmery.runtime.cuda.pool import STREAM, drain, pool_of
from gemmery.runtime.cuda.timing import Replay, graph_of, sets_for

_ALIGNMENT = 256
_PERIOD = 1_000_003
"""Values repeat after so many. It is prime, so that rows do not."""


@lru_cache(maxsize=8)
def _values(dtype: DType, exact: bool) -> NDArray[Any]:
    if dtype.part:
        return _values(dtype.part, exact)
    random = np.random.default_rng(0)
    values = random.integers(-1, 2, _PERIOD) if exact else random.standard_normal(_PERIOD)
    return (values if exact or dtype in FLOATS else 32 * values).astype(np.float32).astype(dtype.numpy)


def _bands(operand: Operand) -> NDArray[Any]:
    """A few bands of a 4-bit weight, with scales of 1. Its sums with -1, 0 and 1 are exact."""
    from gemmery.lowbit.packing import pack

    assert operand.coded
    (format, group, scale, has_zeros), random = operand.coded.coding, np.random.default_rng(0)
    rows, columns = 7 * BAND_ROWS, operand.view.shape[-2 if operand.coded.transposed else -1]
    groups = rows, ceil_div(columns, group)
    scales = np.full(groups, 127, np.uint8) if format == MXFP4 else np.ones(groups, scale.numpy)
    zeros = random.integers(0, 16, groups, np.uint8) if has_zeros else None
    data = pack(random.integers(0, 16, (rows, columns), np.uint8), scales, zeros, format, group).data
    return np.pad(data, ((0, 0), (0, max(0, operand.coded.pitch - data.shape[1])))).ravel()


class Scratch:
    """Sets of buffers that together outgrow the L2 cache, and one workspace."""

    def __init__(self, job: Job, allocate: Callable[[int], int], workspace_bytes: int, max_sets: int) -> None:
        self._job, self._views, self._size = job, job.views(), 0
        offsets = []
        for view in self._views:
            low, high = view.extent()
            offsets.append(self._size + round_up(-low, _ALIGNMENT) + view.misalignment)
            self._size = round_up(offsets[-1] + high, _ALIGNMENT)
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
        """With normal random values, or else with -1, 0 and 1, whose sums are exact in any order."""
        problem = self._job.problems[0]
        count = len(self._job.members)
        bs = [b for index, each in enumerate(self._job.problems) for b in each.of_member(index, count).bs]
        coded = {b.view.buffer: b for b in bs if b.coded}
        orders = {b.coded.order.buffer for b in bs if b.coded and b.coded.order}
        for index, (start, size) in enumerate(self._spans(slice(-self._job.outputs))):
            view = self._views[index]
            values = _values(view.dtype, exact)
            if index in coded:
                values = _bands(coded[index])
            elif index in orders:
                values = np.repeat(np.arange(view.shape[-1], dtype=view.dtype.numpy), view.strides[-1] or 1)
            elif problem.ends and index == problem.ends.buffer:
                loads = np.cumsum(np.random.default_rng(0).uniform(0.2, 1.2, view.shape))
                total = problem.m if problem.product.cuts_rows else problem.k
                values = np.zeros(size // view.dtype.size, view.dtype.numpy)
                values[:: view.strides[0] or 1] = np.rint(loads / loads[-1] * total)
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
