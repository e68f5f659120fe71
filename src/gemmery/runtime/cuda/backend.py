"""Launches a job's kernels on a stream. A repeated call rewrites only the addresses that changed."""

from __future__ import annotations

import ctypes
import threading
from dataclasses import dataclass
from typing import Any

from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import TensorMap
from gemmery.kernels.target import HOPPER, Target
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend, Executable
from gemmery.runtime.cuda.ahead import compile_ahead
from gemmery.runtime.cuda.driver import Gpu, api, check, context_id
from gemmery.runtime.parameters import ParameterBlock

_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


@dataclass(frozen=True)
class CudaBackend(Backend):
    gpu: Gpu

    @property
    def target(self) -> Target:
        return self.gpu.target

    def foresee(self, launches: LaunchList) -> None:
        compile_ahead(self.gpu.unloaded(launch.source for launch in launches), self.target)

    def load(self, job: Job, launches: LaunchList) -> Executable:
        return CudaExecutable(self.gpu, launches)


class _MapSlot:
    """A tensor map inside a parameter block."""

    def __init__(self, place: int, description: TensorMap) -> None:
        self.description, self.place, self.address = description, place, 0
        self.buffer, self.offset = description.address
        self.handle = api().CUtensorMap(place)

    def encode(self, address: int) -> None:
        cuda, described = api(), self.description
        element = "TFLOAT32" if described.rounds_to_tf32 else _MAP_TYPES[described.dtype.size]
        swizzle = f"{described.swizzle}B" if described.swizzle else "NONE"
        encoded = cuda.cuTensorMapEncodeTiled(
            getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(described.extents),
            address,
            [cuda.cuuint64_t(extent) for extent in described.extents],
            [cuda.cuuint64_t(stride) for stride in described.strides],
            [cuda.cuuint32_t(side) for side in described.box],
            [cuda.cuuint32_t(1)] * len(described.box),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self.place, check(encoded, f"to encode {described}").getPtr(), 128)


class _BoundLaunch:
    def __init__(self, gpu: Gpu, launch: Launch) -> None:
        cuda = api()
        self.params = ParameterBlock(launch)
        self.maps = [_MapSlot(self.params.address + at, description) for at, description in launch.params.maps]
        self._arguments = (ctypes.c_void_p * 1)(self.params.address)
        self.arguments = ctypes.addressof(self._arguments)
        attributes = []
        if gpu.target.arch >= HOPPER:
            attributes.append(early := cuda.CUlaunchAttribute())
            early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if launch.cluster > 1:
            attributes.append(cluster := cuda.CUlaunchAttribute())
            cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
        config = self.config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, attributes, len(attributes)


class CudaExecutable:
    def __init__(self, gpu: Gpu, launches: LaunchList) -> None:
        self._sources = [launch.source for launch in launches]
        self.workspace_bytes = launches.workspace_bytes
        self.gpu, self._context, self._cuda = gpu, int(gpu.context), api()
        compile_ahead(gpu.unloaded(self._sources)[1:], gpu.target)  # Beside the first.
        with gpu.current():
            self._functions = list(map(gpu.function, self._sources))
        self._launches = [_BoundLaunch(gpu, launch) for launch in launches]
        self._in_other_contexts: dict[int, list[Any]] = {}
        self._lock = threading.Lock()  # The parameter blocks are shared by every thread that makes this call.
        self._addresses: list[int] | None = None
        self._numbers: list[float] | None = None
        self._stream: int | None = None

    def run(self, addresses: list[int], numbers: list[float], stream: int) -> None:
        cuda, functions = self._cuda, self._functions
        if int(cuda.cuCtxGetCurrent()[1]) != self._context:
            if not self.gpu.owns_current_context():
                with self.gpu.current():
                    return self.run(addresses, numbers, stream)
            # The default stream belongs to a context, so the launch must be in the caller's.
            if (context := context_id()) not in self._in_other_contexts:
                self._in_other_contexts[context] = list(map(self.gpu.function, self._sources))
            functions = self._in_other_contexts[context]
        with self._lock:
            if addresses != self._addresses:
                self._addresses = None
                self._set_addresses(cuda, addresses)
                self._addresses = addresses
            if numbers is not self._numbers or stream != self._stream:  # Equal lists may differ, as 0.0 and -0.0.
                for launch in self._launches:
                    launch.params.set_numbers(numbers)
                    if stream != self._stream:
                        launch.config.hStream = stream
                self._numbers, self._stream = numbers, stream
            for index, launch in enumerate(self._launches):
                status = cuda.cuLaunchKernelEx(launch.config, functions[index], launch.arguments, 0)
                if status[0]:
                    check(status, "to launch a kernel")

    def _set_addresses(self, cuda: Any, addresses: list[int]) -> None:
        for launch in self._launches:
            launch.params.set_addresses(addresses)
            for slot in launch.maps:
                address = addresses[slot.buffer] + slot.offset
                if not slot.address:
                    slot.encode(address)
                elif address != slot.address and (status := cuda.cuTensorMapReplaceAddress(slot.handle, address))[0]:
                    check(status, "to move a tensor map")
                slot.address = address
