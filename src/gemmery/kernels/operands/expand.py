"""Packing for 4-bit weights, which decodes them: see expand.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from gemmery.kernels.launch import Launch
from gemmery.kernels.operands.decoders.registry import RECORDS, provided_for, records_values
from gemmery.kernels.operands.loads import Load
from gemmery.kernels.operands.pack import Pack, Writer
from gemmery.kernels.parameters import grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Source
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, BLOCK_K
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Operand, Problem

THREADS, COLUMNS = 256, 512


@dataclass(frozen=True)
class Expansion(Pack):
    @staticmethod
    def to(operand: Operand, element: DType) -> Expansion:
        """Each row of the weight becomes a line. A batch axis along which only the order moves is kept."""
        assert operand.coded
        view, order = operand.view, operand.coded.order
        moves = view.strides if not order else tuple(map(max, map(abs, view.strides), map(abs, order.strides)))
        like = Operand(view.laid_out(view.shape, moves))
        plain = Pack.of(like, Writer.plain(element), -2 if operand.coded.transposed else -1)
        return Expansion(operand, plain.target, plain.writer)

    def launch(self, problem: Problem, arch: int) -> Launch:
        coded = self.source.coded
        assert coded
        target = self.target.transposed if coded.transposed else self.target
        batch, (rows, columns) = target.own_batch, target.shape[-2:]
        load = Load.of([self.source], target.dtype)
        source = _source(load, target.dtype, coded.order.dtype if coded.order else None, len(batch))
        grid = grid_values(ceil_div(rows, BAND_ROWS), ceil_div(columns, COLUMNS), 1, batch)
        arrays = {
            "a": matrix_values(self.source.stored),
            "b": [matrix_values(target)],
            "arrays": [coded.order and matrix_values(coded.order)],
        }
        records = records_values(coded.coding, columns)
        params = source.params.pack({"problem": {**arrays, "m": rows, "n": columns}, "grid": grid, "records": records})
        return Launch(source, params, grid["tiles"], THREADS, BAND_ROWS * (2 * COLUMNS + 16))


@lru_cache(maxsize=256)
def _source(load: Load, element: DType, index: DType | None, batch_rank: int) -> Source:
    provided = helper_definitions(THREADS, batch_rank, (BAND_ROWS, COLUMNS, COLUMNS))
    provided |= provided_for(load, element, BLOCK_K, {"ORDERED": index is not None, "Index": index or "int"})
    params = Struct("Params", problem=problem_struct(batch_rank, 1, 1), grid=grid_struct(batch_rank), records=RECORDS)
    return Source.assemble("gemmery_expand", "operands/expand.cuh", params, provided)
