"""Encodes tensor maps in place, through ctypes: cuda-bindings takes longer to wrap one than a launch takes."""

from __future__ import annotations

import ctypes
import struct
from functools import cache
from typing import Any

from gemmery.kernels.schema import TensorMap
from gemmery.runtime.cuda.driver import api, check

_TYPES, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11
"""CUtensorMapDataType, by the size of an element."""
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2
"""256 bytes measured 2 to 11% slower where memory bounds a product, or rows straddle cache lines."""
_WIDE, _NARROW = ([struct.Struct(f"{count}{code}").pack for count in range(6)] for code in "QI")
_ONES = _NARROW[5](*[1] * 5)
_FIRST_VERSION = 12000
_pointer = ctypes.c_void_p.from_param


@cache
def _functions() -> tuple[Any, Any]:
    encode, replace = (
        ctypes.PYFUNCTYPE(ctypes.c_int)(int(check(api().cuGetProcAddress(name, _FIRST_VERSION, 0), "to find a call")))
        for name in (b"cuTensorMapEncodeTiled", b"cuTensorMapReplaceAddress")
    )
    encode.argtypes = replace.argtypes = None  # type: ignore[assignment]  # Converting would outlast the calls.
    return encode, replace


class MapSlot:
    """A tensor map inside a parameter block."""

    __slots__ = ("_description", "_place", "address", "buffer", "offset")

    def __init__(self, place: int, description: TensorMap) -> None:
        self._description: TensorMap | None = description
        """Until it has been encoded."""
        (self.buffer, self.offset), self.address, self._place = description.address, 0, _pointer(place)

    def move(self, address: int) -> None:
        encode, replace = _functions()
        if self._description is None:
            status = replace(self._place, _pointer(address))
        else:
            _, dtype, extents, strides, box, swizzle, rounds_to_tf32 = self._description
            element, rank = _TFLOAT32 if rounds_to_tf32 else _TYPES[dtype.size], len(extents)
            sizes = _WIDE[rank](*extents), _WIDE[rank - 1](*strides), _NARROW[rank](*box), _ONES
            options = 0, _SWIZZLES[swizzle], _L2_PROMOTION_128B, 0
            status = encode(self._place, element, rank, _pointer(address), *sizes, *options)
        if status:
            check((api().CUresult(status),), f"to encode {self._description or 'a new address'}")
        self._description, self.address = None, address
