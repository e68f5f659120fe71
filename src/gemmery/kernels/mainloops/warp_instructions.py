"""Multiply instructions as data. To add an mma.sync instruction, add a row to MMA_INSTRUCTIONS."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gemmery.kernels.config import Triple
from gemmery.kernels.layouts import Fragment, doublings, quads, register_type
from gemmery.kernels.mainloops.assembly import PTX_ACCUMULATORS, PTX_OPERANDS, bindings, register_list
from gemmery.problem.dtypes import BF16, F16, F32, F64, I8, I32, DType


@dataclass(frozen=True)
class Instruction:
    """What one warp multiplies at a time. Its fragments may span several copies of `shape`."""

    shape: Triple
    operand: DType
    accumulator: DType
    since: int
    a: Fragment
    b: Fragment
    c: Fragment

    def __post_init__(self) -> None:
        (m, k), (n, b_k) = self.a.extent, self.b.extent
        elements = {(0, 0)}
        for down, across in self.c.lane_bits + self.c.value_bits:
            elements |= {(row + down, column + across) for row, column in elements}
        if k != b_k or self.c.extent != (m, n) or not len(elements) == m * n == self.c.lanes * self.c.values:
            raise ValueError(f"the fragments of instruction {self.shape} do not fit together")

    @property
    def span(self) -> Triple:
        return *self.c.extent, self.a.extent[1]

    @property
    def name(self) -> str:
        m, n, k = self.shape
        operand, accumulator = PTX_OPERANDS[self.operand], PTX_ACCUMULATORS[self.accumulator]
        return f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{accumulator}.{operand}.{operand}.{accumulator}"

    def macros(self) -> dict[str, str]:
        operand = register_type(self.operand, True)
        d = self.c.registers(self.accumulator)
        a, b = (fragment.registers(self.operand) for fragment in (self.a, self.b))
        lists = register_list(0, d), register_list(d, a), register_list(d + a, b), register_list(0, d)
        return {
            "MMA_NAME": f'"{self.name}"',
            "MMA_OPERANDS": f'"{", ".join(lists)}"',
            "MMA_OUTPUTS": bindings("d", d, register_type(self.accumulator, False), "+"),
            "MMA_INPUTS": f"{bindings('a', a, operand)}, {bindings('b', b, operand)}",
            "MMA_ACCUMULATE": '""',
        }


def _mma(shape: Triple, operand: DType, accumulator: DType, since: int) -> Instruction:
    m, n, k = shape
    run = max(1, 4 // operand.size)
    return Instruction(shape, operand, accumulator, since, quads(m, k, run), quads(n, k, run), quads(m, n, 2))


def _volta(accumulator: DType) -> Instruction:
    """Four sets of 8 lanes each do an 8x8x4 product of their own. Here they stand two by two."""
    along_k = doublings(1, 1, 4)
    a = Fragment(((1, 0), (2, 0), (8, 0), (0, 0), (4, 0)), along_k)
    b = Fragment(((1, 0), (2, 0), (0, 0), (8, 0), (4, 0)), along_k)
    if accumulator is F16:
        c = Fragment(((1, 0), (2, 0), (8, 0), (0, 8), (4, 0)), doublings(1, 1, 8))
    else:
        c = Fragment(((1, 0), (0, 2), (8, 0), (0, 8), (4, 0)), ((0, 1), (2, 0), (0, 4)))
    return Instruction((8, 8, 4), F16, accumulator, 70, a, b, c)


# For each type, the instruction to prefer comes first. F32 operands are read as tf32.
MMA_INSTRUCTIONS = (
    *(_mma((16, 8, 16), F16, accumulator, since=80) for accumulator in (F32, F16)),
    *(_mma((16, 8, 8), F16, accumulator, since=75) for accumulator in (F32, F16)),
    *(_volta(accumulator) for accumulator in (F32, F16)),
    _mma((16, 8, 16), BF16, F32, since=80),
    _mma((16, 8, 8), BF16, F32, since=80),
    _mma((16, 8, 8), F32, F32, since=80),
    _mma((16, 8, 32), I8, I32, since=80),
    *(_mma((16, 8, k), F64, F64, since=90) for k in (8, 4, 16)),
    _mma((8, 8, 4), F64, F64, since=80),
)

SIMT_LANES = (4, 8)


def simt_instruction(accumulator: DType, warp_m: int, warp_n: int) -> Instruction:
    """An outer product in each lane, of up to 16 bytes of A by 16 bytes of B.

    Lanes that are neighbours share their piece of A or of B, which halves the cost of loading it.
    """
    rows, columns = (
        math.gcd(16 // accumulator.size, side // lanes)
        for side, lanes in zip((warp_m, warp_n), SIMT_LANES, strict=True)
    )
    lanes = ((rows, 0), (0, columns), (0, 2 * columns), (0, 4 * columns), (2 * rows, 0))
    a = Fragment(tuple((m, 0) for m, _ in lanes), doublings(0, 1, rows))
    b = Fragment(tuple((n, 0) for _, n in lanes), doublings(0, 1, columns))
    return Instruction(
        (1, 1, 1), accumulator, accumulator, 70, a, b, Fragment(lanes, doublings(1, 1, columns) + doublings(0, 1, rows))
    )
