"""The structs that kernels take, and their values for a problem."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmery.kernels.schema import Address, Packed, Struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.problem import Gather, Problem
from gemmery.problem.view import View

if TYPE_CHECKING:
    from gemmery.kernels.spec import Parts

DIVISOR = Struct("Divisor", value="u32", multiplier="u32", shift="u32")
_GATHER = Struct("Gather", address="u64", stride="i64", bound="int")


@cache
def _matrix_struct(batch_rank: int) -> Struct:
    """Strides are in bytes."""
    return Struct("Matrix", address="u64", row_stride="i64", column_stride="i64", batch_stride=("i64", batch_rank))


@cache
def problem_struct(batch_rank: int, bs: int, arrays: int, gathers: bool = False) -> Struct:
    """`arrays` holds the outputs, the arguments, and then any block scales."""
    matrix = _matrix_struct(batch_rank)
    sizes = dict.fromkeys("mnk", "int")
    return Struct(
        "Problem", a=matrix, b=(matrix, bs), arrays=(matrix, arrays), gathers=(_GATHER, gathers * (1 + bs)), **sizes
    )


@cache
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


@lru_cache(maxsize=4096)
def packed_grid(down: int, across: int, band: int, batch: tuple[int, ...], batch_rank: int) -> Packed:
    return grid_struct(batch_rank).pack(grid_values(down, across, band, batch))


def matrix_values(view: View) -> Any:
    """Those of a group's columns are arrays. Any others are packed once, since they serve every size."""
    make = _matrix if isinstance(view.strides[-1], np.ndarray) else _packed_matrix
    return make(view.buffer, view.offset, view.dtype.size, view.strides)


def _matrix(buffer: int, offset: int, size: int, strides: tuple[int, ...]) -> dict[str, Any]:
    *batch, row, column = (stride * size for stride in strides)
    return {"address": Address(buffer, offset), "row_stride": row, "column_stride": column, "batch_stride": batch}


@lru_cache(maxsize=4096)
def _packed_matrix(buffer: int, offset: int, size: int, strides: tuple[int, ...]) -> Packed:
    return _matrix_struct(len(strides) - 2).pack(_matrix(buffer, offset, size, strides))


def gather_values(gather: Gather) -> dict[str, Any]:
    index = gather.indices
    address = Address(index.buffer, index.offset)
    return {"address": address, "stride": index.strides[0] * index.dtype.size, "bound": gather.bound}


def problem_values(problem: Problem) -> dict[str, Any]:
    args = [None if index in problem.unread_args else arg for index, arg in enumerate(problem.args)]
    scales = [operand.scale for operand in problem.operands]
    arrays = [*problem.outs, *args, *(scales if any(scales) else [])]
    gathers = [operand.gather for operand in problem.operands]
    return {
        **({"gathers": [gather and gather_values(gather) for gather in gathers]} if any(gathers) else {}),
        "a": matrix_values(problem.a.view),
        "b": [matrix_values(b.stored) for b in problem.bs],
        "arrays": [view and matrix_values(view) for view in arrays],
        "m": problem.m,
        "n": problem.n,
        "k": problem.k if problem.reads_operands else 0,
    }


def problem_struct_of(parts: Parts) -> Struct:
    operands, epilogue = parts.operands, parts.epilogue
    scales = (1 + operands.bs) * operands.block_scaled
    arrays = len(epilogue.outs) + len(epilogue.args) + scales
    return problem_struct(operands.batch_rank, operands.bs, arrays, bool(operands.gathered_sides))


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
