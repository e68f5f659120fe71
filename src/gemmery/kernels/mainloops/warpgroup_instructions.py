"""wgmma's instructions, as data."""

from __future__ import annotations

from typing import NamedTuple

from gemmery.kernels.layouts import quads
from gemmery.kernels.mainloops.assembly import PTX_ACCUMULATORS, PTX_OPERANDS, bindings, register_list
from gemmery.problem.dtypes import BF16, E4M3, E5M2, F16, F32, I8, I32, DType

ROWS = 64
MAX_WIDTH = 256
ACCUMULATORS = quads(16, 8, 2)
"""A warp's accumulators for each 8 columns. The four warps of a group lie below each other."""


class Instruction(NamedTuple):
    """One for every width: ROWS by that width by `k`."""

    a: DType
    b: DType
    accumulator: DType
    k: int
    wide_step: int = 8
    """Widths above 24 are multiples of this, and the others of 8."""
    negates: bool = True
    transposes: bool = False
    """Whether it has immediates that negate its operands, and that transpose them."""

    def macros(self, width: int, k_major: tuple[bool, bool], a_in_registers: bool) -> dict[str, str]:
        d = width // 2
        types = PTX_ACCUMULATORS[self.accumulator], PTX_OPERANDS[self.a], PTX_OPERANDS[self.b]
        immediates = [1, 1] * self.negates + [int(not each) for each in k_major[a_in_registers:]] * self.transposes
        a, a_inputs = (register_list(d + 2, 4), bindings("a", 4, "u32")) if a_in_registers else (f"%{d + 2}", '"l"(a)')
        operands = [register_list(0, d), a, f"%{d}", "accumulate", *map(str, immediates)]
        return {
            "MMA_NAME": f'"wgmma.mma_async.sync.aligned.m{ROWS}n{width}k{self.k}.{".".join(types)}"',
            "MMA_OPERANDS": f'"{", ".join(operands)}"',
            "MMA_OUTPUTS": bindings("d", d, self.accumulator.cuda, "+"),
            "MMA_INPUTS": f'"l"(b), "r"(accumulate), {a_inputs}',
            "MMA_ACCUMULATE": f'"%{d + 1}"',
        }


_ROWS = (
    Instruction(F16, F16, F32, 16, transposes=True),
    Instruction(BF16, BF16, F32, 16, transposes=True),
    Instruction(F32, F32, F32, 8),  # Read as tf32.
    *(Instruction(a, b, F32, 32) for a in (E4M3, E5M2) for b in (E4M3, E5M2)),
    Instruction(I8, I8, I32, 32, wide_step=16, negates=False),
)
INSTRUCTIONS = {(row.a, row.b): row for row in _ROWS}
