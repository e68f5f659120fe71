"""A kernel of the streaming mainloop: its layout in lanes, its resources and its constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms, TileCost
from gemmery.kernels.epilogue.lane_store import LaneStore
from gemmery.kernels.epilogue.reduce import BLOCK_COLUMNS
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.layouts import register_type
from gemmery.kernels.mainloops.streaming import cost
from gemmery.kernels.mainloops.warp_instructions import Instruction
from gemmery.kernels.operands.shared_tile import SharedTile, ThreadCopy
from gemmery.kernels.source import Definitions, Provided, include, structs
from gemmery.kernels.spec import MAX_REGISTERS, REGISTER_FILE, Exchange, KernelSpec
from gemmery.lazy import cached_property
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import DType
from gemmery.problem.view import SECTOR, WIDEST_ACCESS

THREADS = 128
"""Of a block that holds several teams."""
WORKING_REGISTERS = 36
"""What a thread needs beside its accumulators and its patches."""
MIN_REGISTERS = 64
"""ptxas refuses the f64 instruction with fewer."""
ARGUMENT_REGISTERS = 16
"""For the full arguments that it requests together."""
DOUBLED_REGISTERS = 2
"""For each of a lane's rows, whose f32 elements become f64."""
MAX_DEALT_BYTES = 40 << 10


class Team(NamedTuple):
    tile: tuple[int, int]
    lanes: Triple
    """That differ in their rows of A, in their rows of B, and in their K."""
    warps: int
    """That share K."""
    depth: int
    """A lane's K in each step."""
    instruction: Instruction | None = None

    @property
    def whole_tile(self) -> Triple:
        return *self.tile, self.lanes[2] * self.warps * self.depth

    @property
    def transposed(self) -> Team:
        (m, n), (down, across, along) = self.tile, self.lanes
        return self._replace(tile=(n, m), lanes=(across, down, along))


