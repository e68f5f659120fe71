"""Launches a job's kernels on a stream. A repeated call rewrites only the addresses that changed."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import HOPPER, Target
from gemmery.problem.job import Job
from gemmery.runtime.backend import Backend, Executable
from gemmery.runtime.cuda.ahead import compile_ahead
from gemmery.runtime.cuda.driver import Gpu, api, check, context_id
from gemmery.runtime.cuda.tensor_maps import MapSlot
from gemmery.runtime.parameters import ParameterBlock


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


@lru_cache(maxsize=4096)
def _config(blocks: int, threads: int, shared_bytes: int, cluster: int, starts_early: bool, stream: int) -> Any:
    """Launches share these, so none is ever changed."""
    cuda, attributes = api(), []
    if starts_early:
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(size := cuda.CUlaunchAttribute())
        size.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)
    config.hStream = stream
    return config


class CudaExecutable:
    def __init__(self, gpu: Gpu, launches: LaunchList) -> None:
        in_order, starts_early = launches.in_order, gpu.target.arch >= HOPPER
        self._sources = [launch.source for launch in in_order]
        if unloaded := gpu.unloaded(self._sources):
            compile_ahead(unloaded[1:], gpu.target)  # Beside the first.
        self.gpu, self.workspace_bytes, self._cuda = gpu, launches.workspace_bytes, api()
        self._context, self._functions = int(gpu.context), gpu.primary_functions(self._sources)
        self._shapes = [(x.blocks, x.threads, x.shared_bytes, x.cluster, starts_early) for x in in_order]
        self._blocks = list(map(ParameterBlock, in_order))
        self._maps = [
            MapSlot(block.address + at, description)
            for block, launch in zip(self._blocks, in_order, strict=True)
            for at, description in launch.params.maps
        ]
        self._in_other_contexts: dict[int, list[Any]] = {}
        self._lock = threading.Lock()  # The parameter blocks are shared by every thread that makes this call.
        self._addresses: list[int] | None = None
        self._numbers: list[float] | None = None
        self._stream: int | None = None
        self._configs: list[tuple[int, Any, int]] = []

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
                ParameterBlock.set_addresses(self._blocks, addresses)
                for slot in self._maps:
                    if (address := addresses[slot.buffer] + slot.offset) != slot.address:
                        slot.move(address)
                self._addresses = addresses
            if numbers is not self._numbers:  # Equal lists may differ, as 0.0 and -0.0.
                for block in self._blocks:
                    block.set_numbers(numbers)
                self._numbers = numbers
            if stream != self._stream:
                self._configs = [
                    (i, _config(*shape, stream), self._blocks[i].arguments) for i, shape in enumerate(self._shapes)
                ]
                self._stream = stream
            for index, config, arguments in self._configs:
                status = cuda.cuLaunchKernelEx(config, functions[index], arguments, 0)
                if status[0]:
                    check(status, "to launch a kernel")
