"""A kernel, fully described. One KernelSpec is what is costed, compiled and explained."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms, TileCost
from gemmery.kernels.epilogue.base import Epilogue, Store
from gemmery.kernels.operands.loads import Operands
from gemmery.kernels.operands.shared_tile import BANK_ROW, SharedTile, ThreadCopy
from gemmery.kernels.schedulers.base import Scheduler
from gemmery.kernels.schedulers.order import DEFAULT_BAND
from gemmery.kernels.source import Definitions, Provided
from gemmery.kernels.target import HOPPER, Target
from gemmery.lazy import cached_property
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.problem import MAX_EXTENT, SCALE_BLOCK, Problem
from gemmery.problem.view import WIDEST_ACCESS

REGISTER_FILE = 65536
MAX_REGISTERS = 255
MAX_STAGES = 16
WARPGROUP = 128


@dataclass(frozen=True)
class Parts:
    """All of a kernel but its mainloop. Sizes, strides and addresses are not part of it."""

    operands: Operands
    scheduler: Scheduler
    epilogue: Epilogue
    target: Target


class Exchange(NamedTuple):
    """What the blocks of a cluster that splits K send each other."""

    teams: int
    """Of warps that the store needs together."""
    team_bytes: int
    landing_room: int
    """How much of a block's shared memory, from its start, they may overwrite."""


