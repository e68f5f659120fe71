"""The store for accumulators that lie in quads: see fragment_store.cuh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.cost import Constants, Features, Terms
from gemmery.kernels.epilogue.base import Epilogue, Store
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.kernels.schema import TensorMap
from gemmery.kernels.source import Definitions
from gemmery.kernels.tma import tensor_map
from gemmery.lazy import cached_property
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS

ROWS, BOX_ROWS = 16, 64
HEAVY_REGISTERS, LONG_FUNCTION_REGISTERS = 64, 16
UNSEEN_REGISTERS, REGISTERS_PER_STEP = 16, 4
"""With less of a margin, NVRTC spilled arguments that were requested early."""


def _registers(epilogue: Epilogue, piece: int, accumulator_size: int) -> int:
    held = piece * (epilogue.full_bytes + epilogue.types.results.size - accumulator_size) // 8
    return held + piece // 2 * epilogue.held_outputs


def piece_of(epilogue: Epilogue, buffer_bytes: int) -> int:
    """Narrower where whole lines would take more registers than the largest tiles can spare."""
    is_heavy = _registers(epilogue, 64, epilogue.types.results.size) >= HEAVY_REGISTERS and not epilogue.tma_columns
    return min(32 if is_heavy else 64, buffer_bytes // ROWS // epilogue.widest_buffered)


def box_bytes(epilogue: Epilogue, width: int, piece: int) -> int:
    """Of a warpgroup's piece of the full arguments, or 0 if TMA cannot load them. A box starts and ends on 16 bytes."""
    if not epilogue.tma_arguments:
        return 0
    sizes = [arg.dtype.size for arg in epilogue.args if arg.is_full]
    return BOX_ROWS * piece * sum(sizes) * (math.gcd(width, piece) * min(sizes) % WIDEST_ACCESS == 0)


def _stores_rows(epilogue: Epilogue, width: int) -> bool:
    """By TMA, whose boxes must start on 16 bytes."""
    return epilogue.tma_rows and all(width * out.dtype.size % WIDEST_ACCESS == 0 for out in epilogue.outs)


def stored_together(epilogue: Epilogue, width: int) -> int:
    """How many outputs a warp could store behind one fence, if it had a buffer for each."""
    count = sum(out.stored for out in epilogue.outs)
    works_alone = not (epilogue.tma_columns or epilogue.sink.pools_warps)
    return count * (count > 1 and works_alone and _stores_rows(epilogue, width))


@dataclass
class FragmentStore(Store):
    epilogue: Epilogue
    tile: tuple[int, int]
    group_rows: int
    """The rows of the tile that each four warps hold."""
    offset: int
    """Of its buffers in shared memory."""
    buffers: int
    """Of each warp. With two, it fills one while the other is stored, unless it has one for each output."""
    buffer_bytes: int
    box_bytes: int = 0
    """Where the mainloop brings the full arguments to shared memory: see argument_boxes.cuh."""

    offers_pieces = True

    @cached_property
    def piece(self) -> int:
        """The columns that a warp stores at a time."""
        return piece_of(self.epilogue, self.buffer_bytes)

    @property
    def partial_rows(self) -> int:
        return 4 * ROWS

    @property
    def uses_tma(self) -> bool:
        return self.epilogue.tma_columns or _stores_rows(self.epilogue, self.tile[1])

    @property
    def together(self) -> bool:
        return self.buffers == stored_together(self.epilogue, self.tile[1])

    def registers(self, accumulator_size: int) -> int:
        """Beside the accumulators, a thread holds a piece of full arguments, wide results and further outputs."""
        held = _registers(self.epilogue, self.piece, accumulator_size)
        working = LONG_FUNCTION_REGISTERS * self.epilogue.has_long_function
        if not (self.box_bytes and self.together):
            return held + working
        # No argument is on its way meanwhile, and results are narrowed as they appear.
        arrays = (*self.epilogue.outs, *(arg for arg in self.epilogue.args if arg.is_full))
        return working + min(held, self.piece * sum(array.dtype.size for array in arrays) // 8)

    def lookahead(self, spare_registers: int) -> Definitions:
        """How early the arguments are requested, with so many registers to spare."""
        args, blocks = self.epilogue.args, self.group_rows // BOX_ROWS
        by_row = blocks * sum(
            (1 + arg.rows_differ) * ceil_div(arg.dtype.size, 4) for arg in args if not arg.columns_differ
        )
        # Such epilogues seldom have room for whole pieces, and would wait for these after the mainloop.
        keeps = (self.box_bytes > 0 or len(self.epilogue.outs) > 1) and 0 < by_row <= spare_registers
        each = sum(
            (1 + arg.rows_differ)
            * (self.piece // 8 if arg.columns_differ else 1)
            * max(arg.dtype.size // 2, 1 + (arg.vector == 1))
            for arg in args
            if not (self.box_bytes and arg.is_full) and (arg.columns_differ or not keeps)
        )
        steps = int(self.epilogue.features()["epilogue_steps"])
        spare = spare_registers - keeps * by_row - UNSEEN_REGISTERS - REGISTERS_PER_STEP * steps
        spare -= self.epilogue.sink.registers
        grows = each <= self.piece // 2 * self.epilogue.bs and (spare >= each or len(self.epilogue.outs) > 1)
        grows &= not self.epilogue.sink.registers  # Such a sink keeps results where the accumulators were.
        return {"EARLY": max(0, spare) // max(1, each), "GROWTH": 1 + grows, "KEEPS_ROWS": keeps}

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
            "TOGETHER": self.together,
            "BOXED": self.box_bytes > 0,
            "BOX_BYTES": self.box_bytes,
        }

    def tensor_maps(self, problem: Problem) -> list[TensorMap | None]:
        if self.epilogue.tma_rows:
            pairs = zip(problem.outs, self.epilogue.outs, strict=True)
            return [tensor_map(out, -1, (self.piece, ROWS)) if access.stored else None for out, access in pairs]
        return [tensor_map(out, -2, (self.piece, 8)) for out in problem.outs if self.epilogue.tma_columns]

    def argument_maps(self, problem: Problem) -> list[TensorMap | None]:
        return [
            None
            if index in problem.unread_args
            else tensor_map(view, -1, (min(self.piece, BANK_ROW // view.dtype.size), BOX_ROWS))
            for index, (view, arg) in enumerate(zip(problem.args, self.epilogue.args, strict=True))
            if arg.is_full
        ]

    def features(self) -> dict[str, float]:
        transposed = self.epilogue.tma_columns
        remnant = self.uses_tma and not transposed and self.tile[1] % self.piece / self.tile[1]
        return {"in_pieces": True, "transposed": transposed, "remnant": remnant, "boxed": self.box_bytes > 0}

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
