"""A kernel of the mixed mainloop: its limits, its resources and its constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features, Situation, TileCost
from gemmery.kernels.epilogue.band_store import BandStore
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.mainloops.mixed import cost
from gemmery.kernels.mainloops.warp_instructions import MMA_INSTRUCTIONS
from gemmery.kernels.mainloops.warpgroup_instructions import INSTRUCTIONS, MAX_WIDTH, ROWS
from gemmery.kernels.operands.decoders import registry as decoders
from gemmery.kernels.operands.shared_tile import SharedTile
from gemmery.kernels.source import Definitions, Provided, include, structs
from gemmery.kernels.spec import MAX_REGISTERS, MAX_STAGES, REGISTER_FILE, WARPGROUP, Exchange, KernelSpec
from gemmery.kernels.tma import OPERAND_MAPS, operand_maps
from gemmery.problem.arithmetic import round_up
from gemmery.problem.coding import BAND_ROWS
from gemmery.problem.dtypes import F32
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS

MMA_SHAPE = (16, 8, 16)
MAX_WARPS, MAX_BANDS, MAX_RESIDENT = 16, 32, 3
LONGEST_BOX = 256
SWIZZLE_BYTES = 1024
"""The activations' swizzle repeats after so many, and each stage must start it anew."""
BARRIER_BYTES = 16 * MAX_STAGES
WORKING_REGISTERS = 28
"""What a math thread needs beside its accumulators, its fragments and its decoders."""
FEW_STAGES = 4
BYTES_IN_FLIGHT = 96 << 10
"""Of weights, in a thin tile. More only delay its first step."""


