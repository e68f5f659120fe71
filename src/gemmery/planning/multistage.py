"""The kernels of the mma and simt mainloops: what they need, and which are worth trying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gemmery.arithmetic import round_up
from gemmery.epilogue.thread_map import WARP, ThreadMap, TileShape
from gemmery.errors import ConfigError
from gemmery.planning.config import Config, Triple
from gemmery.planning.instructions import MMA_INSTRUCTIONS, SIMT_LANES, Fragment, Instruction, simt_instruction
from gemmery.planning.kernel import MAX_REGISTERS, REGISTER_FILE, Kernel, legal, require
from gemmery.planning.shared_tile import SharedTile, ThreadCopy
from gemmery.planning.target import BLACKWELL, Target
from gemmery.planning.traits import Traits

MAX_WARPS = 32
MAX_RESIDENT_THREADS = 1024
"""Every architecture holds this many on a multiprocessor."""
WORKING_REGISTERS = 56
"""What a thread needs beside its sums and fragments."""
PLAIN_COPY_REGISTERS = 72
"""And for copies that go through registers."""
BLACKWELL_TURN_REGISTERS = 48
"""And on Blackwell, for simt copies that turn both operands."""
BLOCK_SCALE_REGISTERS = 32
"""And for two steps' block scales."""
STAGING_PADDING = 8

# (M, N of all Bs together, bytes of K), and the warps along (M, N, K).
MMA_TILES = (
    ((128, 256, 128), (2, 4, 1)),
    ((128, 128, 128), (2, 4, 1)),
    ((128, 128, 64), (2, 2, 1)),
    ((128, 64, 128), (2, 2, 1)),
    ((64, 128, 128), (2, 2, 1)),
    ((64, 64, 128), (2, 2, 1)),
    ((32, 64, 128), (2, 2, 1)),
    ((32, 32, 128), (2, 2, 1)),
    ((64, 32, 256), (2, 2, 2)),
    ((32, 32, 512), (1, 2, 4)),
    ((16, 64, 128), (1, 4, 1)),
    ((16, 32, 256), (1, 2, 2)),
    ((16, 32, 512), (1, 2, 4)),
)
SIMT_TILES = (
    ((128, 256, 64), (2, 4, 1)),
    ((128, 128, 32), (2, 2, 1)),
    ((128, 128, 64), (4, 2, 1)),
    ((128, 64, 64), (4, 1, 1)),
    ((64, 128, 64), (2, 2, 1)),
    ((64, 128, 32), (2, 2, 1)),
    ((64, 64, 64), (2, 2, 1)),
    ((32, 64, 128), (1, 1, 4)),
    ((32, 32, 64), (2, 1, 1)),
    ((32, 32, 128), (1, 1, 4)),
    ((16, 64, 128), (1, 1, 4)),
    ((8, 64, 128), (1, 2, 2)),
)
WARP_GRIDS = ((2, 2), (2, 4), (4, 2), (1, 4), (4, 1), (1, 2), (2, 1), (1, 1), (4, 4))


