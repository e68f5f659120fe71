"""CuPy arrays, on CuPy's current stream and from its memory pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy

from gemmery.errors import DTypeError
from gemmery.interop import cupy_graphs
from gemmery.problem.dtypes import DType
from gemmery.runtime.arrays import Allocator, ArrayLibrary, Layout, Piece, layout_of, refuse_foreign
from gemmery.runtime.frameworks import REGISTERED, Direct


def _keep_for_a_graph(arrays: list[Any]) -> None:
    stream = cupy.cuda.get_current_stream(arrays[0].data.device_id)
    if stream.ptr and stream.is_capturing():
        cupy_graphs.keep(stream.ptr, arrays)
    elif cupy_graphs.captures:
        cupy_graphs.release_finished()


class CuPyArrays:
    name = "CuPy"
    strides_in_bytes = True

    def __reduce__(self) -> str:
        return "ARRAYS"

    def inspect(self, arrays: list[Any], first_output: int) -> tuple[list[Layout], list[int]]:
        layouts: list[Layout] = []
        addresses = []
        for array in arrays:
            if type(array) is not cupy.ndarray:
                refuse_foreign(array, self.name)
            memory = array.data
            addresses.append(memory.ptr)
            layouts.append(layout_of(array.dtype, array.shape, array.strides, memory.ptr & 15, memory.device_id))
        _keep_for_a_graph(arrays)
        return layouts, addresses

    def gpu_index(self, device: Any) -> int | None:
        return int(device)

    def stream(self, gpu_index: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu_index).ptr)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Allocator:
        def allocate(like: Any) -> tuple[Any, int]:
            with like.device:
                try:
                    array = cupy.empty(shape, dtype.numpy)
                except ValueError as error:
                    raise DTypeError(
                        f"CuPy cannot make an array of {dtype} ({error}): choose another out_dtype"
                    ) from error
                _keep_for_a_graph([array])
            return array, array.data.ptr

        return allocate

    def cut(self, flat: Any, pieces: Sequence[Piece]) -> list[Any]:
        return [cupy.ndarray(shape, flat.dtype, flat.data + offset * flat.itemsize) for shape, _, offset in pieces]

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return cupy.lib.stride_tricks.as_strided(flat, shape, [stride * flat.strides[0] for stride in strides])

    def assign(self, out: Any, values: Any) -> None:
        bits = out.dtype if out.dtype.kind == "c" else f"u{out.itemsize}"  # CuPy has no kernel that copies fp8.
        with out.device:
            out.view(bits)[...] = values.view(bits)

    def written(self, outs: list[Any]) -> None:
        pass


ARRAYS: ArrayLibrary = CuPyArrays()
REGISTERED[__name__] = Direct(ARRAYS)
