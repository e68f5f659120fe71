"""The kernel of a product that multiplies nothing: see elementwise.cuh. Casts and epilogues' derivatives are such."""

from __future__ import annotations

from functools import lru_cache

from gemmery.kernels.epilogue.base import Epilogue, Sink
from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch
from gemmery.kernels.parameters import grid_struct, grid_values, problem_struct, problem_values
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType, accumulator_type
from gemmery.problem.problem import MAX_EXTENT, Problem
from gemmery.problem.products.dense import Dense
from gemmery.problem.view import WIDEST_ACCESS

THREADS = 256
HELD_BYTES = 128
"""Of arguments, that a thread loads ahead."""


def is_elementwise(problem: Problem) -> bool:
    is_plain = problem.product == Dense() and not any(operand.scale or operand.gather for operand in problem.operands)
    return problem.k == 0 and is_plain and problem.m * problem.n * problem.matrices <= MAX_EXTENT


def _tile(epilogue: Epilogue) -> tuple[int, int]:
    full = [arg for arg in epilogue.args if arg.is_full]
    run = min(8, WIDEST_ACCESS // min(array.dtype.size for array in (*epilogue.outs, *full)))
    return max(1, min(4, HELD_BYTES // (run * epilogue.types.results.size * max(1, len(full))))), run


@lru_cache(maxsize=256)
def _source(epilogue: Epilogue, accumulator: DType, batch_rank: int) -> Source:
    functions, arrays = Functions(), len(epilogue.outs) + len(epilogue.args)
    provided = {
        **helper_definitions(THREADS, batch_rank, (*_tile(epilogue), 1), resident=1),
        **structs(Operands={"BS": epilogue.bs, "Accumulator": accumulator}),
        **epilogue.provided(functions),
        "Functions": functions.ops(),
    }
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, epilogue.bs, arrays),
        grid=grid_struct(batch_rank),
        numbers=(epilogue.types.numbers.cuda, epilogue.numbers),
    )
    return Source.assemble("gemmery_elementwise", "epilogue/elementwise.cuh", params, provided)


def elementwise_launch(problem: Problem) -> Launch:
    epilogue = Epilogue.of(problem, Sink(), has_tensor_maps=False)
    accumulator = accumulator_type(problem.element.part or problem.element)
    source, (rows, run) = _source(epilogue, accumulator, len(problem.batch)), _tile(epilogue)
    grid = grid_values(ceil_div(problem.m, rows), ceil_div(problem.n, run), 1, problem.batch)
    params = source.params.pack({"problem": problem_values(problem), "grid": grid})
    return Launch(source, params, ceil_div(grid["tiles"], THREADS), THREADS)