@dataclass(frozen=True)
class MultistageKernel(Kernel):
    instruction: Instruction

    def check(self) -> None:
        require(self.threads <= MAX_WARPS * WARP, f"a block has {MAX_WARPS} warps at most")
        require(
            all(t % w == 0 for t, w in zip(self.tile, self.warps, strict=True)),
            f"warps {self.warps} do not divide tile {self.tile}",
        )
        require(
            all(w % s == 0 for w, s in zip(self.warp_tile, self.instruction.span, strict=True)),
            f"a warp's tile, {self.warp_tile}, must be a multiple of {self.instruction.span} "
            f"for instruction {self.instruction.shape}",
        )
        require(
            self.sum_registers + WORKING_REGISTERS <= min(MAX_REGISTERS, REGISTER_FILE // self.threads),
            f"a warp's tile, {self.warp_tile}, needs {self.sum_registers} registers of sums in each thread, "
            "which is more than a block can hold: use a smaller tile",
        )
        require(
            not self.traits.promoted or self.instruction.accumulator is self.traits.sum,
            "promoted sums need a float32 accumulator",
        )
        _ = self.thread_map

    @property
    def is_simt(self) -> bool:
        return self.instruction.shape == (1, 1, 1)

    @property
    def config(self) -> Config:
        return Config(
            mainloop="simt" if self.is_simt else "mma",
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

    @property
    def sum_registers(self) -> int:
        sums = self.warp_tile[0] * self.warp_tile[1] * self.traits.products // WARP
        return sums * (1 + self.traits.promoted) * self.instruction.accumulator.size // 4

    @property
    def registers(self) -> int:
        """An estimate, which sets how many blocks the compiler must leave room for."""
        (m, n, _), (span_m, span_n, _) = self.warp_tile, self.instruction.span
        values = (
            m // span_m * self.instruction.a.values + n // span_n * self.traits.products * self.instruction.b.values
        )
        fragments = 2 * values * self.traits.a.element.size // 4
        copies = PLAIN_COPY_REGISTERS * (not self.copies_asynchronously)
        if self.target.arch >= BLACKWELL and self.is_simt and self.traits.a.k_major and self.traits.b.k_major:
            copies = max(copies, BLACKWELL_TURN_REGISTERS)
        return round_up(
            self.sum_registers
            + fragments
            + WORKING_REGISTERS
            + copies
            + BLOCK_SCALE_REGISTERS * self.traits.block_scaled,
            8,
        )

    @property
    def copies_asynchronously(self) -> bool:
        return all(self.thread_copy(operand).asynchronous for operand in (0, 1))

    @property
    def spare_registers(self) -> int:
        return min(MAX_REGISTERS, REGISTER_FILE // self.threads) - self.registers

    @cached_property
    def stages(self) -> int:
        by_registers = max(1, REGISTER_FILE // (self.threads * self.registers))
        room = self.target.shared_bytes // min(by_registers, 2) - 1024
        # Warps split K in thin tiles, which wait for memory and so need more copies in flight.
        useful = 2 if not self.copies_asynchronously else 4 if self.warps[2] == 1 else 6
        return self.wanted_stages or max(2, min(useful, room // self.stage_bytes))

    @cached_property
    def resident_blocks(self) -> int:
        by_registers = REGISTER_FILE // (self.threads * self.registers)
        return max(
            1,
            min(by_registers, self.target.blocks_that_fit(self.shared_bytes), MAX_RESIDENT_THREADS // self.threads, 16),
        )

    @property
    def shared_bytes(self) -> int:
        rows = self.warps[2] * self.traits.products * self.warps[0] * self.thread_map.shape.row
        return max(self.stages * self.stage_bytes, rows * (self.tile[1] + STAGING_PADDING) * self.traits.sum.size)

    @cached_property
    def thread_map(self) -> ThreadMap:
        """Each warp along M is a group of rows. A step takes the rows that a warp's lanes hold at once."""
        step_rows = 1 << self.instruction.c.element(31, 0)[0].bit_length()
        vector = min(max(out.vector for out in self.traits.outs), 32 // self.traits.sum.size)
        while True:
            try:
                return ThreadMap(
                    shape=TileShape(self.tile[1], step_rows, self.warps[0], 1, 1),
                    count=TileShape(1, self.warp_tile[0] // step_rows, 1, 1, 1),
                    threads=self.threads,
                    elements_per_access=vector,
                    element_bits=8 * self.traits.outs[0].dtype.size,
                )
            except ConfigError as error:
                require(vector > 1, f"no thread map stores tile {self.tile} with warps {self.warps}: {error}")
                vector //= 2

    def fragment(self, operand: int) -> Fragment:
        return (self.instruction.a, self.instruction.b)[operand]

    def uses_ldmatrix(self, operand: int) -> bool:
        """It gives four lanes one line of 16 bytes, and transposes only 16-bit elements."""
        load = (self.traits.a, self.traits.b)[operand]
        in_quads = self.fragment(operand).element(4, 0) == (1, 0) and not self.is_simt
        as_is = load.element is self.instruction.operand
        return in_quads and as_is and (load.element.size <= 2 or (load.element.size == 4 and load.k_major))

    def shared_tile(self, operand: int) -> SharedTile:
        load = (self.traits.a, self.traits.b)[operand]
        extents = self.tile[operand], self.tile[2], (1, self.traits.products)[operand]
        if self.is_simt:
            return SharedTile.padded(load.element, False, *extents)
        # A plain load of wide elements takes 32 bytes from each of four lines.
        unit = 32 if load.element.size >= 4 and not self.uses_ldmatrix(operand) else 16
        k_major = load.k_major or load.element.size == 1  # Bytes are turned once on the way in, not by every warp.
        return SharedTile.swizzled(load.element, k_major, *extents, unit)

    def thread_copy(self, operand: int) -> ThreadCopy:
        # simt measured faster with whole lines of its source, although their words then meet in banks.
        load, scatter = (self.traits.a, self.traits.b)[operand], 16 if self.is_simt else 8
        return ThreadCopy.of(load, self.shared_tile(operand), self.target.arch, scatter=scatter)


def _shapes(defaults: tuple[tuple[Triple, Triple], ...], traits: Traits, config: Config) -> list[tuple[Triple, Triple]]:
    require(
        config.cluster in (None, (1, 1)) and not (config.pingpong or config.prefetch),
        "only the wgmma mainloop has clusters, pingpong and prefetch",
    )
    shares = 1 << (traits.products - 1).bit_length()  # A power of two, so that a warp's tile stays whole.
    shapes = [((m, n // shares, k // traits.a.element.size), warps) for (m, n, k), warps in defaults]
    if config.tile:
        shapes = [(config.tile, (*warps, 1)) for warps in WARP_GRIDS]
    return list(dict.fromkeys((tile, config.warps or warps) for tile, warps in shapes))


def mma_candidates(traits: Traits, config: Config, target: Target) -> Sequence[Kernel]:
    element, sums = traits.a.element, config.accumulator or traits.sum.name
    known = [
        i for i in MMA_INSTRUCTIONS if (i.operand, i.accumulator.name) == (element, sums) and i.since <= target.arch
    ]
    require(known, f"{target.name} has no instruction that sums {element} in {sums}")
    instructions = [i for i in known if config.instruction in (None, i.shape)]
    require(
        instructions, f"its instructions for {element} on {target.name} are {', '.join(str(i.shape) for i in known)}"
    )

    def make(shape: tuple[Triple, Triple]) -> Kernel:
        """A smaller instruction may divide a tile that the first does not. In f64 it also saves registers."""
        kernels = legal(
            lambda each: MultistageKernel(traits, target, *shape, config.stages, (1, 1), each), instructions
        )
        return next((kernel for kernel in kernels if kernel.spare_registers >= 0 or element.size < 8), kernels[0])

    return legal(make, _shapes(MMA_TILES, traits, config))


def simt_candidates(traits: Traits, config: Config, target: Target) -> Sequence[Kernel]:
    require(config.instruction in (None, (1, 1, 1)), "its instruction is (1, 1, 1)")
    require(config.accumulator in (None, traits.sum.name), f"it sums {traits.a.source} in {traits.sum}")

    def make(shape: tuple[Triple, Triple]) -> Kernel:
        sides = (max(lanes, t // w) for t, w, lanes in zip(*shape, SIMT_LANES, strict=False))
        return MultistageKernel(traits, target, *shape, config.stages, (1, 1), simt_instruction(traits.sum, *sides))

    return legal(make, _shapes(SIMT_TILES, traits, config))
