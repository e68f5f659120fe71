"""A kernel of the wgmma mainloop: its limits, its resources and its constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemmery.kernels.config import MAX_CLUSTER, Config, Triple
from gemmery.kernels.cost import Constants, Features, Situation, TileCost
from gemmery.kernels.epilogue import fragment_store
from gemmery.kernels.epilogue.fragment_store import FragmentStore
from gemmery.kernels.layouts import accumulator_struct
from gemmery.kernels.mainloops.warpgroup_instructions import ACCUMULATORS, INSTRUCTIONS, MAX_WIDTH, ROWS, Instruction
from gemmery.kernels.mainloops.wgmma import cost
from gemmery.kernels.operands.shared_tile import BANK_ROW, SharedTile, ThreadCopy
from gemmery.kernels.schema import TensorMap
from gemmery.kernels.source import Definitions, Provided, structs
from gemmery.kernels.spec import MAX_REGISTERS, MAX_STAGES, REGISTER_FILE, WARPGROUP, Exchange, KernelSpec
from gemmery.kernels.tma import OPERAND_MAPS, operand_maps
from gemmery.lazy import cached_property
from gemmery.problem.arithmetic import round_up
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS, View

BARRIER_BYTES = 8 * (2 * MAX_STAGES + 2)
FEW_STAGES = 4
PLENTY_OF_STAGES = 6
ROOM_BYTES = 2048
"""The shared memory that the system takes for two blocks that need none."""
WORKING_REGISTERS = 32
"""What a math thread needs beside its accumulators."""


@dataclass(frozen=True, eq=False)
class WgmmaSpec(KernelSpec):
    pingpong: bool

    header = "mainloops/wgmma/kernel.cuh"
    is_persistent = True  # Its load warps run ahead into the next item.
    resident_blocks = 1
    prefetch_bytes = 48 << 10  # What memory delivers in that time.

    def _faults(self) -> Iterator[str]:
        (m, n, k), operands = self.tile, self.operands
        if k % (depth := BANK_ROW // operands.a.element.size) or k > 256:
            yield f"the tile's K must be a multiple of {depth} for {operands.a.element}, up to 256"
        if self.warps not in ((4, 1, 1), (8, 1, 1), (12, 1, 1)):
            yield "math warps come in one to three groups of 4, along the rows: (4,1,1), (8,1,1) or (12,1,1)"
        if self.pingpong and self.groups != 2:
            yield "pingpong needs two warpgroups: warps=(8,1,1)"
        if self.pingpong and self.scheduler.splits_in_cluster:
            yield "pingpong needs several tiles for each block, and a cluster that splits K takes one"
        if m % (rows := ROWS * self.tile_groups) or m > 256:
            yield f"the tile's M must be a multiple of {rows} with these warps, up to 256"
        if n % (step := self.instruction.wide_step if self.width > 24 else 8) or self.width > MAX_WIDTH:
            yield f"the tile's N must be a multiple of {step}, up to {MAX_WIDTH // operands.bs}"
        if operands.bs > 1 and not self._is_k_major(1) and n % 64:
            yield "several row-major Bs need a tile's N that is a multiple of 64"
        if self.accumulator_registers + WORKING_REGISTERS > (self._full_registers[1] or MAX_REGISTERS):
            yield (
                f"a {m}x{n} tile needs {self.accumulator_registers} registers of accumulators in each thread, "
                "which is more than a block can hold: use a smaller tile, and a cluster to span more"
            )
        if self.width // 2 + WORKING_REGISTERS > REGISTER_FILE // self.threads:
            yield "an instruction's accumulators must fit the registers at launch: use fewer warps, or a narrower tile"
        if fault := self._cluster_fault(self.cluster):
            yield fault
        yield from super()._faults()

    def _cluster_fault(self, cluster: tuple[int, int]) -> str | None:
        if cluster[0] * cluster[1] > MAX_CLUSTER:
            return f"a cluster has {MAX_CLUSTER} blocks at most"
        if self.scheduler.splits_in_cluster and cluster != (1, 1):
            return "a cluster either shares its loads or splits K"
        for tile, sharers in zip(self._shared_tiles, cluster[::-1], strict=True):
            if (lines := tile.extent if tile.k_major else tile.depth) % (8 * sharers):
                return f"{sharers} blocks cannot each load a multiple of 8 of the {lines} lines that they share"
        return None

    def in_cluster(self, cluster: tuple[int, int]) -> WgmmaSpec | str:
        """Far quicker than making it anew, which a first call would do hundreds of times."""
        if cluster == self.cluster:
            return self
        spec = object.__new__(WgmmaSpec)
        object.__setattr__(spec, "__dict__", vars(self) | {"cluster": cluster, "spare_registers": self.spare_registers})
        return self._cluster_fault(cluster) or spec

    @property
    def config(self) -> Config:
        return Config(
            mainloop="wgmma",
            tile=self.tile,
            warps=self.warps,
            instruction=self.instruction_shape,
            stages=self.stages,
            cluster=self.cluster,
            pingpong=self.pingpong,
        )

    # ---- Warps and instructions

    @property
    def groups(self) -> int:
        return self.warps[0] // 4

    @property
    def tile_groups(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.pingpong else self.groups

    @property
    def m_blocks(self) -> int:
        return self.tile[0] // (ROWS * self.tile_groups)

    @property
    def width(self) -> int:
        return self.tile[1] * self.operands.bs

    @property
    def n_blocks(self) -> int:
        """The full width is promoted in halves, since registers cannot hold it twice."""
        return 2 if self.operands.promoted and self.width == MAX_WIDTH else 1

    @property
    def instruction(self) -> Instruction:
        return INSTRUCTIONS[self.operands.a.element, self.operands.b.element]

    @property
    def instruction_shape(self) -> Triple:
        return ROWS, self.width // self.n_blocks, self.instruction.k

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.groups)

    @property
    def copies_steps(self) -> bool:
        """Whether threads copy some K steps of both operands."""
        return not self.scheduler.has_tensor_maps or (self.scheduler.cuts_k and bool(self.operands.gathered_sides))

    @property
    def thread_loads(self) -> bool:
        return self.copies_steps or bool(self.operands.gathered_sides)

    @cached_property
    def _gathers_lightly(self) -> bool:
        """Whether threads copy only whole rows of A, whose indices they read once."""
        a = self.operands.a
        return (
            not self.copies_steps
            and self.operands.gathered_sides == [0]
            and a.k_major
            and self.thread_copy(0).vector * a.source.size == WIDEST_ACCESS
        )

    @property
    def a_in_registers(self) -> bool:
        return self.operands.a.element.size == 4 and not self.operands.a.k_major

    # ---- Registers

    @property
    def accumulator_registers(self) -> int:
        return (self.m_blocks * self.width + self.operands.promoted * self.width // self.n_blocks) // 2

    @property
    def leaves_room(self) -> bool:
        """Whether the reduction's blocks fit beside this one. They can then start early, which saves a microsecond."""
        few = self.groups == 1 or (self.groups == 2 and self.accumulator_registers <= 64 and not self.epilogue.args)
        return few and self.shared_bytes + ROOM_BYTES <= self.target.shared_bytes

    @property
    def _full_registers(self) -> tuple[int, int]:
        if self.groups == 1:
            return 0, 0
        if self.groups == 3:
            return (80, 144) if self.thread_loads else (32, 160)
        if self.thread_loads:
            return (72, 216) if self._gathers_lightly else (104, 200)
        return (24, 240) if self.accumulator_registers > 192 else (40, 232)

    @property
    def registers(self) -> tuple[int, int]:
        """For each load thread and each math thread, or zeros where nobody gives any up."""
        return (0, 0) if self.scheduler.leaves_partials and self.leaves_room else self._full_registers

    def _spare_beside(self, column_scales: int) -> int:
        scales = self.operands.block_scaled * (2 * self.m_blocks + column_scales)
        fragments = self.a_in_registers * self.m_blocks * self.tile[2] // 2
        storing = self.m_blocks * self.width // 2 + self.store.registers(self.operands.accumulator.size)
        limit = self.registers[1] or min(MAX_REGISTERS, REGISTER_FILE // self.threads // 8 * 8)
        needed = max(self.accumulator_registers + scales + fragments, storing)
        return limit - WORKING_REGISTERS - self.scheduler.registers - needed

    @property
    def _column_scales(self) -> int:
        return self.width // max(4, self.scale_span)

    @property
    def _holds_columns(self) -> bool:
        """Whether a step's scales for B are read while its wgmma runs. Else they are read a few at a time, after it."""
        return self._column_scales <= 8 or self._spare_beside(self._column_scales) >= 0

    @cached_property
    def spare_registers(self) -> int:
        return self._spare_beside(self._column_scales if self._holds_columns else 0)

    # ---- Shared memory: the stages, the store's buffers, the barriers, and each stage's scales

    @cached_property
    def buffer_bytes(self) -> int:
        """Short lines make room for block scales, and narrow pieces need no more."""
        whole = fragment_store.ROWS * BANK_ROW
        is_narrow = (
            fragment_store.piece_of(self.epilogue, whole // 2) == fragment_store.piece_of(self.epilogue, whole) < 64
        )
        return whole // (2 if self.operands.block_scaled or is_narrow else 1)

    @cached_property
    def store(self) -> FragmentStore:
        counts = (fragment_store.stored_together(self.epilogue, self.tile[1]), 2)
        buffers = next((count for count in counts if count and self.stages <= self._stages_beside(count)), 1)
        offset, rows = self.stages * self.stage_bytes, ROWS * self.m_blocks
        boxes = self._box_bytes if self.arguments_in_ring else 0
        return FragmentStore(self.epilogue, self.tile[:2], rows, offset, buffers, self.buffer_bytes, boxes)

    @property
    def _box_bytes(self) -> int:
        piece = fragment_store.piece_of(self.epilogue, self.buffer_bytes)
        return fragment_store.box_bytes(self.epilogue, self.tile[1], piece)

    @property
    def arguments_in_ring(self) -> bool:
        """In ping-pong they would hold up the other warpgroup's K steps, and a split tile has no use for them."""
        if not self.epilogue.tma_arguments or self.pingpong or self.scheduler.splits_k:
            return False
        return 0 < self.groups * self._box_bytes <= self.stage_bytes

    @property
    def exchange(self) -> Exchange:
        """Whole warpgroups, so that it holds for every sink."""
        size = WARPGROUP * self.m_blocks * self.width // 2 * self.operands.accumulator.size
        return Exchange(self.groups, size, self.store.offset)

    @property
    def barriers_offset(self) -> int:
        return self.store.offset + self.warps[0] * self.store.buffers * self.buffer_bytes

    @property
    def scale_span(self) -> int:
        """How many columns are sure to share one of B's block scales."""
        return math.gcd(self.tile[1], self.operands.b.grain)

    @cached_property
    def scale_bytes(self) -> int:
        """Of one step. A stage has room for two."""
        return self.operands.block_scaled * (16 + round_up(4 * self.width // self.scale_span, 16) + 4 * self.tile[0])

    def _stages_beside(self, buffers: int, room: int = 0) -> int:
        taken = self.warps[0] * buffers * self.buffer_bytes + BARRIER_BYTES + room
        return (self.target.shared_bytes - taken) // (self.stage_bytes + 2 * self.scale_bytes)

    @cached_property
    def stages(self) -> int:
        """Where they are few, one more is worth the second buffer. In ping-pong it measured no faster."""
        if (count := self._stages_beside(2, ROOM_BYTES)) < PLENTY_OF_STAGES:
            count = self._stages_beside(2)
        if count <= FEW_STAGES and not self.pingpong:
            count = self._stages_beside(1)
        return self.wanted_stages or max(3, min(MAX_STAGES, count))

    @cached_property
    def shared_bytes(self) -> int:
        return self.barriers_offset + BARRIER_BYTES + 2 * self.stages * self.scale_bytes

    def _is_k_major(self, side: int) -> bool:
        """A tf32 A can be transposed on its way through registers."""
        return self.operands[side].k_major or not (self.instruction.transposes or (side == 0 and self.a_in_registers))

    @cached_property
    def _shared_tiles(self) -> list[SharedTile]:
        operands, (*extents, depth) = self.operands, self.tile
        return [
            SharedTile(operands[i].element, self._is_k_major(i), extents[i], depth, operands.count(i)) for i in (0, 1)
        ]

    def shared_tile(self, side: int) -> SharedTile:
        return self._shared_tiles[side]

    def thread_copy(self, side: int) -> ThreadCopy:
        load = self.operands[side]
        load = (
            load if self.copies_steps or load.index else replace(load, vector=1)
        )  # Unused, and it must not cost a compile.
        return ThreadCopy.of(load, self.shared_tile(side), self.target.arch, self.operands.tf32)

    # ---- Cost

    def tile_features(self) -> dict[str, float]:
        b_line, rereads = self.tile[1] * self.operands.b.element.size, 1 if self._holds_columns else self.m_blocks
        return super().tile_features() | {
            "width": self.instruction_shape[1],
            "instructions": self.tile[0] // ROWS * self.n_blocks * self.tile[2] // self.instruction.k,
            "lone": self.tile_groups == 1,
            "pingpong": self.pingpong,
            "a_in_registers": self.a_in_registers,
            "scale_reads": self.operands.block_scaled * self._column_scales * 4 * self.tile_groups * rereads,
            "b_alignment": BANK_ROW if self._is_k_major(1) else math.gcd(BANK_ROW, b_line),
            "crowds": not self.leaves_room,
            "copies": self.copy_accesses(self.operands.gathered_sides if self.scheduler.has_tensor_maps else (0, 1)),
        }

    def tile_cost(self, kernels: Features, situation: Situation, constants: Constants) -> TileCost:
        return cost.tile_cost(kernels, situation, constants, self.epilogue)

    # ---- Source and launch

    def provided(self) -> Provided:
        load_warps = 4 if self.thread_loads or self.operands.block_scaled else 2
        # Where a cluster splits K, threads clear the stage of an empty part, and other threads later write there.
        all_write = self.thread_loads or self.scheduler.splits_in_cluster
        pipeline: Definitions = {
            "WGMMA": True,
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            "STAGE_PIECES": self.stage_bytes // (self.groups * self.store.box_bytes) if self.store.box_bytes else 1,
            "INSTRUCTION_K": self.instruction.k,
            "M_BLOCKS": self.m_blocks,
            "N_BLOCKS": self.n_blocks,
            "PROMOTED_STEPS": self.operands.promoted_k // self.tile[2] if self.m_blocks * self.n_blocks == 1 else 1,
            "A_IN_REGISTERS": self.a_in_registers,
            "MATH_WARPS_LOAD": self.a_in_registers or self.store.box_bytes > 0,
            "PINGPONG": self.pingpong,
            "TILE_WARPS": 4 * self.tile_groups,
            "TMA_LOADS": self.scheduler.has_tensor_maps,
            "COPIES_STEPS": self.copies_steps,
            "TRIMS_STEPS": self.scheduler.cuts_k and not self.copies_steps,
            "THREAD_LOADS": self.thread_loads,
            "LOAD_WARPS": load_warps,
            "COPY_WARPS": load_warps if all_write else 2 * self.operands.block_scaled,
            "LOAD_REGISTERS": self.registers[0],
            "MATH_REGISTERS": self.registers[1],
            "BARRIERS_OFFSET": self.barriers_offset,
            "SCALES_OFFSET": self.barriers_offset + BARRIER_BYTES,
            "SCALE_BYTES": self.scale_bytes,
            "SCALE_STEPS": min(8, 1 << self.stages.bit_length() - 1),
            "HOLDS_COLUMNS": self._holds_columns,
            "SCALE_SPAN": self.scale_span,
            "COLUMNS_PER_SCALE": self.operands.columns_per_scale(self.tile[1], self.tile[1] // 4),
        }
        return structs(Pipeline=pipeline) | {"C": accumulator_struct(ACCUMULATORS, self.operands.accumulator)}

    def store_constants(self) -> Definitions:
        """A split tile would request its arguments for nothing."""
        spare = 0 if self.scheduler.leaves_partials or not self.epilogue.args else self.spare_registers
        return {**self.store.constants(), **self.store.lookahead(spare)}

    def macros(self) -> dict[str, str]:
        return self.instruction.macros(
            self.instruction_shape[1], (self._is_k_major(0), self._is_k_major(1)), self.a_in_registers
        )

    @property
    def k_alignment(self) -> int:
        """A tensor map's inner coordinate must be aligned too."""
        along_k = self.scheduler.cuts_k and (self.operands.a.k_major or self.operands.b.k_major)
        return max(super().k_alignment, WIDEST_ACCESS // self.operands.a.element.size * along_k)

    def map_fields(self) -> dict[str, Any]:
        boxed = sum(arg.is_full for arg in self.epilogue.args) if self.store.box_bytes else 0
        return {
            "a_maps": OPERAND_MAPS,
            "b_maps": (OPERAND_MAPS, self.operands.bs),
            "out_map": ("TensorMap", len(self.epilogue.outs)),
            "argument_maps": ("TensorMap", boxed),
        }

    def map_values(self, problem: Problem) -> dict[str, Any]:
        maps: dict[str, Any] = {"out_map": self.store.tensor_maps(problem)}
        if self.store.box_bytes:
            maps["argument_maps"] = self.store.argument_maps(problem)
        if self.scheduler.has_tensor_maps and problem.reads_operands and problem.k:
            if not problem.a.gather:
                maps["a_maps"] = self._operand_maps(0, problem.a.view, not self.scheduler.cuts_rows)
            maps["b_maps"] = [self._operand_maps(1, b.view, True) for b in problem.bs if not b.gather]
        return maps

    def _operand_maps(self, side: int, view: View, trimmed: bool) -> dict[str, TensorMap]:
        return operand_maps(view, self.shared_tile(side), self.cluster[1 - side], trimmed, self.operands.tf32)
