"""The store for a team of lanes: see lane_store.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.epilogue.base import Store
from gemmery.kernels.source import Definitions


@dataclass
class LaneStore(Store):
    tile: tuple[int, int]
    lanes: tuple[int, int]
    """Along the rows and along the columns, as are the next two."""
    runs: tuple[int, int]
    lane_strides: tuple[int, int]
    rows_ahead: int
    """Whose arguments are requested together."""

    @property
    def partial_rows(self) -> int:
        return self.tile[0]

    def constants(self) -> Definitions:
        return {
            "PARTIAL_ROWS": self.partial_rows,
            "THREAD_ROWS": 1,
            "THREAD_COLUMNS": self.tile[1] // self.lanes[1],
            "THREAD_RUN": self.runs[1],
            "ROW_LANES": self.lanes[1],
            "ROWS_AHEAD": self.rows_ahead,
        }

    def features(self) -> dict[str, float]:
        return {"in_pieces": False, "access_rows": self.lanes[0]}

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "thread map", f"the accumulators' own: {self.lanes[0]} rows of {self.lanes[1]} x {self.runs[1]} elements"

    def owners(self) -> NDArray[Any]:
        axes = zip(np.indices(self.tile), self.runs, self.lanes, self.lane_strides, strict=True)
        return np.asarray(sum(index // run % lanes * stride for index, run, lanes, stride in axes))
