"""One allocation that holds all of a case's arrays. Every byte around them, and in their gaps, is a guard."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.cli.fuzz import data
from gemmery.cli.fuzz.case import Array, Case, Derived, arrays_in, leaves_in
from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import dtype_of

ALIGNMENT = 256
GUARD_BYTES = 1024
Bytes = NDArray[np.uint8]


def aligned_bytes(size: int) -> Bytes:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + size]


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    return dtype_of(name, "an Array's type").numpy


def _guard(dtype: np.dtype[Any]) -> int:
    """A byte that makes NaN, or else an unlikely integer."""
    return 0x5B if dtype.kind in "ib" else 0x80 if dtype.name.endswith("fnuz") else 0xFF


class Arena:
    """Touches no memory until it is filled, so planning on its arrays is cheap."""

    def __init__(self, case: Case) -> None:
        self.case, end = case, 0
        self._places: dict[Array, tuple[int, int, int]] = {}
        """Where each array's first guard begins, where its first element is, and where its last guard ends."""
        for array in dict.fromkeys(arrays_in([case.operands, case.keywords])):
            size = numpy_type(array.dtype).itemsize
            reach = [max(n - 1, 0) * stride * size for n, stride in zip(array.shape, array.strides, strict=True)]
            first = round_up(end + GUARD_BYTES - sum(r for r in reach if r < 0), ALIGNMENT) + array.offset * size
            begin, end = end, round_up(first + sum(r for r in reach if r > 0) + size + GUARD_BYTES, ALIGNMENT)
            self._places[array] = begin, first, end
        self.memory = aligned_bytes(end)

    def view(self, array: Array, memory: Bytes | None = None) -> NDArray[Any]:
        """The array, here or in a copy of this memory."""
        dtype = numpy_type(array.dtype)
        strides = [stride * dtype.itemsize for stride in array.strides]
        return np.ndarray(
            array.shape, dtype, self.memory if memory is None else memory, self._places[array][1], strides
        )

    def fill(self) -> None:
        for array, (begin, _, end) in self._places.items():
            self.memory[begin:end] = _guard(numpy_type(array.dtype))
            data.write(array, self.view(array))
        for leaf in leaves_in(self.case.operands):
            if isinstance(leaf, Derived):
                leaf.fill(self.view)

    def stray_writes(self, before: Bytes) -> str | None:
        """Describes what has changed outside `out`. It overwrites `out` in `before`, a copy of this memory."""
        for out in arrays_in(self.case.keywords.get("out")):
            size = numpy_type(out.dtype).itemsize
            bits = f"{'u' if size <= 8 else 'V'}{size}"
            self.view(out, before).view(bits)[...] = self.view(out).view(bits)
        changed = np.flatnonzero(before != self.memory)
        if not changed.size:
            return None
        array, first = next((array, first) for array, (_, first, end) in self._places.items() if changed[0] < end)
        return (
            f"{changed.size:,} byte(s) outside the outputs were written, "
            f"the first {changed[0] - first:+,} bytes from the start of {array}"
        )
