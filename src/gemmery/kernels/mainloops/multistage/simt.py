"""The simt mainloop: plain multiply-adds, for every type on every GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features
from gemmery.kernels.layouts import register_type
from gemmery.kernels.mainloops.base import SHORT_LINE, legal
from gemmery.kernels.mainloops.multistage.spec import Multistage, MultistageSpec
from gemmery.kernels.mainloops.warp_instructions import SIMT_LANES, simt_instruction
from gemmery.kernels.operands.shared_tile import SharedTile, ThreadCopy
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.kernels.target import BLACKWELL
from gemmery.problem.dtypes import DType, accumulator_type
from gemmery.problem.problem import Problem

BLACKWELL_TRANSPOSE_REGISTERS = 48
"""What copies that transpose both operands need there."""


class SimtSpec(MultistageSpec):
    name = "simt"

    def register_type(self) -> str:
        return register_type(self.instruction.operand, False)

    @property
    def copy_registers(self) -> int:
        transposes = self.target.arch >= BLACKWELL and self.operands.a.k_major and self.operands.b.k_major
        return max(super().copy_registers, BLACKWELL_TRANSPOSE_REGISTERS * transposes)

    def shared_tile(self, side: int) -> SharedTile:
        return SharedTile.padded(
            self.operands[side].element, False, self.tile[side], self.tile[2], self.operands.count(side)
        )

    def thread_copy(self, side: int) -> ThreadCopy:
        """In large tiles, whole lines of the source measured faster, although their words then meet in banks."""
        scatter = 16 if min(self.tile[:2]) >= SHORT_LINE else 8
        return ThreadCopy.of(self.operands[side], self.shared_tile(side), self.target.arch, scatter=scatter)

    def math_cost(self, kernels: Features, constants: Constants) -> tuple[Any, Any]:
        return kernels.math / constants.simt.rate, constants.simt.shared * kernels.fragment_bytes

    def macros(self) -> dict[str, str]:
        return {}


class Simt(Multistage):
    name = SimtSpec.name
    uses_tensor_cores = False
    tiles = (
        ((128, 256, 64), (2, 4, 1)),
        ((128, 128, 32), (2, 2, 1)),
        ((128, 128, 64), (4, 2, 1)),
        ((128, 64, 64), (4, 1, 1)),
        ((128, 96, 32), (4, 2, 1)),
        ((128, 48, 64), (4, 1, 1)),
        ((128, 32, 64), (4, 1, 1)),
        ((32, 128, 64), (1, 4, 1)),
        ((64, 128, 64), (2, 2, 1)),
        ((64, 128, 32), (2, 2, 1)),
        ((64, 64, 64), (2, 2, 1)),
        ((32, 64, 128), (1, 1, 4)),
        ((32, 32, 64), (2, 1, 1)),
        ((32, 32, 128), (1, 1, 4)),
        ((16, 64, 128), (1, 1, 4)),
        ((8, 64, 128), (1, 2, 2)),
    )

    def rank(self, problem: Problem) -> int:
        return 3

    def owns(self, instruction: Triple) -> bool:
        return instruction == (1, 1, 1)

    def elements(self, problem: Problem) -> tuple[DType, DType]:
        element = accumulator_type(problem.a.view.dtype)
        return element, element

    def inner_axis(self, problem: Problem, side: int, element: DType) -> int:
        return -2

    def packed_axis(self, problem: Problem, side: int, element: DType) -> int:
        return -2

    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        accumulator = parts.operands.accumulator
        if config.instruction not in (None, (1, 1, 1)):
            return "its instruction is (1, 1, 1)"
        if config.accumulator not in (None, accumulator.name):
            return f"it accumulates {parts.operands.a.source} in {accumulator}"

        def make(tile: Triple, warps: Triple) -> SimtSpec | str:
            sides = (max(lanes, t // w) for t, w, lanes in zip(tile, warps, SIMT_LANES, strict=False))
            spec = SimtSpec(
                **vars(parts),
                tile=tile,
                warps=warps,
                wanted_stages=config.stages,
                cluster=(1, 1),
                instruction=simt_instruction(accumulator, *sides),
            )
            return spec.refusal() or spec

        shapes = self.shapes(parts, config)
        return shapes if isinstance(shapes, str) else legal(make(*shape) for shape in shapes)
