"""The store for wide accumulators of mma.sync: see quad_store.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.config import Triple
from gemmery.kernels.cost import Constants, Features
from gemmery.kernels.epilogue.base import Epilogue
from gemmery.kernels.epilogue.lane_store import LaneStore
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.source import Definitions
from gemmery.problem.dtypes import F64

LANES, RUNS = (8, 4), (1, 2)


@dataclass
class QuadStore(LaneStore):
    """Its `tile` is one warp's."""

    warps: Triple

    header, elements = "epilogue/quad_store.cuh", 0

    @staticmethod
    def of(epilogue: Epilogue, warp_tile: Triple, warps: Triple) -> QuadStore | None:
        """Narrower or unaligned results measured faster through a thread map."""
        are_wide = all(out.dtype is F64 and out.contiguous and out.vector >= RUNS[1] for out in epilogue.outs)
        if are_wide and warps[2] == 1 and epilogue.sink.only_stores:
            return QuadStore(warp_tile[:2], LANES, RUNS, (LANES[1], 1), 1, warps)
        return None

    def constants(self) -> Definitions:
        return {**super().constants(), "WARP_ROWS": self.tile[0]}

    def features(self) -> dict[str, float]:
        return super().features() | {"slabs": 0}

    @staticmethod
    def unhidden(kernels: Features, elements: Any, constants: Constants) -> Any:
        """The cycles that a tile takes beyond the terms of a thread map's store. Only those have slabs."""
        return constants.quad_store.byte * (kernels.slabs == 0) * elements * kernels.out_size

    def owners(self) -> NDArray[Any]:
        warps = np.arange(self.warps[0] * self.warps[1]).reshape(self.warps[:2])
        return np.asarray(WARP * np.kron(warps, np.ones(self.tile, int)) + np.tile(super().owners(), self.warps[:2]))
