"""What the kernels of the mma and simt mainloops share: limits, resources, constants and cost."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features, Situation, TileCost, soft_max
from gemmery.kernels.epilogue.quad_store import QuadStore
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.epilogue.thread_map_store import ThreadMapStore
from gemmery.kernels.layouts import Fragment, accumulator_struct
from gemmery.kernels.mainloops.base import REUSE_THAT_REPAYS, Mainloop, is_changed
from gemmery.kernels.mainloops.warp_instructions import Instruction
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.kernels.source import Definitions, Provided, include, structs
from gemmery.kernels.spec import MAX_REGISTERS, REGISTER_FILE, Exchange, KernelSpec, Parts
from gemmery.lazy import cached_property
from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import F32, F64, DType
from gemmery.problem.problem import Operand
from gemmery.problem.view import WIDEST_ACCESS

MAX_WARPS = 32
MAX_RESIDENT_THREADS = 1024
"""Every architecture holds this many on a multiprocessor."""
WORKING_REGISTERS = 56
"""What a thread needs beside its accumulators and fragments."""
PLAIN_COPY_REGISTERS = 72
"""And for copies that go through registers."""
BLOCK_SCALE_REGISTERS = 32
"""And for two steps' block scales."""
WARP_GRIDS = ((2, 2), (2, 4), (4, 2), (1, 4), (4, 1), (1, 2), (2, 1), (1, 1), (4, 4))


