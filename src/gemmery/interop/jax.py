"""JAX arrays: eager and under jit, grad and vmap.

XLA calls back with its buffers and its stream, and the kernels are launched there. It allocates the
results and the workspace, whose sizes are known while tracing.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gemmery import ops
from gemmery.errors import ConfigError, DeviceError, DTypeError
from gemmery.expr.derivative import Rule
from gemmery.expr.operators import ABSOLUTE
from gemmery.expr.program import OPS
from gemmery.interop import gradients
from gemmery.kernels.config import Config
from gemmery.problem.signature import MATMUL, Places, Signature
from gemmery.problem.view import WIDEST_ACCESS, packed_strides
from gemmery.runtime.arrays import layout_of
from gemmery.runtime.backend import Backend
from gemmery.runtime.call import Call
from gemmery.runtime.frameworks import REGISTERED, Framework
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.pipeline import prepare
from gemmery.runtime.request import Request, validate

_DLPACK_CPU = 1
_CONVENTIONS: dict[str, Any] = {
    ABSOLUTE: lambda x: 1 - 2 * (x < 0),
    ops.AT_LEAST: OPS[ops.MAXIMUM].derivative,
    ops.AT_MOST: OPS[ops.MINIMUM].derivative,
}
"""Where jnp.abs and jnp.clip have other derivatives at their kinks than PyTorch's."""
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


@dataclass(frozen=True)
class _Transposed:
    """XLA would copy an array to transpose it. The kernels need not."""

    array: Any


@dataclass(frozen=True)
class _Static:
    """All of a call but its arrays."""

    signature: Signature
    config: Config | None
    number_bits: bytes
    """As floats, 0 would equal -0, and NaN would not equal itself."""
    members: int
    transposed: tuple[bool, ...]
    host: Backend
    on_gpu: bool
    rules: tuple[Rule, ...] = ()
    """Their numbers follow the call's."""

    @property
    def numbers(self) -> list[float]:
        return list(np.frombuffer(self.number_bits).tolist())

    def call(self, arrays: Sequence[Any]) -> Call:
        return Call(self.signature, self.config, list(arrays), None, self.numbers, self.members, True)

    def of(self, call: Call) -> _Static:
        return replace(
            self, signature=call.signature, number_bits=np.array(call.numbers, np.float64).tobytes(), rules=()
        )


class _Buffers:
    """XLA's buffers are packed and aligned. A layout's device is the index of its GPU, or None."""

    strides_in_bytes = False

    def gpu_index(self, device: int | None) -> int | None:
        return device


_BUFFERS = _Buffers()


def _request(static: _Static, arrays: Sequence[Any], gpu_index: int | None) -> Request:
    layouts = []
    for array, transposed in zip(arrays, static.transposed, strict=True):
        axes = [*range(array.ndim - 2), -1, -2] if transposed else range(array.ndim)
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (array.shape, packed_strides(array.shape)))
        layouts.append(layout_of(array.dtype, shape, strides, 0, gpu_index))
    return Request(static.signature, static.config, static.members, _BUFFERS, tuple(layouts), static.host)


def _launch(static: _Static, *arrays: Any) -> list[Any]:
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    launcher = cache(lambda gpu_index: prepare(_request(static, shapes, gpu_index)))
    traced_for = launcher(jax.local_devices()[0].local_hardware_id if static.on_gpu else None)
    job, workspace_bytes = traced_for.job, traced_for.executable.workspace_bytes

    def callback(context: Any, outs: list[Any], *inputs: Any) -> None:
        kind, index = outs[-1].__dlpack_device__()
        addresses = [*map(_address, inputs), *map(_address, outs)]
        found = launcher(None if kind == _DLPACK_CPU else index).executable
        if found.workspace_bytes > workspace_bytes:
            raise DeviceError("this call was traced for another kind of device: use jax.default_device")
        if kind == _DLPACK_CPU:
            job.check_ends(addresses)
        found.run(addresses, static.numbers[: static.signature.numbers], 0 if kind == _DLPACK_CPU else context.stream)

    results = [jax.ShapeDtypeStruct(view.shape, view.dtype.numpy) for view in job.views()[-job.outputs :]]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise DTypeError(f"JAX makes {result.dtype} results only with jax_enable_x64 set")
    workspace = jax.ShapeDtypeStruct((max(1, workspace_bytes),), np.uint8)
    return list(buffer_callback(callback, [*results, workspace], vmap_method="sequential")(*arrays)[:-1])


def _varying_axes(array: Any) -> frozenset[Any]:
    """The axes of an enclosing shard_map along which the devices hold different values."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _varying(arrays: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Marks arrays as varying wherever any of `like` does. JAX then sums a shared array's gradient over the devices."""
    axes = frozenset().union(*map(_varying_axes, like))
    missing = [tuple(sorted(axes - _varying_axes(array), key=str)) for array in arrays]
    return [jax.lax.pcast(x, own, to="varying") if own else x for x, own in zip(arrays, missing, strict=True)]


