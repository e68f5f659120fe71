"""What a scheduler's Python must supply. work.cuh has the contract of its device code."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from gemmery.kernels.config import Config
from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.parameters import packed_grid, problem_values
from gemmery.kernels.schedulers.cut import Cut
from gemmery.kernels.schedulers.rectangular import Tiling
from gemmery.kernels.source import Definitions
from gemmery.problem.group import Columns
from gemmery.problem.problem import Problem

if TYPE_CHECKING:
    from gemmery.kernels.spec import KernelSpec


class Assignment(NamedTuple):
    """What one launch must compute."""

    problem: Problem
    config: Config
    """The run-time fields, all settled."""
    promote_from: int = 0
    """Before this K, products are so small that they need no promotion."""
    members: Columns | None = None
    """In a group: those of this launch."""


class Work(NamedTuple):
    """A scheduler's share of a launch."""

    values: dict[str, Any]
    """Of `Params`."""
    items: int
    """At most so many, for all clusters together."""
    waves: int | None = None
    """How many waves of blocks should share the items. None gives each item a block, which the hardware balances."""
    then: Launch | None = None
    parts: int = 1
    """How many blocks, as one cluster, share each item's K."""
    shared_bytes: int = 0
    """What it needs of a block's shared memory, if that may be more than the kernel's."""


@dataclass(frozen=True)
class Scheduler(ABC):
    """Other parts read the capabilities below, and never the name."""

    tiling: Tiling

    name: ClassVar[str]
    """Of its header too."""
    fields: ClassVar[Mapping[str, Any]] = {}
    """What it adds to `Params`."""
    options: ClassVar[frozenset[str]] = frozenset()
    """Which of prefetch, split_k, scheduler and sort_by_k it obeys."""
    registers: ClassVar[int] = 0
    """What it takes beyond the simplest scheduler."""
    cuts_rows: ClassVar[bool] = False
    """Whether a tile may start at any row, and end before the matrix does."""
    cuts_k: ClassVar[bool] = False
    """Whether K starts and ends anywhere."""
    has_tensor_maps: ClassVar[bool] = True
    """False where the problems are too many for each to have its own."""
    knows_first_tile: ClassVar[bool] = False
    """Whether it finds that tile without reading memory, and so before the previous kernel ends."""
    needs_whole_warps: ClassVar[bool] = False
    """Whether a warp's lanes search for each item together."""
    leaves_partials: ClassVar[bool] = False
    """Whether it splits tiles along K, for a reduction that follows."""
    splits_in_cluster: ClassVar[bool] = False
    """Whether a cluster takes one item, whose K its blocks share."""
    wrapper: ClassVar[str] = "schedulers/alone.cuh"
    """The header that makes `Scheduler` and `combine` of its own."""

    @property
    def splits_k(self) -> bool:
        return self.leaves_partials or self.splits_in_cluster

    def constants(self) -> Definitions:
        return {
            "CUTS_ROWS": self.cuts_rows,
            "KNOWS_FIRST_TILE": self.knows_first_tile,
            "LEAVES_PARTIALS": self.leaves_partials,
            "SPLITS_IN_CLUSTER": self.splits_in_cluster,
        }

    def estimated_grid(self, kernels: Features, shape: Shape) -> tuple[Any, Any]:
        return self.tiling.grid(shape.m, shape.n, kernels.m * kernels.cluster_m, kernels.n * kernels.cluster_n)

    def cuts(self, kernels: Features, tiles: Any, steps: Any, wanted: int | None) -> tuple[Any, Any]:
        """The counts of parts of K that are worth estimating, along the second axis, and which are allowed."""
        return np.ones_like(tiles), True

    def cut(self, tiles: Any, steps: Any, clusters: Any, parts: Any) -> Cut:
        return Cut.of(tiles, steps, clusters, parts)

    def seen_by_blocks(self, kernels: Features, shape: Shape, cut: Cut) -> Shape:
        """The products that its work items amount to, but for any that `cut` splits."""
        return shape

    def terms(self, kernels: Features, situation: Situation, cut: Cut, constants: Constants) -> Terms:
        """What it adds to a call."""
        return {}

    def settle(self, spec: KernelSpec, members: Columns | None, asked: Config) -> dict[str, Any]:
        """Values for those fields of a Config that only it knows."""
        return {}

    @abstractmethod
    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        """It may reserve workspace, and add launches that must come first."""


def batch_work(spec: KernelSpec, assignment: Assignment, batch: Sequence[int]) -> Work:
    """The tiles of a batch of equal matrices."""
    problem, config = assignment.problem, assignment.config
    assert config.band
    down, across = spec.grid(problem.m, problem.n)
    values = {
        "problem": problem_values(problem),
        "grid": packed_grid(down, across, config.band, tuple(batch), spec.operands.batch_rank),
        "promote_from": assignment.promote_from,
        "prefetch": config.prefetch,
    }
    return Work(values, down * across * math.prod(batch))