class Multistage(Mainloop):
    tiles: ClassVar[Sequence[tuple[Triple, Triple]]]
    """Each (M, N of all Bs together, bytes of K), with its warps along (M, N, K)."""
    f32_tiles: ClassVar[Sequence[tuple[Triple, Triple]]] = ()
    """Further ones, for that type alone."""

    def needs_packing(self, operands: Sequence[Operand], element: DType, inner: int, reuse: int) -> bool:
        transposed = element.size == 1 and operands[0].view.inner_axis != inner
        return (is_changed(operands[0], element) or transposed) and reuse >= REUSE_THAT_REPAYS

    def shapes(self, parts: Parts, config: Config) -> list[tuple[Triple, Triple]] | str:
        """Tiles, each with its warps."""
        if config.cluster not in (None, (1, 1)) or config.pingpong or config.prefetch:
            return "only the wgmma mainloop has clusters, pingpong and prefetch"
        shares = 1 << (parts.operands.bs - 1).bit_length()  # A power of two, so that a warp's tile stays whole.
        element = parts.operands.a.element
        tiles = (*self.tiles, *(self.f32_tiles if element is F32 else ()))
        shapes = [((m, n // shares, k // element.size), warps) for (m, n, k), warps in tiles]
        if config.tile:
            shapes = [(config.tile, (*warps, 1)) for warps in WARP_GRIDS]
        return list(dict.fromkeys((tile, config.warps or warps) for tile, warps in shapes))


@dataclass(frozen=True, eq=False)
class MultistageSpec(KernelSpec):
    instruction: Instruction

    name: ClassVar[str]
    """Of the mainloop, and of the header with its `multiply`."""
    header = "mainloops/multistage/kernel.cuh"

    def _faults(self) -> Iterator[str]:
        if self.threads > MAX_WARPS * WARP:
            yield f"a block has {MAX_WARPS} warps at most"
        if any(t % w for t, w in zip(self.tile, self.warps, strict=True)):
            yield f"warps {self.warps} do not divide tile {self.tile}"
        if any(w % s for w, s in zip(self.warp_tile, self.instruction.span, strict=True)):
            yield (
                f"a warp's tile, {self.warp_tile}, must be a multiple of {self.instruction.span} "
                f"for instruction {self.instruction.shape}"
            )
        if self.accumulator_registers + WORKING_REGISTERS > self._register_limit:
            yield (
                f"a warp's tile, {self.warp_tile}, needs {self.accumulator_registers} registers of accumulators in "
                "each thread, which is more than a block can hold: use a smaller tile"
            )
        adds_parts = self.operands.promoted or self.scheduler.splits_in_cluster
        if adds_parts and self.instruction.accumulator.size < self.operands.accumulator.size:
            yield "promotion, and a cluster that splits K, need a float32 accumulator"
        if isinstance(self._store, str):
            yield self._store
        yield from super()._faults()

    @property
    def config(self) -> Config:
        return Config(
            mainloop=self.name,
            tile=self.tile,
            warps=self.warps,
            instruction=self.instruction.shape,
            stages=self.stages,
            accumulator=self.instruction.accumulator,
        )

    @property
    def warp_tile(self) -> Triple:
        m, n, k = (t // w for t, w in zip(self.tile, self.warps, strict=True))
        return m, n, k

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.warps)

    def fragment(self, side: int) -> Fragment:
        return (self.instruction.a, self.instruction.b)[side]

    @abstractmethod
    def register_type(self) -> str:
        """Of A's and B's fragments."""

    def uses_ldmatrix(self, side: int) -> bool:
        return False

    @cached_property
    def copies_asynchronously(self) -> bool:
        return all(self.thread_copy(side).asynchronous for side in (0, 1))

    # ---- Registers

    @property
    def _register_limit(self) -> int:
        return min(MAX_REGISTERS, REGISTER_FILE // self.threads)

    @property
    def accumulator_registers(self) -> int:
        count = self.warp_tile[0] * self.warp_tile[1] * self.operands.bs // WARP
        return count * (1 + self.operands.promoted) * self.instruction.accumulator.size // 4

    @property
    def copy_registers(self) -> int:
        return PLAIN_COPY_REGISTERS * (not self.copies_asynchronously)

    @cached_property
    def registers(self) -> int:
        """An estimate, which sets how many blocks the compiler must leave room for."""
        (m, n, _), (span_m, span_n, _) = self.warp_tile, self.instruction.span
        values = m // span_m * self.instruction.a.values + n // span_n * self.operands.bs * self.instruction.b.values
        fragments = values * (self.operands.a.element.size + self.instruction.operand.size) // 4
        scales = BLOCK_SCALE_REGISTERS * self.operands.block_scaled
        return round_up(self.accumulator_registers + fragments + WORKING_REGISTERS + self.copy_registers + scales, 8)

    @property
    def squeezed_registers(self) -> int:
        """How many fewer than the estimate will do, where that makes room for another block."""
        return 0

    @property
    def spare_registers(self) -> int:
        return self._register_limit - self.registers - self.scheduler.registers

    # ---- Shared memory

    @property
    def useful_stages(self) -> int:
        """Warps split K in thin tiles, which wait for memory and so need more copies in flight."""
        return 2 if not self.copies_asynchronously else 4 if self.warps[2] == 1 else 6

    @cached_property
    def stages(self) -> int:
        by_registers = max(1, REGISTER_FILE // (self.threads * self.registers))
        room = self.target.shared_bytes // min(by_registers, 2) - 1024
        return self.wanted_stages or max(2, min(self.useful_stages, room // self.stage_bytes))

    @cached_property
    def resident_blocks(self) -> int:
        by_registers = REGISTER_FILE // (self.threads * (self.registers - self.squeezed_registers))
        by_memory = self.target.blocks_that_fit(self.shared_bytes)
        return max(1, min(by_registers, by_memory, MAX_RESIDENT_THREADS // self.threads, 16))

    @cached_property
    def _store(self) -> QuadStore | ThreadMapStore | str:
        in_quads = self.instruction.operand is self.operands.accumulator is F64 and self.instruction.shape[2] > 1
        if in_quads and (store := QuadStore.of(self.epilogue, self.warp_tile, self.warps)):
            return store
        return ThreadMapStore.of(
            self.epilogue, self.instruction.c, self.operands.accumulator.size, self.tile, self.warps
        )

    @property
    def store(self) -> QuadStore | ThreadMapStore:
        assert not isinstance(self._store, str)
        return self._store

    @property
    def shared_bytes(self) -> int:
        """The store's buffer lies over the stages."""
        return max(
            self.stages * self.stage_bytes, self.store.elements * self.operands.bs * self.operands.accumulator.size
        )

    @property
    def exchange(self) -> Exchange:
        each = self.warp_tile[0] * self.warp_tile[1] * self.operands.bs // WARP * self.instruction.accumulator.size
        return Exchange(1, self.threads * round_up(each, WIDEST_ACCESS), self.target.shared_bytes - WIDEST_ACCESS)

    # ---- Cost

    def tile_features(self) -> dict[str, float]:
        operands, (warp_m, warp_n, warp_k) = self.operands, self.warp_tile
        size, warps = self.instruction.operand.size, self.threads // WARP
        fragments = warps * (warp_m + warp_n * operands.bs) * warp_k
        return super().tile_features() | {
            "crowds": True,
            "warps": warps,
            "size": size,
            "depth": self.instruction.shape[2],
            "math": math.prod(self.tile) * operands.bs * size,
            "fragment_bytes": fragments * operands.a.element.size,
            "rounded": fragments * operands.tf32,
            "doubled": fragments * (size > operands.a.element.size),
            "widened": (operands.b.element is not operands.a.element) * warps * warp_n * warp_k * operands.bs,
            "copies": self.copy_accesses(),
            "synchronous": not self.copies_asynchronously,
        }

    @abstractmethod
    def math_cost(self, kernels: Features, constants: Constants) -> tuple[Any, Any]:
        """For one K step: the cycles to issue the math, and the bytes that the fragments' reads count as."""

    def tile_cost(self, kernels: Features, situation: Situation, constants: Constants) -> TileCost:
        """The multiprocessor's time for one block, where the blocks that share it hide each other's waits."""
        own, shape = constants.multistage, situation.shape
        each = np.ceil(situation.items * kernels.resident / kernels.clusters)
        sharing = np.minimum(kernels.resident, each)
        # Blocks that start together end together, so a last short round crowds onto some multiprocessors.
        crowding = 1 + own.last_round * (np.ceil(each / sharing) * sharing / each - 1)
        issue, reads = self.math_cost(kernels, constants)
        issue, stage = issue + own.access * kernels.copies, kernels.a_bytes + kernels.b_bytes
        terms = {
            "issue": issue,
            "too few warps": issue * getattr(constants, self.name).warps_that_saturate / (kernels.warps * sharing),
            "shared memory": (reads + stage) / BANK_ROW,
            "loads": stage / own.feed_rate,
            "latency": own.latency / (kernels.stages - 1) / sharing,
        }
        step = (own.step + own.synchronous_step * kernels.synchronous) / sharing + soft_max(
            own.overlap, *terms.values()
        )
        elements = np.minimum(kernels.m, shape.m) * kernels.n
        storing = ThreadMapStore.terms(kernels, elements, constants) | self.epilogue.terms(kernels, elements, constants)
        unhidden = own.start * kernels.warps + QuadStore.unhidden(kernels, elements, constants)
        stored = sum(storing.values()) / sharing + unhidden
        step, stored = step * crowding, stored * crowding
        return TileCost(step, terms, stored, np.ceil(shape.k / kernels.k) * step + stored, np.zeros(1))

    # ---- Source

    def provided(self) -> Provided:
        layout, warp_n = self.instruction.c, self.warp_tile[1]
        columns = len({layout.element(0, value)[1] for value in range(layout.values)}) * warp_n // layout.extent[1]
        pipeline: Definitions = {
            "STAGES": self.stages,
            "STAGE_BYTES": self.stage_bytes,
            **dict(zip(("WARPS_M", "WARPS_N", "WARPS_K"), self.warps, strict=True)),
            "INSTRUCTION_K": self.instruction.span[2],
            "COLUMNS_PER_SCALE": self.operands.columns_per_scale(warp_n, columns),
        }
        return structs(Pipeline=pipeline) | {
            "C": accumulator_struct(layout, self.instruction.accumulator),
            "Multiply": include(f"mainloops/multistage/{self.name}.cuh"),
            "StoreTile": include(self.store.header),
        }

    def operand_members(self, side: int) -> tuple[Definitions, tuple[str, ...]]:
        """What fragments.cuh needs."""
        fragment, tile = self.fragment(side), self.shared_tile(side)
        definitions: Definitions = {
            "Fragment": f"Vector<{self.register_type()}, {fragment.registers(self.operands.a.element)}>",
            "VALUES": fragment.values,
            "SPAN": fragment.extent[0],
            "TILES": self.warp_tile[side] // fragment.extent[0],
            "RUN": math.gcd(fragment.run(tile.k_major), WIDEST_ACCESS // tile.element.size),
            "LDMATRIX": self.uses_ldmatrix(side),
        }
        return definitions, (fragment.coordinate("mn", 0), fragment.coordinate("k", 1))
