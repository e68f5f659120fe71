"""The driver's memory pool that serves host arrays on their way through a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gemmery.errors import ConfigError, DeviceError
from gemmery.problem.arithmetic import round_up, whole_number
from gemmery.runtime.cuda.driver import Gpu, api, check

STREAM = 2
"""CU_STREAM_PER_THREAD: each thread's own stream, so that threads do not wait for each other."""
ALIGNMENT = 256
"""Of what the driver allocates. Arrays that share one allocation keep it."""
_GRANULE = 32 << 20
"""The driver grows and trims a pool in whole pieces, and refuses a limit that is not a multiple of one."""


def drain() -> None:
    check(api().cuStreamSynchronize(STREAM), "while running a kernel")


class _DriverPool:
    """Allocates in stream order. The caller binds the context."""

    def __init__(self, gpu: Gpu, kept_bytes: int, max_bytes: int | None) -> None:
        cuda = api()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.index
        properties.maxSize = round_up(max_bytes or 0, _GRANULE)
        self._pool = check(cuda.cuMemPoolCreate(properties), "to make a memory pool")
        self._destroy = cuda.cuMemPoolDestroy
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = cuda.cuuint64_t(round_up(kept_bytes, _GRANULE))
        check(cuda.cuMemPoolSetAttribute(self._pool, threshold, kept), "to size the memory pool")

    def __del__(self) -> None:
        if hasattr(self, "_destroy"):
            self._destroy(self._pool)

    def allocate(self, size: int) -> Any:
        return api().cuMemAllocFromPoolAsync(size, self._pool, STREAM)

    def free(self, address: Any) -> None:
        api().cuMemFreeAsync(address, STREAM)

    def reserved_bytes(self, live_bytes: int) -> int:
        attribute = api().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        return int(check(api().cuMemPoolGetAttribute(self._pool, attribute), "to read the memory pool"))


class _PlainAllocator:
    """For a GPU without memory pools, as some virtual ones are. It keeps nothing between calls."""

    def allocate(self, size: int) -> Any:
        return api().cuMemAlloc(size)

    def free(self, address: Any) -> None:
        api().cuStreamSynchronize(STREAM)
        api().cuMemFree(address)

    def reserved_bytes(self, live_bytes: int) -> int:
        return live_bytes


class MemoryPool:
    def __init__(self, gpu: Gpu, initial_bytes: int = 0, max_bytes: int | None = None) -> None:
        self._gpu, self.initial_bytes, self.max_bytes = gpu, initial_bytes, max_bytes
        self._requested, self._lock = 0, threading.Lock()
        with gpu.current():
            self._memory = _DriverPool(gpu, initial_bytes, max_bytes) if gpu.has_memory_pools else _PlainAllocator()
        with self.lease() as allocate:
            allocate(initial_bytes)

    @property
    def reserved_bytes(self) -> int:
        """What the pool holds of the GPU's memory."""
        with self._gpu.current():
            return self._memory.reserved_bytes(self._requested)

    @property
    def live_bytes(self) -> int:
        """What running calls are using of that."""
        return self._requested

    def __repr__(self) -> str:
        return f"MemoryPool(reserved_bytes={self.reserved_bytes}, live_bytes={self.live_bytes})"

    @contextmanager
    def lease(self) -> Iterator[Callable[[int], int]]:
        """Binds the context, and gives an allocator whose memory is freed, and STREAM drained, on the way out."""
        held: list[tuple[Any, int]] = []

        def allocate(size: int) -> int:
            if size == 0:
                return 0
            with self._lock:
                fits = self.max_bytes is None or self._requested + size <= self.max_bytes
                status, address = self._memory.allocate(size) if fits else (True, 0)
                if status:
                    raise DeviceError(
                        f"the GPU's memory pool cannot give {size:,} bytes more (max_bytes is {self.max_bytes}): "
                        "raise gm.memory_pool(max_bytes=), or free GPU memory"
                    )
                self._requested += size
            held.append((address, size))
            return int(address)

        with self._gpu.current():
            try:
                yield allocate
            finally:
                for address, size in held:
                    self._memory.free(address)
                    with self._lock:
                        self._requested -= size
                drain()


_pools: dict[Gpu, MemoryPool] = {}


def pool_of(gpu: Gpu) -> MemoryPool:
    if gpu not in _pools:
        _pools[gpu] = MemoryPool(gpu)
    return _pools[gpu]


def resize_pool(find_gpu: Callable[[], Gpu], initial_bytes: int | None, max_bytes: int | None) -> MemoryPool:
    initial = whole_number("initial_bytes", initial_bytes or 0, 0, ConfigError)
    maximum = None if max_bytes is None else whole_number("max_bytes", max_bytes, max(initial, 1), ConfigError)
    gpu = find_gpu()
    _pools[gpu] = MemoryPool(gpu, initial, maximum)
    return _pools[gpu]
