"""Runs host arrays on a GPU: copies them there without their gaps, launches, and copies the results back."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.problem.arithmetic import round_up
from gemmery.problem.job import Job
from gemmery.problem.validate import build_job
from gemmery.problem.view import View
from gemmery.runtime.cuda.backend import CudaBackend, CudaExecutable
from gemmery.runtime.cuda.driver import Gpu, api, check
from gemmery.runtime.cuda.pool import ALIGNMENT, STREAM, drain, pool_of


@lru_cache(maxsize=4096)
def _compact(view: View) -> View:
    """The same order of axes and the same broadcasting, with no gaps."""
    strides, size = [0] * len(view.shape), 1
    for axis in sorted(range(len(view.shape)), key=lambda axis: abs(view.strides[axis])):
        if view.strides[axis]:
            strides[axis], size = size, size * view.shape[axis]
    return View(view.buffer, view.dtype, view.shape, tuple(strides))


def _compacted(job: Job) -> Job:
    views = tuple(map(_compact, job.views()))
    return build_job(job.signature, views, len(job.members), tuple, own_transpose=job.own_transpose)


class HostCopyBackend(CudaBackend):
    def admit(self, job: Job, config: Config | None) -> Job:
        return _compacted(job)

    def load(self, job: Job, launches: LaunchList) -> HostCopyExecutable:
        return HostCopyExecutable(self.gpu, job, launches)


class HostCopyExecutable:
    workspace_bytes = 0

    def __init__(self, gpu: Gpu, job: Job, launches: LaunchList) -> None:
        on_gpu = _compacted(job)
        self._gpu, self.on_gpu = gpu, CudaExecutable(gpu, launches)
        self._views = list(zip(job.views(), on_gpu.views(), strict=True))
        self._first_output = len(self._views) - job.outputs
        sizes = [compact.extent()[1] for _, compact in self._views] + [self.on_gpu.workspace_bytes]
        self._offsets = [0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)]

    def upload(self, addresses: list[int], allocate: Callable[[int], int]) -> list[int]:
        """Copies the inputs, and gives the addresses that `on_gpu` takes."""
        base = allocate(self._offsets[-1])
        on_gpu = [base + offset for offset in self._offsets[:-1]]
        for index in range(self._first_output):
            self._copy(index, addresses[index], on_gpu[index], to_gpu=True)
        return on_gpu

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        with pool_of(self._gpu).lease() as allocate:
            on_gpu = self.upload(addresses, allocate)
            self.on_gpu.run(on_gpu, numbers, STREAM)
            for index in range(self._first_output, len(self._views)):
                self._copy(index, addresses[index], on_gpu[index], to_gpu=False)

    def _copy(self, index: int, host: int, device: int, to_gpu: bool) -> None:
        view, compact = self._views[index]
        size, direct = compact.extent()[1], view.strides == compact.strides
        if size == 0:
            return
        bounce = None if direct else np.empty(size, np.uint8)
        packed = host if bounce is None else bounce.ctypes.data
        if to_gpu:
            if not direct:
                compact.as_numpy(packed)[...] = view.as_numpy(host)
            check(api().cuMemcpyHtoDAsync(device, packed, size, STREAM), "to copy to the GPU")
        else:
            check(api().cuMemcpyDtoHAsync(packed, device, size, STREAM), "to copy from the GPU")
        if not direct:
            # The driver does not promise that a copy is done with pageable memory when the call returns.
            drain()
            if not to_gpu:
                view.as_numpy(host)[...] = compact.as_numpy(packed)