@dataclass(frozen=True, eq=False)
class StreamingSpec(KernelSpec):
    team: Team

    header = "mainloops/streaming/kernel.cuh"
    stages = 1
    promoted_depth = 1  # Its sums of fp8 are in true f32 anyway.

    def _faults(self) -> Iterator[str]:
        instruction, scheduler, epilogue = self.team.instruction, self.scheduler, self.epilogue
        if scheduler.splits_in_cluster:
            yield "it adds up the parts of K in the workspace, not in a cluster"
        if instruction and self.tile[0] % instruction.shape[0]:
            yield f"the tile's M must be a multiple of {instruction.shape[0]}"
        if scheduler.needs_whole_warps and self.team_threads < WARP:
            yield "the tiles of this product need a whole warp each"
        if scheduler.leaves_partials and self.tile[1] < BLOCK_COLUMNS:
            widest = max(array.vector for array in (*epilogue.outs, *epilogue.args))
            if widest > self.tile[1] or epilogue.sink.transposes:
                yield f"split tiles of these results must be {BLOCK_COLUMNS} wide"
        yield from super()._faults()

    @property
    def uses_mma(self) -> bool:
        return self.team.instruction is not None

    @property
    def instruction_shape(self) -> Triple:
        return self.team.instruction.shape if self.team.instruction else (1, 1, 1)

    @property
    def running_type(self) -> DType:
        """Of the sums along K. Those of f32 on the f64 tensor cores are rounded at the end."""
        return self.team.instruction.accumulator if self.team.instruction else self.operands.accumulator

    @property
    def doubles(self) -> bool:
        return self.running_type is not self.operands.accumulator

    @property
    def config(self) -> Config:
        return Config(mainloop="streaming", tile=self.tile, warps=self.warps, instruction=self.instruction_shape)

    # ---- Lanes

    @cached_property
    def team_threads(self) -> int:
        return (WARP if self.team.instruction else math.prod(self.team.lanes)) * self.team.warps

    @cached_property
    def threads(self) -> int:
        return self.team_threads if self.team.warps > 1 else THREADS

    @property
    def is_persistent(self) -> bool:
        """A block's work is too little to repay its start. But wide rows of results measured 5% faster in order."""
        return self.team.lanes[1] < WARP

    @property
    def teams(self) -> int:
        return self.threads // self.team_threads

    @cached_property
    def counts(self) -> tuple[int, int]:
        """A lane's rows of A and of each B."""
        return self.tile[0] // self.team.lanes[0], self.tile[1] // self.team.lanes[1]

    @cached_property
    def lane_strides(self) -> Triple:
        """Results of one row lie in neighbouring lanes. K comes next if A is K-major."""
        down, across, along = self.team.lanes
        if self.team.instruction:
            return 4, 4, 1
        return (across * along, 1, across) if self.operands.a.k_major else (across, 1, across * down)

    @property
    def summed_lanes(self) -> int:
        """Those of a warp whose sums must be added. Tensor cores do that themselves."""
        return 1 if self.team.instruction else self.team.lanes[2]

    @cached_property
    def vectors(self) -> tuple[int, int]:
        """The elements of one load of A, and of B."""
        a, b = (
            min(load.vector, self.team.depth if load.k_major else min(count, self._longest_run))
            for load, count in zip((self.operands.a, self.operands.b), self.counts, strict=True)
        )
        return a, b

    @property
    def _longest_run(self) -> int:
        """A lane's run of results must lie in one block of partial sums."""
        return BLOCK_COLUMNS // 2 if self.team.instruction else BLOCK_COLUMNS

    @cached_property
    def runs(self) -> Triple:
        """How many of a lane's rows of A, rows of B and Ks are adjacent: as many as one access can take."""
        (a, b), operands, epilogue = self.vectors, self.operands, self.epilogue
        stored = max(array.vector for array in (*epilogue.outs, *epilogue.args)) // (2 if self.team.instruction else 1)
        across = min(self.counts[1], self._longest_run, max(1, stored, 1 if operands.b.k_major else b))
        return 1 if operands.a.k_major else a, across, max(1, a * operands.a.k_major, b * operands.b.k_major)

    @property
    def _sums_in_row(self) -> tuple[int, int]:
        """The lanes that share a row of sums, and how many adjacent ones each holds."""
        pairs = 2 if self.team.instruction else 1
        return self.team.lanes[1] // pairs, self.runs[1] * pairs

    def _dealt_bytes(self, pitch: int) -> int:
        return self.teams * self.operands.bs * self.tile[0] * pitch * self.operands.accumulator.size

    @cached_property
    def dealt_pitch(self) -> int:
        """Of the tile through which deal.cuh passes the sums, or 0 where lanes store their own."""
        n, (lanes, run), out = self.tile[1], self._sums_in_row, self.epilogue.outs[0]
        pitch, access = n + WIDEST_ACCESS // self.operands.accumulator.size, out.vector * out.dtype.size
        is_scattered = access < WIDEST_ACCESS and (run > out.vector or lanes * access <= SECTOR)
        fits = self._dealt_bytes(pitch) <= MAX_DEALT_BYTES
        is_one_warp = self.team_threads == WARP and self.summed_lanes == 1
        widens = n >= WARP // 2 and lanes * out.vector < n
        return pitch * (out.stored and is_scattered and is_one_warp and widens and fits)

    @cached_property
    def store(self) -> LaneStore:
        (m, n, _), (across, run) = self.tile, self._sums_in_row
        down, runs, stride = self.team.lanes[0], (self.runs[0], run), self.lane_strides[0]
        if self.dealt_pitch:
            run = min(self.epilogue.outs[0].vector, m * n // WARP)
            across = min(WARP, n // run)
            down, runs, stride = WARP // across, (1, run), across
        row = n // across * self._full_registers
        ahead = min(m // down, 1 << max(1, ARGUMENT_REGISTERS // max(1, row)).bit_length() - 1)
        return LaneStore((m, n), (down, across), runs, (stride, 1), ahead)

    # ---- Resources

    @cached_property
    def _sums(self) -> int:
        """In each lane."""
        return math.prod(self.counts) * self.operands.bs * (2 if self.team.instruction else 1)

    @property
    def _full_registers(self) -> int:
        """For one element of each full argument."""
        return sum(arg.is_full for arg in self.epilogue.args) * self.operands.accumulator.size // 4

    @cached_property
    def loads(self) -> tuple[int, int]:
        """A lane's in each step, of A and of the Bs."""
        a, b = (self.counts[i] * self.operands.count(i) * self.team.depth // self.vectors[i] for i in (0, 1))
        return a, b

    @property
    def accumulator_registers(self) -> int:
        return self._sums * self.operands.accumulator.size // 4

    @cached_property
    def _registers(self) -> int:
        operands, epilogue, word = self.operands, self.epilogue, max(4, self.epilogue.types.results.size) // 4
        patches = sum(self.loads[i] * ceil_div(self.vectors[i] * operands[i].source.size, 4) for i in (0, 1))
        converted = min(self.counts) + 4 if operands.b.source.size < 4 else 0
        converted += self.doubles * (self.accumulator_registers + DOUBLED_REGISTERS * sum(self.counts))
        columns = self.tile[1] // self.store.lanes[1]
        arguments = columns * (len(epilogue.args) * word + self.store.rows_ahead * self._full_registers)
        folds = 2 * columns * word * epilogue.sink.pools_warps
        storing = (
            arguments + folds + 6 * (len(epilogue.outs) + len(epilogue.args)) + 12 * word * epilogue.has_long_function
        )
        return (
            WORKING_REGISTERS
            + self.scheduler.registers
            + self.accumulator_registers
            + max(patches + converted, storing)
        )

    @property
    def spare_registers(self) -> int:
        return MAX_REGISTERS - self._registers

    @cached_property
    def resident_blocks(self) -> int:
        by_registers = REGISTER_FILE // (self.threads * round_up(max(self._registers, MIN_REGISTERS), 8))
        by_memory = self.target.blocks_that_fit(self.shared_bytes) if self.dealt_pitch else by_registers
        return max(1, min(by_registers, by_memory, self.target.resident_threads // self.threads))

    @property
    def shared_bytes(self) -> int:
        """Where the other warps leave their sums for the first, or where each warp deals its own."""
        left = (self.team.warps - 1) * WARP // self.summed_lanes * self._sums
        return left * self.operands.accumulator.size + self._dealt_bytes(self.dealt_pitch)

    def spreading_bytes(self, blocks: int) -> int:
        """What shared memory takes, the L1 cache loses. A full multiprocessor needs none."""
        return super().spreading_bytes(blocks) if blocks < self.resident_blocks else 0

    @property
    def exchange(self) -> Exchange:
        return Exchange(0, 0, 0)

    @property
    def band(self) -> int:
        """Neighbours then share their rows of A, and write adjacent results."""
        return 1

    def shared_tile(self, side: int) -> SharedTile:
        """Only its size counts."""
        load = self.operands[side]
        return SharedTile.swizzled(load.source, load.k_major, self.tile[side], self.tile[2], self.operands.count(side))

    def thread_copy(self, side: int) -> ThreadCopy:
        return ThreadCopy(self.vectors[side], self.team.lanes[side], False, False)

    # ---- Cost

    def tile_features(self) -> dict[str, float]:
        return super().tile_features() | {"resident": self.resident_blocks * self.teams} | cost.features(self)

    def start_terms(self, kernels: Features, shape: Shape, constants: Constants) -> Terms:
        return {"launch": constants.streaming.launch}

    def tile_cost(self, kernels: Features, situation: Situation, constants: Constants) -> TileCost:
        return cost.tile_cost(kernels, situation, constants)

    # ---- Source

    def provided(self) -> Provided:
        (m, _, k), instruction = self.instruction_shape, self.team.instruction
        pipeline: Definitions = {
            "DEPTH": self.team.depth,
            "K_RUN": self.runs[2],
            "K_LANES": self.team.lanes[2] * self.team.warps,
            "K_LANE_STRIDE": self.lane_strides[2],
            "SUMMED_LANES": self.summed_lanes,
            **dict(zip(("SUM_LANES", "SUM_RUN"), self._sums_in_row, strict=True)),
            "DEALT_PITCH": self.dealt_pitch,
            "INSTRUCTION_M": m,
            "INSTRUCTION_K": k,
            "Word": register_type(instruction.operand if instruction else self.operands.a.source, True),
            "Sum": self.running_type,
        }
        multiply = "mma" if instruction else "simt"
        return structs(Pipeline=pipeline) | {"Multiply": include(f"mainloops/streaming/{multiply}.cuh")}

    def operand_members(self, side: int) -> tuple[Definitions, tuple[str, ...]]:
        return {"COUNT": self.counts[side], "RUN": self.runs[side], "LANE_STRIDE": self.lane_strides[side]}, ()

    def macros(self) -> dict[str, str]:
        return {"HIDES_ADDRESSES": "1"} | (self.team.instruction.macros() if self.team.instruction else {})
