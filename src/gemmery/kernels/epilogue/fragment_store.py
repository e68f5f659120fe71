"""The store for accumulators that lie in quads: see fragment_store.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.cost import Constants, Features, Terms
from gemmery.kernels.epilogue.base import Epilogue, Store
from gemmery.kernels.schema import TensorMap
from gemmery.kernels.source import Definitions
from gemmery.kernels.tma import tensor_map
from gemmery.lazy import cached_property
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS

ROWS = 16
HEAVY_REGISTERS = 64
UNSEEN_REGISTERS, REGISTERS_PER_STEP = 16, 4
"""With less of a margin, NVRTC spilled arguments that were requested early."""


def _registers(epilogue: Epilogue, piece: int, accumulator_size: int) -> int:
    held = piece * (epilogue.full_bytes + epilogue.types.results.size - accumulator_size) // 8
    return held + piece // 2 * epilogue.held_outputs


def piece_of(epilogue: Epilogue, buffer_bytes: int) -> int:
    """Narrower where whole lines would take more registers than the largest tiles can spare."""
    is_heavy = _registers(epilogue, 64, epilogue.types.results.size) >= HEAVY_REGISTERS and not epilogue.tma_columns
    return min(32 if is_heavy else 64, buffer_bytes // ROWS // epilogue.widest_buffered)


@dataclass
class FragmentStore(Store):
    epilogue: Epilogue
    tile: tuple[int, int]
    group_rows: int
    """The rows of the tile that each four warps hold."""
    offset: int
    """Of its buffers in shared memory."""
    buffers: int
    """Of each warp. With two, it fills one while the other is stored."""
    buffer_bytes: int

    @cached_property
    def piece(self) -> int:
        """The columns that a warp stores at a time."""
        return piece_of(self.epilogue, self.buffer_bytes)

    @property
    def partial_rows(self) -> int:
        return 4 * ROWS

    @property
    def uses_tma(self) -> bool:
        """A box must start on 16 bytes."""
        aligned = all(self.tile[1] * out.dtype.size % WIDEST_ACCESS == 0 for out in self.epilogue.outs)
        return self.epilogue.tma_columns or (self.epilogue.tma_rows and aligned)

    def registers(self, accumulator_size: int) -> int:
        """Beside the accumulators, a thread holds a piece of full arguments, wide results and further outputs."""
        return _registers(self.epilogue, self.piece, accumulator_size)

    def lookahead(self, spare_registers: int) -> Definitions:
        """How early the arguments are requested, with so many registers to spare."""
        each = sum(
            (1 + arg.rows_differ)
            * (self.piece // 8 if arg.columns_differ else 1)
            * max(arg.dtype.size // 2, 1 + (arg.vector == 1))
            for arg in self.epilogue.args
        )
        steps = int(self.epilogue.features()["epilogue_steps"])
        spare = spare_registers - UNSEEN_REGISTERS - REGISTERS_PER_STEP * steps
        grows = each <= self.piece // 2 * self.epilogue.bs and (spare >= each or len(self.epilogue.outs) > 1)
        return {"EARLY": max(0, spare) // max(1, each), "GROWTH": 1 + grows}

    def constants(self) -> Definitions:
        return {
            "TMA": self.uses_tma,
            "TRANSPOSED": self.epilogue.tma_columns,
            "PIECE": self.piece,
            "OFFSET": self.offset,
            "PARTIAL_ROWS": self.partial_rows,
            "THREAD_ROWS": 2,
            "THREAD_COLUMNS": 1,
            "THREAD_RUN": 1,
            "ROW_LANES": 4,
            "BUFFERS": self.buffers,
            "BUFFER_BYTES": self.buffer_bytes,
        }

    def tensor_maps(self, problem: Problem) -> list[TensorMap | None]:
        if self.epilogue.tma_rows:
            pairs = zip(problem.outs, self.epilogue.outs, strict=True)
            return [tensor_map(out, -1, (self.piece, ROWS)) if access.stored else None for out, access in pairs]
        return [tensor_map(out, -2, (self.piece, 8)) for out in problem.outs if self.epilogue.tma_columns]

    def features(self) -> dict[str, float]:
        transposed = self.epilogue.tma_columns
        remnant = self.uses_tma and not transposed and self.tile[1] % self.piece / self.tile[1]
        return {"in_pieces": True, "transposed": transposed, "remnant": remnant}

    @staticmethod
    def terms(kernels: Features, elements: Any, constants: Constants) -> Terms:
        own = constants.fragment_store
        byte = np.where(kernels.transposed, own.transposed_byte, own.byte) + own.remnant_byte * kernels.remnant
        return {"store": elements * byte * kernels.out_size}

    def facts(self) -> Iterator[tuple[str, str]]:
        by = "TMA" if self.uses_tma else "masked stores"
        yield "thread map", f"the accumulators' own: each warp buffers pieces of {ROWS} x {self.piece} for {by}"

    def owners(self) -> NDArray[Any]:
        rows, columns = np.indices(self.tile)
        return np.asarray(rows // self.group_rows * 128 + rows % 64 // ROWS * 32 + rows % 8 * 4 + columns % 8 // 2)
