"""A group of unrelated problems, whose table is uploaded to the workspace first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.parameters import divisor_values, problem_struct_of, problem_values
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work
from gemmery.kernels.schedulers.ends import SEARCHING_WAVES
from gemmery.kernels.schedulers.upload import upload
from gemmery.kernels.schema import Address, Packed, Struct
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.problem import Problem

SEARCH_WINDOW = 32
MAX_LISTED_TILES = 16384
"""By default the host lists up to this many tiles, for a group that is longer than one window of the search."""


class Grouped(Scheduler):
    name = "grouped"
    fields: ClassVar[Mapping[str, Any]] = {"group": Struct("Group", problems="u64", visits="u64", count="int")}
    options = frozenset({"scheduler", "sort_by_k"})
    has_tensor_maps = False

    def settle(self, spec: KernelSpec, members: Sequence[tuple[int, Problem]], asked: Config) -> dict[str, Any]:
        listed = len(members) > SEARCH_WINDOW and sum(_tile_counts(spec, members)) <= MAX_LISTED_TILES
        return {
            "scheduler": asked.scheduler or ("host" if listed else "device"),
            "sort_by_k": asked.sort_by_k is not False,
        }

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        members, config = assignment.members, assignment.config
        counts, listed, table = _tile_counts(spec, members), config.scheduler == "host", Packed(bytearray())
        struct, tiles = problem_struct_of(spec), sum(counts)
        for index, problem in members:
            row = _row(struct, problem)
            own = [
                (at, Address(buffer * assignment.group_size + index, offset)) for at, (buffer, offset) in row.addresses
            ]
            table.put(len(table.data), Packed(row.data, own))
        rows = len(table.data)
        table.data += _visits(counts).tobytes() if listed else b""
        address = upload(table, launches)
        visits = address._replace(offset=address.offset + rows) if listed else None
        values = {
            "grid": {"tiles": tiles, "band": divisor_values(min(config.band or 1, tiles))},
            "group": {"problems": address, "visits": visits, "count": len(members)},
        }
        return Work(values, tiles, SEARCHING_WAVES if not listed and len(members) > SEARCH_WINDOW else None)


def _tile_counts(spec: KernelSpec, members: Sequence[tuple[int, Problem]]) -> list[int]:
    sizes = np.array([(problem.m, problem.n) for _, problem in members])
    down, across = spec.scheduler.tiling.grid(sizes[:, 0], sizes[:, 1], *spec.cluster_tile)
    return list((down * across).astype(np.int64).tolist())


def _visits(tile_counts: Sequence[int]) -> NDArray[np.uint32]:
    """For each tile, its problem and that problem's first tile."""
    counts = np.array(tile_counts, dtype=np.int64)
    rows = np.stack([np.arange(len(counts)), np.cumsum(counts) - counts], axis=1)
    return np.repeat(rows, counts, axis=0).astype(np.uint32)


@lru_cache(maxsize=16384)
def _row(struct: Struct, problem: Problem) -> Packed:
    return struct.pack(problem_values(problem))
