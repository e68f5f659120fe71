"""The CUDA driver: devices, their contexts, and the kernels loaded into them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from gemmery.errors import DeviceError
from gemmery.kernels.cache import reuses
from gemmery.kernels.source import Source
from gemmery.kernels.target import OLDEST, Target
from gemmery.runtime.cuda.compiler import INSTALL_HINT, cubin_of


def check(result: tuple[Any, ...], doing: str) -> Any:
    """What a driver call returned, less its status."""
    if result[0]:
        raise DeviceError(f"the CUDA driver failed {doing}: {result[0].name}")
    return result[1] if len(result) > 1 else None


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"cuda-bindings is missing: {INSTALL_HINT}") from error
    try:
        status = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            "there is no NVIDIA driver: install one from nvidia.com/drivers, on a machine with an NVIDIA GPU"
        ) from error
    if status[0] == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    check(status, "to start")
    return driver


def device_count() -> int:
    return int(check(api().cuDeviceGetCount(), "to count GPUs"))


def driver_version() -> str:
    major, minor = divmod(check(api().cuDriverGetVersion(), "to give its version"), 1000)
    return f"{major}.{minor // 10}"


class Gpu:
    def __init__(self, index: int) -> None:
        cuda = api()
        if not 0 <= index < device_count():
            raise DeviceError(f"there is no GPU {index}: this machine has {device_count()}")
        self.index, self._device = index, check(cuda.cuDeviceGet(index), "to find the GPU")
        self.name = check(cuda.cuDeviceGetName(128, self._device), "to name the GPU").split(b"\0")[0].decode()
        arch = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR") + self._attribute("COMPUTE_CAPABILITY_MINOR")
        if arch < OLDEST:
            raise DeviceError(f"{self.name} is sm_{arch}, and gemmery needs sm_{OLDEST} (Volta) or later")
        sizes = self._attribute("MULTIPROCESSOR_COUNT"), self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        bits_a_millisecond = 2 * self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH")
        self.target = Target(arch, *sizes).with_memory(bits_a_millisecond / 8e6).for_card(self.name)
        self.context = check(cuda.cuDevicePrimaryCtxRetain(self._device), "to make a context")
        self._context_id = -1
        self.has_memory_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._functions: dict[tuple[int, bytes], Any] = {}
        self._by_source: WeakKeyDictionary[Source, dict[int, Any]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return gpu, (self.index,)

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(api().cuDeviceGetAttribute(attribute, self._device), "to describe the GPU"))

    @contextmanager
    def current(self) -> Iterator[Any]:
        """Makes this GPU's context the thread's own, and restores the caller's afterwards."""
        cuda = api()
        check(cuda.cuCtxPushCurrent(self.context), "to bind the GPU's context")
        try:
            yield cuda
        finally:
            cuda.cuCtxPopCurrent()

    def owns_current_context(self) -> bool:
        """Whether the thread has a context on this GPU. It may be a green one, or the caller's own."""
        status, device = api().cuCtxGetDevice()
        return not status and int(device) == int(self._device)

    def unloaded(self, sources: Iterable[Source]) -> list[Source]:
        return [source for source in dict.fromkeys(sources) if source not in self._by_source]

    def primary_functions(self, sources: list[Source]) -> list[Any]:
        """Loaded into the primary context."""
        found = [self._by_source.get(source, {}).get(self._context_id) for source in sources]
        if all([function is not None for function in found]):
            reuses[0] += len(found)
            return found
        with self.current():
            self._context_id = context_id()
            return list(map(self.function, sources))

    def function(self, source: Source) -> Any:
        """Loaded into the current context, which must be on this GPU."""
        known, context = self._by_source.setdefault(source, {}), context_id()
        if context in known:  # Finding its cubin would hash the whole source.
            reuses[0] += 1
        else:
            known[context] = self._loaded(source, context)
        return known[context]

    def _loaded(self, source: Source, context: int) -> Any:
        cuda, cubin = api(), cubin_of(source, self.target)
        key = context, cubin
        if key not in self._functions:
            module = check(
                cuda.cuModuleLoadData(cubin), f"to load a kernel (if NVRTC is newer than the driver, {INSTALL_HINT})"
            )
            function = check(cuda.cuModuleGetFunction(module, source.name.encode()), "to find a kernel")
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuFuncSetAttribute(function, limit, self.target.shared_bytes), "to grant shared memory")
            self._functions[key] = function
        return self._functions[key]


def context_id() -> int:
    """Of the current context. Unlike its handle, this is never reused."""
    cuda = api()
    return int(check(cuda.cuCtxGetId(cuda.cuCtxGetCurrent()[1]), "to name the context"))


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
