"""One allocation that holds all of a case's arrays. Every byte around them, and in their gaps, is a guard."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery import ops
from gemmery.api.products import call_of
from gemmery.cli.fuzz.case import SCALES, Array, Case, arrays_in
from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import dtype_of
from gemmery.runtime.call import Call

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


@cache
def _palette(dtype: np.dtype[Any], fill: int | str) -> NDArray[Any]:
    """256 values to draw from: a look-up is quicker than a cast."""
    if fill == SCALES:
        return np.resize([0.5, 1, 2], 256).astype(dtype)
    return np.linspace(-int(fill) - 0.49, int(fill) + 0.49, 256).round().astype(dtype)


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

    def call(self) -> Call:
        product, operands, keywords = self.case.realised(self.view, ops)
        return call_of("check", product, operands, keywords)

    def fill(self) -> None:
        for array, (begin, _, end) in self._places.items():
            view = self.view(array)
            self.memory[begin:end] = _guard(view.dtype)
            if isinstance(array.fill, tuple):
                view[...] = array.fill
            elif array.fill is not None and view.size:
                random = np.random.default_rng(array.seed)
                view[...] = _palette(view.dtype, array.fill).take(random.integers(256, size=view.shape, dtype=np.uint8))
                for _ in range(array.nans):
                    view[tuple(random.integers(extent) for extent in view.shape)] = np.nan

    def stray_writes(self, after: Bytes, outs: list[Array]) -> str | None:
        """Describes what differs in `after`, a copy of this memory, outside `outs`. Resets those in the copy."""
        for out in outs:
            bits = f"u{numpy_type(out.dtype).itemsize}"
            self.view(out, after).view(bits)[...] = self.view(out).view(bits)
        changed = np.flatnonzero(after != self.memory)
        if not changed.size:
            return None
        array, first = next((array, first) for array, (_, first, end) in self._places.items() if changed[0] < end)
        return (
            f"{changed.size:,} byte(s) outside the outputs were written, "
            f"the first {changed[0] - first:+,} bytes from the start of {array}"
        )
