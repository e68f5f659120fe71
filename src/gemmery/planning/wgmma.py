"""The kernels of the wgmma mainloop: what they need, and which are worth trying."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gemmery.planning.config import Config, Triple
from gemmery.planning.kernel import MAX_REGISTERS, MAX_STAGES, REGISTER_FILE, Kernel, legal, require
from gemmery.planning.shared_tile import BANK_ROW, SharedTile, ThreadCopy
from gemmery.planning.target import Target
from gemmery.planning.traits import Traits
from gemmery.problem.view import WIDEST_ACCESS

WARPGROUP = 128
BLOCK_ROWS = 64
MAX_WIDTH = 256
MAX_CLUSTER = 8
BARRIER_BYTES = 8 * (2 * MAX_STAGES + 2)
FEW_STAGES = 4
PLENTY_OF_STAGES = 6
ROOM_BYTES = 2048
"""The shared memory that the system takes for two blocks that need none."""
WORKING_REGISTERS = 32
"""What a math thread needs beside its sums."""


class Tile(NamedTuple):
    m: int
    width: int
    """The N of all Bs together."""
    groups: int
    """The math warpgroups."""
    pingpong: bool = False
    lines: int = 1
    """Of 128 bytes, along K."""


# Widths between the powers of two fill the last wave. Narrow tiles take longer steps, since a step has a fixed cost.
TILES = (
    *(Tile(128, n, 2) for n in (256, 224, 208, 192, 176, 160, 144, 128, 112, 104, 96, 80, 64)),
    *(Tile(256, n, 2) for n in (192, 160, 128, 112)),
    *(Tile(192, n, 3) for n in (192, 160)),
    *(Tile(64, n, 1) for n in (256, 192, 160, 128, 112, 96, 80, 64, 48, 32, 16)),
    *(Tile(64, n, 1, lines=2) for n in (112, 96, 64, 48, 32, 16)),
    *(Tile(128, n, 2, pingpong=True) for n in (208, 192, 176, 160, 128)),
    *(Tile(64, n, 2, pingpong=True) for n in (256, 64)),
)
CLUSTERS = ((1, 1), (2, 1), (1, 2), (4, 1))


@dataclass(frozen=True)
class WgmmaKernel(Kernel):
    pingpong: bool

    def check(self) -> None:
        (m, n, k), traits = self.tile, self.traits
        depth = BANK_ROW // traits.a.element.size
        require(
            k % depth == 0 and k <= 256, f"the tile's K must be a multiple of {depth} for {traits.a.element}, up to 256"
        )
        require(
            self.warps in ((4, 1, 1), (8, 1, 1), (12, 1, 1)),
            "math warps come in one to three groups of 4, along the rows: (4,1,1), (8,1,1) or (12,1,1)",
        )
        require(not self.pingpong or self.groups == 2, "pingpong needs two warpgroups: warps=(8,1,1)")
        rows = BLOCK_ROWS * self.tile_groups
        require(m % rows == 0 and m <= 256, f"the tile's M must be a multiple of {rows} with these warps, up to 256")
        step = 16 if traits.sum.name == "int32" and self.width > 24 else 8
        require(
            n % step == 0 and self.width <= MAX_WIDTH,
            f"the tile's N must be a multiple of {step}, up to {MAX_WIDTH // traits.products}",
        )
        require(
            traits.products == 1 or self.shared_tile(1).k_major or n % 64 == 0,
            "several row-major Bs need a tile's N that is a multiple of 64",
        )
        require(
            self.sum_registers + WORKING_REGISTERS <= (self.registers[1] or MAX_REGISTERS),
            f"a {m}x{n} tile needs {self.sum_registers} registers of sums in each thread, "
            "which is more than a block can hold: use a smaller tile, and a cluster to span more",
        )
        require(
            self.width // 2 + WORKING_REGISTERS <= REGISTER_FILE // self.threads,
            "one instruction's sums must fit a thread's registers at launch: use fewer warps, or a narrower tile",
        )
        self._check_cluster()

    def _check_cluster(self) -> None:
        require(self.cluster_size <= MAX_CLUSTER, f"a cluster has {MAX_CLUSTER} blocks at most")
        for operand, sharers in enumerate(reversed(self.cluster)):
            lines = self.tile[operand if self._is_k_major(operand) else 2]
            require(
                lines % (8 * sharers) == 0,
                f"{sharers} blocks cannot each load a multiple of 8 of the {lines} lines that they share",
            )

    def in_cluster(self, cluster: tuple[int, int]) -> WgmmaKernel:
        """Far quicker than making it anew, which a first call would do hundreds of times."""
        kernel = object.__new__(WgmmaKernel)
        vars(kernel).update(vars(self), cluster=cluster, spare_registers=self.spare_registers)
        kernel._check_cluster()
        return kernel

    @property
    def config(self) -> Config:
        return Config(
            mainloop="wgmma",
            tile=self.tile,
            warps=self.warps,
            instruction=self.instruction,
            stages=self.stages,
            cluster=self.cluster,
            pingpong=self.pingpong,
        )

    @property
    def groups(self) -> int:
        return self.warps[0] // 4

    @property
    def tile_groups(self) -> int:
        """The warpgroups that work on one tile."""
        return 1 if self.pingpong else self.groups

    @property
    def m_blocks(self) -> int:
        return self.tile[0] // (BLOCK_ROWS * self.tile_groups)

    @property
    def width(self) -> int:
        return self.tile[1] * self.traits.products

    @property
    def instruction(self) -> Triple:
        return BLOCK_ROWS, self.width, 32 // self.traits.a.element.size

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.groups)

    @property
    def thread_loads(self) -> bool:
        return not self.traits.mapped_operands or self.traits.scheduler == "sliced"

    @property
    def tma_stores(self) -> bool:
        """A box must start on 16 bytes."""
        aligned = all(self.tile[1] * out.dtype.size % WIDEST_ACCESS == 0 for out in self.traits.outs)
        return self.traits.turned_outs or (self.traits.mapped_outs and aligned)

    @property
    def can_prefetch(self) -> bool:
        """Other schedulers must read memory to find their first tile."""
        return self.traits.scheduler in ("dense", "split")

    @property
    def a_in_registers(self) -> bool:
        return self.traits.a.element.size == 4 and not self.traits.a.k_major

    @property
    def sum_registers(self) -> int:
        return (self.m_blocks + self.traits.promoted) * self.width // 2

    @cached_property
    def leaves_room(self) -> bool:
        """Whether the reduction's blocks fit beside this one. They can then start early, which saves a microsecond."""
        has_registers = self.groups == 1 or (self.groups == 2 and self.sum_registers <= 64 and not self.traits.args)
        return has_registers and self.shared_bytes + ROOM_BYTES <= self.target.shared_bytes

    @property
    def registers(self) -> tuple[int, int]:
        """For each load thread and each math thread, or zeros where nobody needs to give any up."""
        if self.groups == 1 or (self.traits.scheduler == "split" and self.leaves_room):
            return 0, 0
        if self.groups == 3:
            return (80, 144) if self.thread_loads else (32, 160)
        if self.thread_loads:
            return 104, 200
        return (24, 240) if self.sum_registers > 192 else (40, 232)

    @cached_property
    def spare_registers(self) -> int:
        """The mainloop holds scales. The epilogue holds a piece of full arguments, further outputs and wide sums."""
        sizes = [arg.dtype.size for arg in self.traits.args if arg.is_full]
        pieces = self.piece * (sum(sizes) + self.traits.epilogue_types.results.size - self.traits.sum.size) // 8
        pieces += self.piece // 2 * (len(self.traits.outs) - 1)
        scales = self.traits.block_scaled * (2 * self.m_blocks + self.width // max(4, self.scale_span))
        fragments = self.a_in_registers * self.m_blocks * self.tile[2] // 2
        needed = max(self.sum_registers + scales + fragments, self.m_blocks * self.width // 2 + pieces)
        return (self.registers[1] or MAX_REGISTERS) - WORKING_REGISTERS - needed

    @property
    def piece(self) -> int:
        """The columns that a warp stages at a time."""
        return min(64, self.buffer_bytes // 16 // max(out.dtype.size for out in self.traits.outs))

    @property
    def buffer_bytes(self) -> int:
        """A math warp stages its results in buffers of 16 lines. Short lines make room for block scales."""
        return 16 * BANK_ROW // (2 if self.traits.block_scaled else 1)

    @property
    def buffers(self) -> int:
        """Of each math warp. With two, it fills one while the other is stored."""
        return 2 if self.stages <= self._stages_beside(2) else 1

    @property
    def staging_bytes(self) -> int:
        return self.warps[0] * self.buffers * self.buffer_bytes

    @property
    def scale_span(self) -> int:
        """How many columns are sure to share one of B's block scales."""
        return math.gcd(self.tile[1], self.traits.b.grain)

    @property
    def scale_bytes(self) -> int:
        """Of one stage."""
        return self.traits.block_scaled * 4 * (self.tile[0] + self.width // self.scale_span)

    def _stages_beside(self, buffers: int, room: int = 0) -> int:
        taken = self.warps[0] * buffers * self.buffer_bytes + BARRIER_BYTES + room
        return (self.target.shared_bytes - taken) // (self.stage_bytes + self.scale_bytes)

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
        return self.stages * (self.stage_bytes + self.scale_bytes) + self.staging_bytes + BARRIER_BYTES

    @property
    def resident_blocks(self) -> int:
        return 1

    def _is_k_major(self, operand: int) -> bool:
        """wgmma transposes only 16-bit types. A tf32 A can be turned on its way through registers."""
        load = (self.traits.a, self.traits.b)[operand]
        return load.k_major or not (load.element.size == 2 or (load.element.size == 4 and operand == 0))

    def shared_tile(self, operand: int) -> SharedTile:
        element, parts = (self.traits.a, self.traits.b)[operand].element, (1, self.traits.products)[operand]
        return SharedTile(element, self._is_k_major(operand), self.tile[operand], self.tile[2], parts)

    def thread_copy(self, operand: int) -> ThreadCopy:
        load = (self.traits.a, self.traits.b)[operand]
        load = load if self.thread_loads else replace(load, vector=1)  # Unused, and it must not cost a compile.
        return ThreadCopy.of(load, self.shared_tile(operand), self.target.arch, self.traits.tf32)


def candidates(traits: Traits, config: Config, target: Target) -> Sequence[Kernel]:
    require(config.accumulator in (None, traits.sum.name), f"it sums {traits.a.source} in {traits.sum}")
    depth = BANK_ROW // traits.a.element.size
    shapes: list[tuple[Triple, int, bool]]
    if config.tile:
        shapes = [
            (config.tile, groups, pingpong) for groups, pingpong in ((2, False), (1, False), (3, False), (2, True))
        ]
    elif config.instruction or config.warps == (12, 1, 1):
        widths = [config.instruction[1]] if config.instruction else [192, 128, 64]
        rows = ((128, 2, False), (64, 1, False), (192, 3, False), (64, 2, True))
        shapes = [
            ((m, width // traits.products, depth), groups, pingpong) for m, groups, pingpong in rows for width in widths
        ]
    else:
        shapes = [((t.m, t.width // traits.products, t.lines * depth), t.groups, t.pingpong) for t in TILES]
    # Prefer the shapes that already agree with the Config, so that a refusal is about one of those.
    shapes = [
        s for s in shapes if config.warps in (None, (4 * s[1], 1, 1)) and config.pingpong in (None, s[2])
    ] or shapes
    # Only the copy engine multicasts. Ragged rows measured slower in clusters of either direction.
    shares = traits.mapped_operands and traits.scheduler != "ragged_rows"
    clusters = [(config.cluster[0], config.cluster[1])] if config.cluster else CLUSTERS if shares else CLUSTERS[:1]

    def make(shape: tuple[Triple, int, bool]) -> WgmmaKernel:
        tile, groups, pingpong = shape
        pingpong = pingpong if config.pingpong is None else config.pingpong
        kernel = WgmmaKernel(traits, target, tile, config.warps or (4 * groups, 1, 1), config.stages, (1, 1), pingpong)
        require(
            config.instruction in (None, kernel.instruction), f"its instruction for this tile is {kernel.instruction}"
        )
        return kernel

    kernels = legal(make, shapes)
    if traits.scheduler == "ragged_rows":
        # Each group's B comes from memory, and three stages measured too few for that.
        kernels = [kernel for kernel in kernels if kernel.stages > 3] or kernels
    return legal(lambda pair: pair[0].in_cluster(pair[1]), itertools.product(kernels, clusters))
