"""The tiling that covers the whole matrix, which the kernels that multiply nothing use too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.kernels.config import Triple
from gemmery.kernels.source import Definitions, Provided, include, structs
from gemmery.problem.arithmetic import ceil_div


@dataclass(frozen=True)
class Tiling:
    """Lays the tiles that must be computed out as a grid, which any scheduler can then walk."""

    header = "schedulers/rectangular.cuh"
    suffix = ""
    """Of a kernel's name."""

    def grid(self, m: Any, n: Any, tile_m: Any, tile_n: Any) -> tuple[Any, Any]:
        """Its rows and columns, from numbers or arrays of them."""
        if type(m) is int:
            return ceil_div(m, tile_m), ceil_div(n, tile_n)
        return np.ceil(m / tile_m), np.ceil(n / tile_n)


def tile_constants(tile: Triple, cluster: tuple[int, int], threads: int, teams: int = 1) -> Definitions:
    """A block holds TEAMS teams of TEAM threads, and each takes tiles of its own."""
    sizes = dict(zip(("M", "N", "K", "CLUSTER_M", "CLUSTER_N"), tile + cluster, strict=True))
    return sizes | {"TEAMS": teams, "TEAM": threads // teams}


def helper_definitions(
    threads: int, batch_rank: int, tile: Triple = (1, 1, 1), tiling: Tiling | None = None, resident: int = 4
) -> Provided:
    """What order.cuh needs, in a kernel whose blocks each take one tile."""
    return {"Tiling": include((tiling or Tiling()).header)} | structs(
        Block={"THREADS": threads, "RESIDENT": resident},
        Tile=tile_constants(tile, (1, 1), threads),
        Scheduling={"BATCH_RANK": batch_rank, "K_ALIGNMENT": 1, "SPLITS_IN_CLUSTER": False},
    )
