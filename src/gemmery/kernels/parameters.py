"""The structs that kernels take, and their values for a problem."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from gemmery.kernels.schema import Address, Struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.problem import Problem
from gemmery.problem.view import View

if TYPE_CHECKING:
    from gemmery.kernels.spec import Parts

DIVISOR = Struct("Divisor", value="u32", multiplier="u32", shift="u32")


@cache
def problem_struct(batch_rank: int, bs: int, arrays: int) -> Struct:
    """Strides are in bytes. `arrays` holds the outputs, the arguments, and then any block scales."""
    matrix = Struct("Matrix", address="u64", row_stride="i64", column_stride="i64", batch_stride=("i64", batch_rank))
    return Struct("Problem", a=matrix, b=(matrix, bs), arrays=(matrix, arrays), m="int", n="int", k="int")


def grid_struct(batch_rank: int) -> Struct:
    divisors = dict.fromkeys(("band", "last_band", "band_tiles", "matrix_tiles"), DIVISOR)
    return Struct("Grid", tiles="u32", last_top="u32", **divisors, batch=(DIVISOR, batch_rank))


def divisor_values(divisor: int) -> dict[str, int]:
    """n // divisor is n * multiplier >> shift, for every n below 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return {"value": divisor, "multiplier": ceil_div(1 << shift, divisor), "shift": shift}


def grid_values(down: int, across: int, band: int, batch: Sequence[int]) -> dict[str, Any]:
    """For matrices of `down` by `across` tiles."""
    band = min(band, down)
    last_top = (down - 1) // band * band
    divisors = {"band": band, "last_band": down - last_top, "band_tiles": band * across, "matrix_tiles": down * across}
    return {
        "tiles": down * across * math.prod(batch),
        "last_top": last_top,
        "batch": [divisor_values(extent) for extent in batch],
        **{name: divisor_values(divisor) for name, divisor in divisors.items()},
    }


def matrix_values(view: View) -> dict[str, Any]:
    *batch, row, column = (stride * view.dtype.size for stride in view.strides)
    return {
        "address": Address(view.buffer, view.offset),
        "row_stride": row,
        "column_stride": column,
        "batch_stride": batch,
    }


def problem_values(problem: Problem) -> dict[str, Any]:
    args = [None if index in problem.unread_args else arg for index, arg in enumerate(problem.args)]
    scales = [operand.scale for operand in problem.operands]
    arrays = [*problem.outs, *args, *(scales if any(scales) else [])]
    return {
        "a": matrix_values(problem.a.view),
        "b": [matrix_values(b.view) for b in problem.bs],
        "arrays": [view and matrix_values(view) for view in arrays],
        "m": problem.m,
        "n": problem.n,
        "k": problem.k if problem.reads_operands else 0,
    }


def problem_struct_of(parts: Parts) -> Struct:
    operands, epilogue = parts.operands, parts.epilogue
    scales = (1 + operands.bs) * operands.block_scaled
    return problem_struct(operands.batch_rank, operands.bs, len(epilogue.outs) + len(epilogue.args) + scales)


def params_struct(parts: Parts, tensor_maps: Mapping[str, Any]) -> Struct:
    return Struct(
        "Params",
        **tensor_maps,
        problem=problem_struct_of(parts),
        grid=grid_struct(parts.operands.batch_rank),
        partials="u64",
        promote_from="int",
        prefetch="int",
        numbers=(parts.epilogue.types.numbers.cuda, parts.epilogue.numbers),
        **parts.scheduler.fields,
    )
