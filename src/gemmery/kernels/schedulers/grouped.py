"""A group of unrelated problems, whose table is uploaded to the workspace first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.parameters import divisor_values, problem_struct_of, problem_values
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work
from gemmery.kernels.schedulers.ends import SEARCHING_WAVES
from gemmery.kernels.schedulers.upload import upload
from gemmery.kernels.schema import Struct
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.group import Columns

SEARCH_WINDOW = 32
MAX_LISTED_TILES = 16384
"""By default the host lists up to this many tiles, for a group that is longer than one window of the search."""


class Grouped(Scheduler):
    name = "grouped"
    fields: ClassVar[Mapping[str, Any]] = {"group": Struct("Group", problems="u64", visits="u64", count="int")}
    options = frozenset({"scheduler", "sort_by_k"})
    has_tensor_maps = False
    needs_whole_warps = True

    def settle(self, spec: KernelSpec, members: Columns | None, asked: Config) -> dict[str, Any]:
        assert members
        listed = len(members.indices) > SEARCH_WINDOW and _tile_counts(spec, members).sum() <= MAX_LISTED_TILES
        return {
            "scheduler": asked.scheduler or ("host" if listed else "device"),
            "sort_by_k": asked.sort_by_k is not False,
        }

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        members, config = assignment.members, assignment.config
        assert members
        counts, listed = _tile_counts(spec, members), config.scheduler == "host"
        table = problem_struct_of(spec).pack_rows(problem_values(members.problem), members.indices, members.group_size)
        tiles = int(counts.sum())
        rows = len(table.data)
        table.data += _visits(counts).tobytes() if listed else b""
        address = upload(table, launches)
        visits = address._replace(offset=address.offset + rows) if listed else None
        values = {
            "grid": {"tiles": tiles, "band": divisor_values(min(config.band or 1, tiles))},
            "group": {"problems": address, "visits": visits, "count": len(counts)},
        }
        return Work(values, tiles, SEARCHING_WAVES if not listed and len(counts) > SEARCH_WINDOW else None)


def _tile_counts(spec: KernelSpec, members: Columns) -> NDArray[np.int64]:
    down, across = spec.scheduler.tiling.grid(members.problem.m, members.problem.n, *spec.cluster_tile)
    return np.asarray(down * across, np.int64)


def _visits(counts: NDArray[np.int64]) -> NDArray[np.uint32]:
    """For each tile, its problem and that problem's first tile."""
    rows = np.stack([np.arange(len(counts)), np.cumsum(counts) - counts], axis=1)
    return np.repeat(rows, counts, axis=0).astype(np.uint32)
