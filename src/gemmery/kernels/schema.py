"""Structs that kernels take as parameters. One description gives the C++ and the packed bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import DType

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class Address(NamedTuple):
    """So many bytes into one of the call's buffers."""

    buffer: int
    offset: int = 0


class TensorMap(NamedTuple):
    """What the driver needs to encode a tensor map. Axes go from the innermost outwards."""

    address: Address
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis but the first."""
    box: tuple[int, ...]
    swizzle: int
    """The width of the swizzle in bytes, or 0."""
    rounds_to_tf32: bool = False


@dataclass(slots=True)
class Packed:
    """Bytes, with the places, as byte offsets, that wait for a call's addresses."""

    data: bytearray
    addresses: list[tuple[int, tuple[int, int]]] = field(default_factory=list)
    maps: list[tuple[int, TensorMap]] = field(default_factory=list)
    address_table: NDArray[np.int64] | None = None
    """More addresses, for a group: a row of places, one of buffers, and one of offsets."""

    def put(self, at: int, other: Packed) -> None:
        """Overwrites, or appends."""
        self.data[at : at + len(other.data)] = other.data
        for place, address in other.addresses:
            self.addresses.append((at + place, address))
        if other.address_table is not None:
            self.address_table = other.address_table + np.array([[at], [0], [0]])


class Struct:
    """A field's type is a scalar's name, "TensorMap" or a Struct. (type, n) is an array, left out if n is 0."""

    def __init__(self, name: str, /, **fields: str | Struct | tuple[str | Struct, int]) -> None:
        self.name, self.size, self.alignment = name, 0, 1
        self.fields: dict[str, tuple[str | Struct, int | None, int]] = {}
        for key, declared in fields.items():
            kind, count = declared if isinstance(declared, tuple) else (declared, None)
            if count != 0:
                size, alignment = _measure(kind)
                offset = round_up(self.size, alignment)
                self.fields[key] = kind, count, offset
                self.size, self.alignment = offset + size * (count or 1), max(self.alignment, alignment)
        self.size = round_up(self.size, self.alignment)
        self._slots = {
            key: (offset, _SCALARS.get(kind) if isinstance(kind, str) else kind, count and _measure(kind)[0])
            for key, (kind, count, offset) in self.fields.items()
        }
        """Each field's offset, its format or its Struct, and the size of an element if it is an array."""

    def declarations(self) -> list[str]:
        """Of this struct, after those that it uses."""
        inner, lines = [], []
        for key, (kind, count, _) in self.fields.items():
            inner += kind.declarations() if isinstance(kind, Struct) else []
            lines.append(f"  {kind.name if isinstance(kind, Struct) else kind} {key}{f'[{count}]' if count else ''};\n")
        own = f"struct {self.name} {{\n{''.join(lines)}}};\n"
        own += f'static_assert(sizeof({self.name}) == {self.size}, "packed by the host");\n'
        return list(dict.fromkeys([*inner, own]))

    def pack(self, values: Mapping[str, Any]) -> Packed:
        """Fields without a value, or with None, are zero. An array may be given as Packed."""
        packed = Packed(bytearray(self.size))
        self._write(packed, 0, values, struct.pack_into)
        return packed

    def pack_rows(self, values: Mapping[str, Any], members: NDArray[np.int64], group_size: int) -> Packed:
        """An array of this struct, for some members of a group. A number may be an array, with an entry for each."""
        rows, pattern = np.zeros((len(members), self.size), np.uint8), Packed(bytearray())

        def write(code: str, _: bytearray, at: int, value: Any) -> None:
            rows[:, at : at + struct.calcsize(code)].view(code)[:, 0] = value

        self._write(pattern, 0, values, write)
        places, buffers, offsets = np.array([(at, *address) for at, address in pattern.addresses]).T
        starts = np.arange(len(members))[:, None] * self.size
        table = np.broadcast_arrays(starts + places, members[:, None] + buffers * group_size, offsets)
        return Packed(bytearray(rows), address_table=np.stack(table).reshape(3, -1))

    def _write(self, packed: Packed, base: int, values: Mapping[str, Any], write: Callable[..., None]) -> None:
        for key, value in values.items():
            offset, kind, size = self._slots[key]
            at = base + offset
            if type(value) is int:
                write(kind, packed.data, at, value)
            elif type(value) is Packed:
                packed.put(at, value)
            else:
                for item in value if size else (value,):
                    if type(item) is Packed:
                        packed.put(at, item)
                    elif type(item) is Address:
                        packed.addresses.append((at, item))
                    elif type(item) is TensorMap:
                        packed.maps.append((at, item))
                    elif item is not None and type(kind) is Struct:
                        kind._write(packed, at, item, write)
                    elif item is not None:
                        write(kind, packed.data, at, item)
                    at += size or 0


def _measure(kind: str | Struct) -> tuple[int, int]:
    """Size and alignment."""
    if isinstance(kind, Struct):
        return kind.size, kind.alignment
    if kind == "TensorMap":
        return _MAP_BYTES, _MAP_ALIGNMENT
    return (struct.calcsize(_SCALARS[kind]),) * 2
