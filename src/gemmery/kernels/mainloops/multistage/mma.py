"""The mma mainloop: mma.sync on the tensor cores of every GPU.

Where the f64 tensor cores are faster than f32 multiply-adds, true f32 runs on them too, widened in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features
from gemmery.kernels.layouts import register_type
from gemmery.kernels.mainloops.base import NO_TRUE_F32, REUSE_THAT_REPAYS, legal, tensor_core_elements
from gemmery.kernels.mainloops.multistage.spec import Multistage, MultistageSpec
from gemmery.kernels.mainloops.warp_instructions import MMA_INSTRUCTIONS
from gemmery.kernels.operands.shared_tile import SharedTile
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.problem.dtypes import F32, F64, HALVES, DType
from gemmery.problem.problem import Problem

SHORT_STEP = 16
"""With so little K of f32 in a stage, only registers limit a multiprocessor's blocks, and more measured faster."""


class MmaSpec(MultistageSpec):
    name = "mma"

    def register_type(self) -> str:
        return register_type(self.operands.a.element, True)

    def uses_ldmatrix(self, side: int) -> bool:
        """It gives four lanes one line of 16 bytes, and transposes only 16-bit elements."""
        load, in_quads = self.operands[side], self.fragment(side).element(4, 0) == (1, 0)
        as_is = load.element is self.operands.a.element
        return in_quads and as_is and (load.element.size <= 2 or (load.element.size == 4 and load.k_major))

    def shared_tile(self, side: int) -> SharedTile:
        load = self.operands[side]
        # A plain load of wide elements takes 32 bytes from each of four lines.
        unit = 32 if load.element.size >= 4 and not self.uses_ldmatrix(side) else 16
        k_major = load.k_major or load.element.size == 1  # Bytes are transposed on the way in, not by every warp.
        sizes = self.tile[side], self.tile[2], self.operands.count(side)
        # A swizzle takes registers for addresses, which wide accumulators leave too few of.
        is_padded = load.element.size == 4 or (load.element.size == 8 and (not k_major or self.scheduler.cuts_k))
        return (SharedTile.padded if is_padded else SharedTile.swizzled)(load.element, k_major, *sizes, unit)

    @property
    def squeezed_registers(self) -> int:
        """With sums in f64, one more block hides the start and the end of the others' short K."""
        operands, epilogue = self.operands, self.epilogue
        if self.instruction.operand is not F64 or self.scheduler.registers or not self.scheduler.knows_first_tile:
            return 0
        is_swizzled = not (self.shared_tile(0).padding or self.shared_tile(1).padding)
        loads_lightly = self.copies_asynchronously and not (operands.gathered_sides or is_swizzled) and operands.bs == 1
        stores_lightly = epilogue.sink.only_stores and len(epilogue.outs) == 1 and not epilogue.has_long_function
        return 16 * (loads_lightly and stores_lightly and not epilogue.full_bytes)

    @property
    def useful_stages(self) -> int:
        """Copies of single words wait in the L1 cache, which has only the room that shared memory leaves."""
        in_words = self.operands.a.element is F32 and any(self.thread_copy(side).vector == 1 for side in (0, 1))
        return min(super().useful_stages, 3) if in_words and self.warps[2] == 1 else super().useful_stages

    def math_cost(self, kernels: Features, constants: Constants) -> tuple[Any, Any]:
        own = constants.mma
        rate = np.where(kernels.size == 8, np.where(kernels.depth == 4, own.short_f64_rate, own.f64_rate), own.rate)
        issue = kernels.math / rate + own.widening * kernels.widened + own.rounding * kernels.rounded
        issue = issue + own.doubling * kernels.doubled
        issue = issue + own.f64_fragment * kernels.fragment_bytes * (kernels.size == 8) * (kernels.doubled == 0)
        return issue, own.shared * kernels.fragment_bytes

    def macros(self) -> dict[str, str]:
        return self.instruction.macros()


class Mma(Multistage):
    name = MmaSpec.name
    rivals_packing = True
    tiles = (
        ((128, 256, 128), (2, 4, 1)),
        ((128, 128, 128), (2, 4, 1)),
        ((128, 128, 256), (2, 4, 1)),
        ((128, 128, 64), (2, 2, 1)),
        ((128, 64, 128), (2, 2, 1)),
        ((64, 128, 128), (2, 2, 1)),
        ((64, 64, 128), (2, 2, 1)),
        ((64, 64, 256), (2, 4, 1)),
        ((32, 64, 128), (2, 2, 1)),
        ((32, 32, 128), (2, 2, 1)),
        ((64, 32, 256), (2, 2, 2)),
        ((32, 32, 512), (1, 2, 4)),
        ((16, 64, 128), (1, 4, 1)),
        ((16, 32, 256), (1, 2, 2)),
        ((16, 32, 512), (1, 2, 4)),
    )
    f32_tiles = (((64, 64, 64), (2, 2, 1)), ((32, 64, 64), (2, 2, 1)), ((128, 32, 128), (4, 1, 1)))

    def rank(self, problem: Problem) -> int:
        return 1

    def owns(self, instruction: Triple) -> bool:
        """One that it lacks too, so that the refusal lists those that it has."""
        return instruction != (1, 1, 1) and instruction[0] != 64

    def elements(self, problem: Problem) -> tuple[DType, DType] | str:
        a, b, coded = problem.a.view, problem.bs[0].view, problem.bs[0].coded
        if a.dtype in HALVES and problem.reuse_of_b < REUSE_THAT_REPAYS and b.inner_axis == -1 and not coded:
            return a.dtype, b.dtype  # 8-bit weights stay as they are until they reach registers.
        return tensor_core_elements(problem)

    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        element, target = parts.operands.a.element, parts.target
        accumulator = config.accumulator or parts.operands.accumulator.name
        if element is F32 and not parts.operands.tf32:
            if not target.sums_f32_in_f64:
                return NO_TRUE_F32
            if config.accumulator not in (None, F64.name) or parts.operands.promoted:
                return "it sums float32 only in float64, and with no block scales"
            element, accumulator = F64, F64.name
        wanted = element, accumulator
        known = [i for i in MMA_INSTRUCTIONS if (i.operand, i.accumulator.name) == wanted and i.since <= target.arch]
        if not known:
            return f"{target.name} has no instruction that accumulates {element} in {accumulator}"
        if not (instructions := [i for i in known if config.instruction in (None, i.shape)]):
            return f"its instructions for {element} on {target.name} are {', '.join(str(i.shape) for i in known)}"

        def make(tile: Triple, warps: Triple) -> MmaSpec | str:
            """A smaller instruction may divide a tile that the first does not. In f64 it also saves registers."""
            specs = legal(
                spec.refusal() or spec
                for spec in (
                    MmaSpec(
                        **vars(parts),
                        tile=tile,
                        warps=warps,
                        wanted_stages=config.stages,
                        cluster=(1, 1),
                        instruction=i,
                    )
                    for i in instructions
                )
            )
            if isinstance(specs, str):
                return specs
            if tile[2] <= SHORT_STEP and element is not parts.operands.a.element:
                return max(specs, key=lambda spec: spec.resident_blocks)
            return next((spec for spec in specs if spec.spare_registers >= 0 or element.size < 8), specs[0])

        shapes = self.shapes(parts, config)
        return shapes if isinstance(shapes, str) else legal(make(*shape) for shape in shapes)
