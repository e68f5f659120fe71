"""A launch's parameters in memory, patched in place with each call's addresses and numbers."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from gemmery.kernels.launch import Launch

_ALIGNMENT, _WORD = 64, 8
_NUMBER_TYPES = {"float": ctypes.c_float, "double": ctypes.c_double}


class ParameterBlock:
    __slots__ = ("_numbers", "_relocations", "_table", "_words", "address", "arguments")

    def __init__(self, launch: Launch) -> None:
        data = launch.params.data
        memory = bytearray(_ALIGNMENT + len(data) + _WORD)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        start = -base % _ALIGNMENT
        own = memoryview(memory)[start : start + len(data) + _WORD]  # While it lasts, the bytes cannot move.
        own[:-_WORD] = data
        self._words = own.cast("q")
        self.address = self._words[-1] = base + start
        self.arguments = self.address + len(data)
        """The address of a list that holds `address`, which is how the driver takes a kernel's parameters."""
        self._relocations, self._table = launch.params.addresses, launch.params.address_table
        kind, count, at = launch.source.params.fields.get("numbers", ("float", 0, 0))
        self._numbers: Any = (_NUMBER_TYPES[str(kind)] * count).from_address(self.address + at) if count else None

    @staticmethod
    def set_addresses(blocks: Iterable[ParameterBlock], addresses: list[int]) -> None:
        """Of several blocks at once, since a group's thousands of addresses take long to make into an array."""
        array = None
        for block in blocks:
            words = block._words
            for at, (buffer, offset) in block._relocations:
                words[at >> 3] = addresses[buffer] + offset
            if block._table is not None:
                places, buffers, offsets = block._table
                array = np.fromiter(addresses, np.int64, len(addresses)) if array is None else array
                np.frombuffer(words, np.int64)[places >> 3] = array[buffers] + offsets

    def set_numbers(self, numbers: list[float]) -> None:
        if self._numbers is not None:
            self._numbers[:] = numbers
