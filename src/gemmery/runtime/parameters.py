"""A launch's parameters in memory, patched in place with each call's addresses and numbers."""

from __future__ import annotations

import ctypes
from typing import Any

from gemmery.kernels.launch import Launch
from gemmery.problem.arithmetic import round_up

_ALIGNMENT = 128
_NUMBER_TYPES = {"float": ctypes.c_float, "double": ctypes.c_double}


class ParameterBlock:
    def __init__(self, launch: Launch) -> None:
        data = launch.params.data
        self._memory = ctypes.create_string_buffer(len(data) + _ALIGNMENT)
        self.address = round_up(ctypes.addressof(self._memory), _ALIGNMENT)
        ctypes.memmove(self.address, bytes(data), len(data))
        self._words = memoryview((ctypes.c_int64 * (len(data) // 8)).from_address(self.address)).cast("B").cast("q")
        self._relocations = [(at // 8, buffer, offset) for at, (buffer, offset) in launch.params.addresses]
        kind, count, at = launch.source.params.fields.get("numbers", ("float", 0, 0))
        self._numbers: Any = (_NUMBER_TYPES[str(kind)] * count).from_address(self.address + at) if count else None

    def set_addresses(self, addresses: list[int]) -> None:
        words = self._words
        for word, buffer, offset in self._relocations:
            words[word] = addresses[buffer] + offset

    def set_numbers(self, numbers: list[float]) -> None:
        if self._numbers is not None:
            self._numbers[:] = numbers