@dataclass(frozen=True, eq=False)
class MixedSpec(KernelSpec):
    wgmma: bool

    header = "mainloops/mixed/kernel.cuh"
    is_persistent = True

    def _faults(self) -> Iterator[str]:
        (m, n, k), (down, across, along) = self.tile, self.warps
        if down != 1 or across * along > MAX_WARPS or (self.wgmma and across % 4):
            yield f"up to {MAX_WARPS} math warps stand along N and K, as in (1, 4, 2), and for wgmma in fours along N"
        if n % (BAND_ROWS * across) or n * self.operands.bs > BAND_ROWS * MAX_BANDS:
            most = BAND_ROWS * MAX_BANDS // self.operands.bs
            yield f"the tile's N must be a multiple of {BAND_ROWS * across} with these warps, up to {most}"
        if m % 8 or m > MAX_WIDTH:
            yield f"the tile's M must be a multiple of 8, up to {MAX_WIDTH}"
        if k & (k - 1) or k % along or self.slice not in (64, 128, 256)[: 3 - self.wgmma]:
            yield "the tile's K must be a power of two, of which each warp takes 64, 128, or without wgmma 256"
        if not self.operands.b.coding and n > LONGEST_BOX:
            yield f"the tile's N may be {LONGEST_BOX} at most for 8-bit weights"
        if self.spare_registers < -WORKING_REGISTERS // 2 or m // 2 + 32 > self._launch_registers(1):
            yield f"a {m}x{n} tile needs more registers than a block can hold: use a smaller one"
        yield from super()._faults()

    @property
    def instruction_shape(self) -> Triple:
        return (ROWS, self.tile[0], MMA_SHAPE[2]) if self.wgmma else MMA_SHAPE

    @property
    def config(self) -> Config:
        return Config(
            mainloop="mixed", tile=self.tile, warps=self.warps, instruction=self.instruction_shape, stages=self.stages
        )

    @property
    def order_of_additions(self) -> tuple[Any, ...]:
        return self.wgmma, *super().order_of_additions

    # ---- Warps and registers

    @property
    def threads(self) -> int:
        return WARPGROUP + WARP * self.math_warps

    @property
    def math_warps(self) -> int:
        return math.prod(self.warps)

    @property
    def slice(self) -> int:
        """What one warp takes of each step's K."""
        return self.tile[2] // self.warps[2]

    @property
    def promoted_depth(self) -> int:
        return self.slice

    @property
    def bands(self) -> int:
        """Of each B, that one warp decodes."""
        return self.tile[1] // (BAND_ROWS * self.warps[1])

    @property
    def slots(self) -> int:
        return self.bands * self.operands.bs

    @property
    def fragments(self) -> int:
        """How many a slot decodes at a time. ptxas serialises wgmma unless a step has exactly two turns."""
        return self.slice // 32 if self.wgmma else 4 if self.slots == 1 else 2

    @property
    def uses_tma(self) -> bool:
        return self.target.has_wgmma

    @property
    def thread_loads(self) -> bool:
        return not self.uses_tma or self.operands.a.index is not None

    @property
    def accumulator_registers(self) -> int:
        return self.slots * self.tile[0] // 2 * (1 + self.operands.promoted)

    @cached_property
    def _needed_registers(self) -> int:
        decoding = self.slots * (4 * self.fragments * (1 + self.wgmma) + 6)
        return self.accumulator_registers + decoding + WORKING_REGISTERS + self.scheduler.registers // 2

    def _launch_registers(self, resident: int) -> int:
        """Each quarter of the register file holds whole warps."""
        return min(MAX_REGISTERS, REGISTER_FILE // round_up(self.threads * resident, WARPGROUP) // 8 * 8)

    @cached_property
    def _wanted_blocks(self) -> int:
        """Several on a multiprocessor hide each other's start and end."""
        needed = max(self._needed_registers, 72 * self.thread_loads)
        smallest = (self.wanted_stages or FEW_STAGES) * (self.stage_bytes + self.side_bytes) + self._fixed_bytes
        fitting = (blocks for blocks in range(1, MAX_RESIDENT + 1) if self._launch_registers(blocks) >= needed)
        return max(1, min(max(fitting, default=1), self.target.blocks_that_fit(smallest)))

    @property
    def resident_blocks(self) -> int:
        return self._wanted_blocks

    @cached_property
    def registers(self) -> tuple[int, int]:
        """For each load thread and each math thread, or zeros where nobody gives any up."""
        launch, groups, load = self._launch_registers(1), self.math_warps // 4, 72 if self.thread_loads else 32
        if not self.wgmma or groups == 1 or self._needed_registers + 16 <= launch:
            return 0, 0
        each = min(232, (launch * (1 + groups) - load) // groups // 8 * 8)
        return (launch * (1 + groups) - each * groups, each) if each > launch else (0, 0)

    @property
    def spare_registers(self) -> int:
        return (self.registers[1] or self._launch_registers(1)) - self._needed_registers

    # ---- Shared memory: the stages, the barriers, the slices' sums, and each stage's side arrays

    @cached_property
    def _shared_tiles(self) -> tuple[SharedTile, SharedTile]:
        (m, n, k), operands = self.tile, self.operands
        a, b = SharedTile(operands.a.element, True, m, k), operands.b.element
        if not operands.b.coding:
            return a, SharedTile.swizzled(b, True, n, k, operands.bs)
        line_bytes = min(LONGEST_BOX, k) * b.size
        return a, SharedTile(b, True, n // BAND_ROWS, k, operands.bs, line_bytes, swizzle_unit=line_bytes)

    def shared_tile(self, side: int) -> SharedTile:
        return self._shared_tiles[side]

    @cached_property
    def stage_bytes(self) -> int:
        return round_up(sum(self.tile_bytes), SWIZZLE_BYTES)

    @cached_property
    def side_bytes(self) -> int:
        (_, n, k), operands = self.tile, self.operands
        if coding := operands.b.coding:
            records = n * operands.bs // BAND_ROWS * k // math.gcd(coding.group, self.slice)
            return round_up(records * coding.record_bytes, WIDEST_ACCESS)
        return operands.block_scaled * n * operands.bs * self.warps[2] * F32.size

    @property
    def _warp_bytes(self) -> int:
        return WARP * self.slots * self.tile[0] // 2 * F32.size

    @property
    def _fixed_bytes(self) -> int:
        return BARRIER_BYTES + (self.math_warps - self.warps[1]) * self._warp_bytes

    @cached_property
    def stages(self) -> int:
        room = self.target.bytes_that_admit(self._wanted_blocks - 1) - 1 - self._fixed_bytes - WIDEST_ACCESS
        useful = MAX_STAGES if self.wgmma else max(3, min(MAX_STAGES, BYTES_IN_FLIGHT // self.tile_bytes[1]))
        return self.wanted_stages or max(2, min(useful, room // (self.stage_bytes + self.side_bytes)))

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.side_bytes) + self._fixed_bytes

    @cached_property
    def store(self) -> BandStore:
        return BandStore(self.tile[:2], BAND_ROWS * self.bands)

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.warps[1], self._warp_bytes, self.stages * self.stage_bytes)

    @property
    def prefetch_bytes(self) -> int:
        return self.uses_tma * 2 * self.tile_bytes[1]

    # ---- Cost

    def tile_features(self) -> dict[str, float]:
        return super().tile_features() | {
            "wgmma": self.wgmma,
            "warps": self.math_warps,
            "slices": self.warps[2],
            "slots": self.slots,
            "decoding": decoders.instructions_of(self.operands.b, self.slice, self.fragments),
            "copies": self.copy_accesses([0] * self.thread_loads + [1] * (not self.uses_tma)),
            "crowds": self.resident_blocks == 1,
        }

    def tile_cost(self, kernels: Features, situation: Situation, constants: Constants) -> TileCost:
        return cost.tile_cost(kernels, situation, constants, self.epilogue)

    # ---- Source and launch

    def provided(self) -> Provided:
        barriers = self.stages * self.stage_bytes
        pipeline: Definitions = {
            "WGMMA": self.wgmma,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "BANDS": self.bands,
            "A_IN_REGISTERS": True,
            "MATH_WARPS_LOAD": True,
            "PINGPONG": False,
            "TILE_WARPS": self.math_warps,
            "SLICES": self.warps[2],
            "SLICES_OFFSET": barriers + BARRIER_BYTES,
            "TMA_LOADS": self.uses_tma,
            "THREAD_LOADS": self.thread_loads,
            "LOAD_WARPS": 4 if self.thread_loads or self.operands.has_side_arrays else 2,
            "COPY_WARPS": 4 if self.thread_loads else 2 * self.operands.has_side_arrays,
            "LOAD_REGISTERS": self.registers[0],
            "MATH_REGISTERS": self.registers[1],
            "BARRIERS_OFFSET": barriers,
            "SIDE_OFFSET": barriers + self._fixed_bytes,
            "SIDE_BYTES": self.side_bytes,
        }
        more = {"FRAGMENTS": self.fragments, "SLICE": self.slice, "SIDE_COPIERS": 2 * WARP}
        return {
            **structs(Pipeline=pipeline),
            **decoders.provided_for(self.operands.b, self.operands.a.element, self.slice, more),
            "Multiply": include(f"mainloops/mixed/{'wgmma' if self.wgmma else 'mma'}.cuh"),
        }

    def macros(self) -> dict[str, str]:
        element = self.operands.a.element
        if self.wgmma:
            return INSTRUCTIONS[element, element].macros(self.tile[0], (True, True), True)
        wanted = MMA_SHAPE, element, F32
        return next(i for i in MMA_INSTRUCTIONS if (i.shape, i.operand, i.accumulator) == wanted).macros()

    def map_fields(self) -> dict[str, Any]:
        return {"a_maps": OPERAND_MAPS, "b_maps": (OPERAND_MAPS, self.operands.bs), "records": decoders.RECORDS}

    def map_values(self, problem: Problem) -> dict[str, Any]:
        coded = problem.bs[0].coded
        values: dict[str, Any] = {"records": decoders.records_values(coded.coding, problem.k)} if coded else {}
        if self.uses_tma and problem.reads_operands and problem.k:
            if not problem.a.gather:
                values["a_maps"] = operand_maps(problem.a.view, self.shared_tile(0), 1, not self.scheduler.cuts_rows)
            values["b_maps"] = [operand_maps(b.stored, self.shared_tile(1)) for b in problem.bs]
        return values
