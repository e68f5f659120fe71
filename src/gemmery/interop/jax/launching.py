"""Runs a call inside a compiled program.

XLA calls back with its buffers and its stream, and the kernels are launched there. It allocates the results and the
workspace, whose sizes are known while compiling.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gemmery.errors import DeviceError, DTypeError
from gemmery.problem.job import Job
from gemmery.problem.view import WIDEST_ACCESS, packed_strides
from gemmery.runtime.arrays import layout_of
from gemmery.runtime.backend import Backend
from gemmery.runtime.call import Call
from gemmery.runtime.pipeline import prepare
from gemmery.runtime.request import Request, validate

_DLPACK_CPU = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim", "dtype")),
        *((name, ctypes.c_uint64) for name in ("shape", "strides", "byte_offset")),
    )


def _address(buffer: Any) -> int:
    """Through DLPack, the only protocol of XLA's buffers that has bf16 and fp8."""
    capsule = buffer.__dlpack__()
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    address = int(tensor.data + tensor.byte_offset)
    if address % WIDEST_ACCESS and 0 not in buffer.shape:
        raise DeviceError("XLA gave a buffer that is not aligned to 16 bytes: pass a copy of the array")
    return address


class _Buffers:
    """XLA's buffers are packed and aligned. A layout's device is the index of its GPU, or None."""

    strides_in_bytes = False

    def gpu_index(self, device: int | None) -> int | None:
        return device


_BUFFERS = _Buffers()


def swapped(sizes: Sequence[Any], is_transposed: bool) -> tuple[Any, ...]:
    return (*sizes[:-2], sizes[-1], sizes[-2]) if is_transposed else tuple(sizes)


def _request(call: Call, transposed: Sequence[bool], host: Backend, gpu_index: int | None) -> Request:
    layouts = [
        layout_of(each.dtype, swapped(each.shape, flag), swapped(packed_strides(each.shape), flag), 0, gpu_index)
        for each, flag in zip(call.inputs, transposed, strict=True)
    ]
    return Request(call.signature, call.config, call.members, _BUFFERS, tuple(layouts), host)


def job_of(call: Call, host: Backend) -> Job:
    """The inputs need only shapes and types."""
    return validate(_request(call, [False] * len(call.inputs), host, None))


def results_of(job: Job) -> list[Any]:
    results = [jax.ShapeDtypeStruct(view.shape, view.dtype.numpy) for view in job.views()[-job.outputs :]]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise DTypeError(f"JAX makes {result.dtype} results only with jax_enable_x64 set")
    return results


class Launching(NamedTuple):
    host: Backend
    platform: str
    calling_back: Callable[..., Any] | None = None
    """In the place of `buffer_callback`."""

    def run(self, call: Call, transposed: Sequence[bool]) -> list[Any]:
        """An input that is marked `transposed` is given as it lies, with its last two axes the other way round."""
        described = call._replace(inputs=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in call.inputs])
        host, numbers = self.host, call.numbers[: call.signature.numbers]
        launcher = cache(lambda gpu_index: prepare(_request(described, transposed, host, gpu_index)))
        first = launcher(None if self.platform == "cpu" else jax.local_devices(backend="gpu")[0].local_hardware_id)
        workspace_bytes = first.executable.workspace_bytes

        def callback(context: Any, outs: list[Any], *inputs: Any) -> None:
            kind, index = outs[-1].__dlpack_device__()
            addresses = [*map(_address, inputs), *map(_address, outs)]
            found = launcher(None if kind == _DLPACK_CPU else index).executable
            if found.workspace_bytes > workspace_bytes:
                raise DeviceError("this call was compiled for another kind of GPU: show JAX only one kind")
            if kind == _DLPACK_CPU:
                first.job.check_ends(addresses)
            found.run(addresses, numbers, 0 if kind == _DLPACK_CPU else context.stream)

        workspace = jax.ShapeDtypeStruct((max(1, workspace_bytes),), np.uint8)
        # JAX 0.11 crashes where an empty array comes to a callback from another shard_map.
        inputs = [each if each.size else jax.numpy.zeros(each.shape, each.dtype) for each in call.inputs]
        # XLA may then replay the launches from a CUDA graph, with no call to Python. It refuses an empty graph.
        calling_back = self.calling_back or partial(buffer_callback, command_buffer_compatible=first.kernels > 0)
        return list(calling_back(callback, [*results_of(first.job), workspace])(*inputs)[:-1])
