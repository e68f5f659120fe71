"""The store for the accumulators of a transposed product: see band_store.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.cost import Constants, Features, Terms
from gemmery.kernels.epilogue.base import Store
from gemmery.kernels.source import Definitions


@dataclass
class BandStore(Store):
    tile: tuple[int, int]
    warp_columns: int

    @property
    def partial_rows(self) -> int:
        return 1

    def constants(self) -> Definitions:
        return {}

    def features(self) -> dict[str, float]:
        return {"in_pieces": False}

    @staticmethod
    def terms(kernels: Features, elements: Any, constants: Constants) -> Terms:
        return {"store": constants.mixed.tile + elements * constants.mixed.stored_byte * kernels.out_size}

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "thread map", f"the accumulators' own: each warp stores {self.warp_columns} columns from its registers"

    def owners(self) -> NDArray[Any]:
        rows, columns = np.indices(self.tile)
        return np.asarray(columns // self.warp_columns * 32 + columns % 16 // 2 * 4 + rows % 8 // 2)
