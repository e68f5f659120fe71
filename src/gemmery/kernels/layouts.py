"""Layouts of matrices in registers, as data, and the structs that tell kernels about them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gemmery.kernels.source import Definitions, define_struct
from gemmery.problem.dtypes import F32, F64, I32, DType

Move = tuple[int, int]


@dataclass(frozen=True)
class Fragment:
    """Which element of a matrix each value of each lane is.

    Every bit of the lane's number and of the value's index, lowest first, moves the element by so
    many (rows, columns). The rows of an operand are M or N, and its columns are K.
    """

    lane_bits: tuple[Move, ...]
    value_bits: tuple[Move, ...]

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane_bits)

    @property
    def values(self) -> int:
        return 1 << len(self.value_bits)

    def element(self, lane: int, value: int) -> Move:
        moves = [
            move for bit, move in enumerate(self.lane_bits + self.value_bits) if (lane | value * self.lanes) >> bit & 1
        ]
        return sum(row for row, _ in moves), sum(column for _, column in moves)

    @cached_property
    def extent(self) -> Move:
        row, column = self.element(self.lanes - 1, self.values - 1)
        return row + 1, column + 1

    def run(self, axis: int) -> int:
        """How many of a lane's first values are neighbours along `axis`."""
        length = 1
        for move in self.value_bits:
            if move != ((length, 0), (0, length))[axis]:
                break
            length *= 2
        return length

    def registers(self, dtype: DType) -> int:
        return self.values * dtype.size // max(4, dtype.size)

    def coordinate(self, name: str, axis: int) -> str:
        """A C++ function from a lane and a value to the element's row (axis 0) or column (1)."""
        terms = [
            f"({source} >> {bit} & 1) * {move[axis]}"
            for source, moves in (("lane", self.lane_bits), ("value", self.value_bits))
            for bit, move in enumerate(moves)
            if move[axis]
        ]
        return f"static constexpr u32 {name}(u32 lane, u32 value) {{ return {' + '.join(terms) or 0}; }}"


def doublings(axis: int, first: int, end: int) -> tuple[Move, ...]:
    return tuple(((1 << bit, 0), (0, 1 << bit))[axis] for bit in range(first.bit_length() - 1, end.bit_length() - 1))


def quads(rows: int, columns: int, run: int) -> Fragment:
    """Tensor cores' usual layout: four lanes share a row, each with `run` adjacent elements of it."""
    lanes = doublings(1, run, 4 * run) + doublings(0, 1, 8)
    return Fragment(lanes, doublings(1, 1, run) + doublings(0, 8, rows) + doublings(1, 4 * run, columns))


def register_type(dtype: DType, is_operand: bool) -> str:
    """Tensor cores take their operands, and f16 accumulators, as raw words."""
    return dtype.cuda if dtype is F64 or (not is_operand and dtype in (F32, I32)) else "u32"


def accumulator_struct(fragment: Fragment, dtype: DType) -> str:
    """`C`. A lane's accumulators of one instruction form a grid of ROWS by COLUMNS, and `value` finds one in it."""
    down, across = ([bit for bit, move in enumerate(fragment.value_bits) if move[axis]] for axis in (0, 1))
    terms = [
        f"({name} >> {i} & 1) << {bit}" for name, bits in (("r", down), ("c", across)) for i, bit in enumerate(bits)
    ]
    definitions: Definitions = {
        "Element": dtype,
        "Fragment": f"Vector<{register_type(dtype, False)}, {fragment.registers(dtype)}>",
        "VALUES": fragment.values,
        "ROWS": 1 << len(down),
        "COLUMNS": 1 << len(across),
        "RUN": fragment.run(1),
    }
    value = f"static constexpr int value(int r, int c) {{ return {' | '.join(terms) or 0}; }}"
    return define_struct("C", definitions, (fragment.coordinate("row", 0), fragment.coordinate("column", 1), value))