def _batchable(static: _Static, *arrays: Any) -> list[Any]:
    """Under vmap, a matmul of matrices becomes one batched product. Other calls run once for each entry."""
    operands = len(static.signature.operands)
    if (
        static.signature.product != MATMUL
        or any(each.scale_array for each in static.signature.operands)
        or min(a.ndim for a in arrays[:operands]) < 2
    ):
        return _launch(static, *arrays)

    def batched(size: int, is_batched: list[bool], *given: Any) -> tuple[list[Any], list[bool]]:
        rank = max(array.ndim - flag for array, flag in zip(given[:operands], is_batched, strict=False))
        # A carries the batch if no operand does, and the Bs must keep one shape.
        spread_a, spread_bs = not any(is_batched[:operands]), any(is_batched[1:operands])
        spread = [spread_a] + [spread_bs] * (operands - 1) + [False] * (len(given) - operands)
        lifted = []
        for array, flag, wanted in zip(given, is_batched, spread, strict=True):
            array = jnp.broadcast_to(array, (size, *array.shape)) if wanted and not flag else array
            lifted.append(jnp.expand_dims(array, range(1, rank + 2 - array.ndim)) if flag or wanted else array)
        results = _batchable(static, *lifted)
        return results, [True] * len(results)

    function = jax.custom_batching.custom_vmap(partial(_launch, static))
    function.def_vmap(batched)
    return list(function(*arrays))


@lru_cache(maxsize=1024)
def _compiled(static: _Static) -> Any:
    return jax.jit(lambda *arrays: _varying(_batchable(static, *arrays), arrays))


@lru_cache(maxsize=1024)
def _differentiable(static: _Static) -> Any:
    def forward(*primals: Any) -> tuple[list[Any], Any]:
        arrays = [primal.value for primal in primals]
        tape = gradients.Tape(static.rules, tuple(primal.perturbed for primal in primals))
        results = _compiled(static.of(gradients.saving(static.call(arrays), tape)))(*arrays)
        count = static.members * len(static.signature.out_dtypes)
        return results[:count], (arrays, results[count:], [() if needed else None for needed in tape.needed])

    def backward(residuals: Any, of_results: list[Any]) -> tuple[Any, ...]:
        arrays, saved, perturbed = residuals
        tape = gradients.Tape(static.rules, tuple(each is not None for each in perturbed))
        given = [None if isinstance(each, jax.custom_derivatives.SymbolicZero) else each for each in of_results]
        return tuple(gradients.backward(_Library(static), static.call(arrays), tape, saved, given))

    function = jax.custom_vjp(lambda *arrays: _compiled(static)(*arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return jax.jit(function)


def _run(call: Call, host: Backend, on_gpu: bool) -> list[Any]:
    transposed = tuple(isinstance(each, _Transposed) for each in call.inputs)
    arrays = [each.array if isinstance(each, _Transposed) else each for each in call.inputs]
    is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    rules, numbers = gradients.rules_of(call, _CONVENTIONS) if is_traced else ((), call.numbers)
    static = _Static(
        call.signature,
        call.config,
        np.array(numbers, np.float64).tobytes(),
        call.members,
        transposed,
        host,
        on_gpu,
        rules,
    )
    if not on_gpu and (
        index := Places.of(call.signature).ends
    ):  # An error in a callback would reach the caller as XLA's.
        job = validate(_request(static, arrays, None))
        if not isinstance(arrays[index], jax.core.Tracer):
            ends = np.ascontiguousarray(arrays[index])
            job.check_ends([ends.ctypes.data] * len(arrays))
    arrays = _varying(arrays, arrays) if is_traced else arrays
    # Only a backward pass transposes, and that is not differentiated again.
    return list((_compiled if any(transposed) else _differentiable)(static)(*arrays))


@dataclass(frozen=True)
class _Library:
    forward: _Static

    def run(self, call: Call) -> list[Any]:
        return _run(call, self.forward.host, self.forward.on_gpu)

    def transposed(self, array: Any) -> Any:
        return _Transposed(array)

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype)

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
        array = array.reshape((1,) * (len(padded) - array.ndim) + array.shape)
        return array.sum([axis for axis, extent in enumerate(padded) if extent == 1]).reshape(shape)

    def ones(self, like: Any, shape: Sequence[int]) -> Any:
        return jnp.ones(shape, like.dtype)

    def zeros_like(self, array: Any) -> Any:
        return jnp.zeros_like(array)

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any:
        return jnp.array([*range(size, size * count, size), k], jnp.int32)


class Jax(Framework):
    def run(self, call: Call) -> list[Any]:
        if call.outs is not None:
            raise ConfigError("JAX arrays cannot be written: leave out= out, and use the result")
        for array in call.inputs:
            if not isinstance(array, jax.Array | np.ndarray):
                raise DTypeError(f"expected a JAX array, like the first operand, not {type(array).__name__}")
        platforms = {
            device.platform
            for array in call.inputs
            if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
            for device in array.devices()
        }
        if len(platforms) > 1:
            raise DeviceError(f"the arrays are on different devices ({', '.join(sorted(platforms))}): move them to one")
        return _run(call, host_backend.get(), (platforms.pop() if platforms else jax.default_backend()) == "gpu")

    def library_for(self, arrays: list[Any]) -> str:
        return "takes no JAX arrays, which work in the products and in quantize: use jax.jit"


REGISTERED[__name__] = Jax()
