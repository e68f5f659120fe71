"""The store for accumulators of any layout: see thread_map_store.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.config import Triple
from gemmery.kernels.cost import Constants, Features, Terms
from gemmery.kernels.epilogue.base import Epilogue, Store
from gemmery.kernels.epilogue.thread_map import WARP, ThreadMap, TileShape, arrangement
from gemmery.kernels.layouts import Fragment
from gemmery.kernels.source import Definitions

PADDING = 8


@dataclass(frozen=True)
class ThreadMapStore(Store):
    thread_map: ThreadMap
    slabs: int
    """The warps that split K."""
    wants_columns: bool

    header = "epilogue/thread_map_store.cuh"

    @staticmethod
    def of(
        epilogue: Epilogue, layout: Fragment, accumulator_size: int, tile: Triple, warps: Triple
    ) -> ThreadMapStore | str:
        """With the widest access that covers the tile, or else the reason why none does.

        Each warp along M is a group of rows. A step takes the rows that a warp's lanes hold at once.
        """
        step_rows = 1 << layout.element(layout.lanes - 1, 0)[0].bit_length()
        shape = TileShape(tile[1], step_rows, warps[0], 1, 1)
        count = TileShape(1, tile[0] // warps[0] // step_rows, 1, 1, 1)
        threads, bits = layout.lanes * warps[0] * warps[1] * warps[2], 8 * epilogue.outs[0].dtype.size
        vector = min(max(out.vector for out in epilogue.outs), 32 // accumulator_size)
        while isinstance(fault := arrangement(shape, count, threads, vector, bits), str):
            if vector == 1:
                return f"no thread map stores tile {tile} with warps {warps}: {fault}"
            vector //= 2
        found = ThreadMap(shape=shape, count=count, threads=threads, elements_per_access=vector, element_bits=bits)
        return ThreadMapStore(found, warps[2], epilogue.sink.transposes)

    @property
    def elements(self) -> int:
        """Of its buffer, for each B."""
        shape = self.thread_map.shape
        return self.slabs * shape.group * shape.row * (shape.column + PADDING)

    @property
    def partial_rows(self) -> int:
        return self.thread_map.tile_rows

    @property
    def accesses(self) -> dict[str, int]:
        """A group's warps lie below each other. For columns they lie side by side, and each takes all a step's rows."""
        own = self.thread_map
        width, columns = WARP // own.shape.row, own.shape.column // own.warps_per_group
        across = width * own.elements_per_access
        if self.wants_columns and own.shape.column % (across * own.warps_per_group) == 0:
            values = width, own.shape.row, 1, columns // across, 0, columns
        else:
            rows = own.iterations.row * own.access_rows
            values = own.access_width, own.access_rows, own.iterations.row, own.iterations.column, rows, 0
        names = "ACCESS_WIDTH", "ACCESS_ROWS", "ROW_ITERATIONS", "COLUMN_ITERATIONS", "WARP_ROWS", "WARP_COLUMNS"
        return dict(zip(names, values, strict=True))

    def constants(self) -> Definitions:
        thread_map = self.thread_map
        return {
            "SLABS": self.slabs,
            "GROUPS": thread_map.shape.group,
            "PITCH": thread_map.shape.column + PADDING,
            "STEPS": thread_map.count.row,
            "STEP_ROWS": thread_map.shape.row,
            "WARPS_PER_GROUP": thread_map.warps_per_group,
            "VECTOR": thread_map.elements_per_access,
            **self.accesses,
            "PARTIAL_ROWS": self.partial_rows,
            "THREAD_ROWS": 1,
            "THREAD_COLUMNS": self.accesses["COLUMN_ITERATIONS"] * thread_map.elements_per_access,
            "THREAD_RUN": thread_map.elements_per_access,
            "ROW_LANES": self.accesses["ACCESS_WIDTH"],
        }

    def features(self) -> dict[str, float]:
        return {"in_pieces": False, "access_rows": self.accesses["ACCESS_ROWS"], "slabs": self.slabs}

    @staticmethod
    def terms(kernels: Features, elements: Any, constants: Constants) -> Terms:
        own = constants.thread_map_store
        return {"store": own.tile + elements * (own.byte * kernels.out_size + own.slab * kernels.slabs)}

    def facts(self) -> Iterator[tuple[str, str]]:
        own = self.thread_map
        access = f"{own.access_rows} rows of {own.access_width} x {own.elements_per_access} elements"
        yield "thread map", f"a warp's access is {access}"
        for name in ("shape", "count", "iterations", "delta"):
            yield f"  {name}", str(getattr(own, name))

    def owners(self) -> NDArray[Any]:
        own = self.thread_map
        owners = np.zeros((own.tile_rows, own.shape.column), int)
        for thread in range(own.threads):
            for row, column in own.accesses(thread):
                owners[row, column : column + own.elements_per_access] = thread
        return owners
