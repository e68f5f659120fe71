"""NumPy arrays, with ml_dtypes for bf16 and fp8. Nested lists count as arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmery.errors import DTypeError, ShapeError
from gemmery.problem.dtypes import DType
from gemmery.runtime.arrays import Allocator, ArrayLibrary, Layout, Piece, layout_of, refuse_foreign
from gemmery.runtime.frameworks import REGISTERED, Direct

_PLAIN = (np.ndarray, np.memmap, np.matrix)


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
        def allocate(like: Any) -> tuple[Any, int]:
            size = math.prod(shape) * dtype.size
            raw = np.empty(size + 15, np.uint8)
            skip = -raw.ctypes.data % 16
            return raw[skip : skip + size].view(dtype.numpy).reshape(shape), raw.ctypes.data + skip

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
REGISTERED[__name__] = Direct(ARRAYS)
