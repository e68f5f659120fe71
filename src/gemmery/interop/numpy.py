"""NumPy arrays, with ml_dtypes for bf16 and fp8. Nested lists count as arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gemmery.errors import DTypeError, ShapeError
from gemmery.interop import execute, framework_of_class
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import MAX_EXTENT
from gemmery.problem.signature import GROUPED, OperandSignature, Signature
from gemmery.runtime.arrays import Allocator, ArrayLibrary, Layout, Piece, layout_of, refuse_foreign
from gemmery.runtime.binding import bind_matmul
from gemmery.runtime.call import Call, Options
from gemmery.runtime.frameworks import BARE_PRODUCTS, REGISTERED, Direct
from gemmery.runtime.hosts import NUMPY, host_backend

_PLAIN = (np.ndarray, np.memmap, np.matrix)
_BLAS_TYPES = tuple(map(np.dtype, (np.float64, np.float32, np.complex128, np.complex64)))
_BARE_GROUP = Signature(GROUPED, (OperandSignature(), OperandSignature()))
_quiet = np.errstate(all="ignore")


class NumPyArrays:
    name = "NumPy"
    strides_in_bytes = True

    def __reduce__(self) -> str:
        return "ARRAYS"

    def inspect(self, arrays: list[Any], first_output: int) -> tuple[list[Layout], list[int]]:
        layouts: list[Layout] = []
        addresses = []
        for index, array in enumerate(arrays):
            if index < first_output and isinstance(array, list | tuple | float | int | np.generic):
                array = arrays[index] = _from_python(array)
            if type(array) not in _PLAIN:
                refuse_foreign(array, self.name)
            if index >= first_output and not array.flags.writeable:
                raise ShapeError("out is read-only: pass an array that can be written")
            if not (array.flags.aligned and array.dtype.isnative):
                if index >= first_output:
                    raise ShapeError("out is byte-swapped, or not aligned to its own elements: pass an ordinary array")
                array = arrays[index] = array.astype(array.dtype.newbyteorder("="))
            addresses.append(array.ctypes.data)
            layouts.append(layout_of(array.dtype, array.shape, array.strides, addresses[-1] & 15, None))
        return layouts, addresses

    def gpu_index(self, device: Any) -> int | None:
        return None

    def stream(self, gpu_index: int) -> int:
        return 0

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Allocator:
        size = math.prod(shape) * dtype.size

        def allocate(like: Any) -> tuple[Any, int]:
            raw = np.empty(size + 15, np.uint8)
            skip = -(address := raw.ctypes.data) % 16
            return np.ndarray(shape, dtype.numpy, raw, skip), address + skip

        return allocate

    def cut(self, flat: Any, pieces: Sequence[Piece]) -> list[Any]:
        return [flat[offset : offset + math.prod(shape)].reshape(shape) for shape, _, offset in pieces]

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return np.lib.stride_tricks.as_strided(flat, shape, [stride * flat.strides[0] for stride in strides])

    def assign(self, out: Any, values: Any) -> None:
        out[...] = values

    def written(self, outs: list[Any]) -> None:
        pass


def _from_python(values: Any) -> Any:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as error:
        raise DTypeError(f"expected an array, or nested lists of numbers: {error}") from error


ARRAYS: ArrayLibrary = NumPyArrays()


def _is_numpys_own(a: Any, b: Any, dtype: Any) -> bool:
    """Whether numpy.matmul gives just what a bare product would, so that nothing need be planned."""
    if not (type(a) is type(b) is np.ndarray and a.dtype is b.dtype is dtype and a.ndim == b.ndim == 2):
        return False
    (m, k), (b_k, n) = a.shape, b.shape
    return bool(k == b_k and m + n + k <= MAX_EXTENT)


@_quiet
def _bare_product(a: Any, b: Any) -> Any:
    is_own = a.dtype in _BLAS_TYPES and host_backend.get() is NUMPY and _is_numpys_own(a, b, a.dtype)
    if is_own and (a.strides != b.strides[::-1] or not np.may_share_memory(a, b)):  # Or the result may be symmetric.
        return a @ b
    return execute(bind_matmul(a, b, options=Options()))


@_quiet
def _bare_products(a: list[Any], b: list[Any]) -> list[Any]:
    return list(map(np.matmul, a, b))


class NumPy(Direct):
    def run(self, call: Call) -> list[Any]:
        if call.signature == _BARE_GROUP and call.numbers[0] == 1 and not (call.outs or call.config):
            a, b, dtype = call.inputs[: call.members], call.inputs[call.members :], getattr(call.inputs[0], "dtype", "")
            if dtype in _BLAS_TYPES and host_backend.get() is NUMPY and all(map(_is_numpys_own, a, b, repeat(dtype))):
                return _bare_products(a, b)
        for kind in set(map(type, call.inputs)).difference(_PLAIN):
            if (other := framework_of_class(kind)) and other.takes_numpy:
                return other.run(call)
        return super().run(call)


REGISTERED[__name__] = NumPy(ARRAYS)
BARE_PRODUCTS[np.ndarray] = _bare_product