@dataclass(frozen=True, eq=False)
class KernelSpec(Parts, ABC):
    """Each mainloop has a subclass. A spec can be made that no GPU could run, and `refusal` then says why."""

    tile: Triple
    warps: Triple
    wanted_stages: int | None
    cluster: tuple[int, int]

    # Each is made once, among its candidates. Comparing their fields would slow every cache that they key.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def refusal(self) -> str | None:
        return next(self._faults(), None)

    def _faults(self) -> Iterator[str]:
        """Each check may rely on those before it. A mainloop makes its own first."""
        if self.stages > MAX_STAGES:
            yield f"stages may be {MAX_STAGES} at most"
        if self.shared_bytes > self.target.shared_bytes:
            yield (
                f"{self.stages} stages of this tile need {self.shared_bytes:,} bytes of shared memory, "
                f"and a block on {self.target.name} has {self.target.shared_bytes:,}"
            )
        if self.operands.promoted and SCALE_BLOCK % self.promoted_depth:
            yield f"accumulators are promoted every K step, so the tile's K must divide {SCALE_BLOCK}"
        if self.scheduler.splits_in_cluster and self.target.arch < HOPPER:
            yield f"clusters need sm_90, not {self.target.name}"
        if self.scheduler.splits_in_cluster and self.shared_bytes + WIDEST_ACCESS > self.target.shared_bytes:
            yield "its stages leave no room for the barrier of a cluster that splits K"

    @property
    def promoted_depth(self) -> int:
        """How much of K is summed under one block scale."""
        return self.tile[2]

    # ---- Resources

    @property
    @abstractmethod
    def config(self) -> Config:
        """The fields that describe this kernel, in its own orientation."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def stages(self) -> int: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def resident_blocks(self) -> int:
        """How many blocks a multiprocessor runs at once."""

    @property
    @abstractmethod
    def accumulator_registers(self) -> int: ...

    @property
    @abstractmethod
    def spare_registers(self) -> int:
        """An estimate, with the scheduler's taken off. Below 0 the compiler is likely to spill."""

    @property
    @abstractmethod
    def store(self) -> Store:
        """The one that suits the layout of its accumulators."""

    @property
    @abstractmethod
    def exchange(self) -> Exchange: ...

    @abstractmethod
    def shared_tile(self, side: int) -> SharedTile:
        """Of A (0) or of the Bs (1)."""

    def thread_copy(self, side: int) -> ThreadCopy:
        return ThreadCopy.of(self.operands[side], self.shared_tile(side), self.target.arch)

    @cached_property
    def tile_bytes(self) -> tuple[int, int]:
        a, b = (round_up(self.shared_tile(side).bytes, BANK_ROW) for side in (0, 1))
        return a, b

    @cached_property
    def stage_bytes(self) -> int:
        return sum(self.tile_bytes)

    @property
    def order_of_additions(self) -> tuple[Any, ...]:
        """Kernels of one mainloop give equal bits if they agree in this."""
        if self.epilogue.sink.orders_additions:
            return self.warps, self.tile
        return self.warps[2], self.tile[2] if self.operands.promoted or self.warps[2] > 1 else 0

    # ---- Launching

    @property
    def is_persistent(self) -> bool:
        """Whether a block gains from staying for many work items."""
        return False

    @property
    def teams(self) -> int:
        """How many work items a block takes side by side."""
        return 1

    def spreading_bytes(self, blocks: int) -> int:
        """The shared memory that limits a multiprocessor to so many. Early blocks would crowd onto the first ones."""
        return self.target.bytes_that_admit(blocks)

    @property
    def prefetch_bytes(self) -> int:
        """What a block may ask for of B between its start and the previous kernel's end."""
        return 0

    def prefetch(self, rows: int, wanted: int | None) -> int | None:
        """The Config's field, for a product of so many rows. None where it does not apply.

        It pays where each tile of B has few readers. Where it has many, their requests only delay the real ones.
        """
        if not (self.prefetch_bytes and self.scheduler.knows_first_tile):
            return None
        few_readers = rows <= self.cluster_tile[0]
        return few_readers * (self.prefetch_bytes // self.tile_bytes[1]) if wanted is None else min(wanted, MAX_EXTENT)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1]

    @property
    def band(self) -> int:
        """Tall enough that the tiles which run together form a square, and so share the most."""
        tall = self.tile[0] * self.cluster[0] >= self.tile[1] * self.cluster[1]
        return DEFAULT_BAND if tall else 2 * DEFAULT_BAND

    def band_for(self, m: int) -> int:
        """A few rows of wide tiles join the band above. As a band of their own they measured 10% slower in all."""
        down = ceil_div(m, self.cluster_tile[0])
        joins = self.scheduler.knows_first_tile and DEFAULT_BAND < self.band < down <= 3 * self.band // 2
        return down if joins else self.band

    @property
    def resident_clusters(self) -> int:
        """Or teams, where a block has several."""
        return max(1, self.target.sms_for(self.cluster_size) * self.resident_blocks // self.cluster_size) * self.teams

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """The clusters' tiles down and across one matrix."""
        down, across = self.scheduler.tiling.grid(m, n, *self.cluster_tile)
        return int(down), int(across)

    def tiles(self, m: int, n: int) -> int:
        down, across = self.grid(m, n)
        return down * across

    # ---- Cost

    def tile_features(self) -> dict[str, float]:
        """What the parts' estimates read, but for the cluster. A mainloop adds its own."""
        return {
            **dict(zip(("m", "n", "k"), self.tile, strict=True)),
            **dict(zip(("a_bytes", "b_bytes"), self.tile_bytes, strict=True)),
            "stages": self.stages,
            "resident": self.resident_blocks,
            "boxed": False,
            **self.store.features(),
            **(self.exchange._asdict() if self.scheduler.splits_in_cluster else {}),
        }

    def cluster_features(self) -> dict[str, float]:
        m, n = self.cluster
        return {"cluster_m": m, "cluster_n": n, "clusters": self.resident_clusters, "band": self.band}

    def copy_accesses(self, sides: Iterable[int] = (0, 1)) -> float:
        """A warpgroup's accesses in one K step. Those that go through registers count four times."""
        total = 0.0
        for side in sides:
            tile, copy = self.shared_tile(side), self.thread_copy(side)
            accesses = tile.extent * tile.parts * tile.depth / copy.vector / WARPGROUP
            total += accesses * (1 if copy.asynchronous else 4) * max(1, 4 / copy.lanes)
        return total

    def start_terms(self, kernels: Features, shape: Shape, constants: Constants) -> Terms:
        """What passes before the first K step."""
        own, unprefetched = constants.call, shape.m[..., :1] > kernels.m * kernels.cluster_m
        return {
            "launch": own.launch + own.cluster_launch * np.log2(kernels.cluster_m * kernels.cluster_n),
            "first stage": own.fill * (kernels.a_bytes + kernels.b_bytes) + own.unprefetched * unprefetched,
        }

    @abstractmethod
    def tile_cost(self, kernels: Features, situation: Situation, constants: Constants) -> TileCost:
        """Of any kernels with this one's mainloop and parts."""

    # ---- Source

    @property
    @abstractmethod
    def header(self) -> str:
        """The one that holds the kernel's function."""

    @abstractmethod
    def provided(self) -> Provided:
        """`Pipeline`, `C`, and whatever else the mainloop's headers include."""

    @abstractmethod
    def macros(self) -> dict[str, str]:
        """The spelling of its tensor-core instruction."""

    def store_constants(self) -> Definitions:
        return self.store.constants()

    def operand_members(self, side: int) -> tuple[Definitions, tuple[str, ...]]:
        """Constants and methods to add to the struct `A` (0) or `B` (1)."""
        return {}, ()

    @property
    def k_alignment(self) -> int:
        """Where K starts anywhere, all steps but the first start on a multiple of this, so none straddles a scale."""
        return self.tile[2] if self.scheduler.cuts_k and self.operands.block_scaled else 1

    def map_fields(self) -> dict[str, Any]:
        """Its own fields of `Params`, such as tensor maps."""
        return {}

    def map_values(self, problem: Problem) -> dict[str, Any]:
        return {}
