"""The structs that kernels take, and their values for a problem."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmery.arithmetic import ceil_div
from gemmery.codegen.schema import Address, Struct, TensorMap
from gemmery.planning.traits import Traits
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS, View

SPLIT = Struct(
    "Split",
    **dict.fromkeys(("whole_tiles", "spans", "tile_steps", "run_steps", "run_spans", "team", "blocks_per_tile"), "u32"),
    **dict.fromkeys(("tile_m", "tile_n", "cluster_m", "cluster_n"), "u32"),
)
ENDS = Struct("Ends", address="u64", stride="i64", count="int", wide="int")
DIVISOR = Struct("Divisor", value="u32", multiplier="u32", shift="u32")
OPERAND_MAPS = Struct("OperandMaps", first="TensorMap", edge="TensorMap")
GROUP = Struct("Group", problems="u64", visits="u64", count="int")

SCHEDULER_FIELDS: dict[str, dict[str, Any]] = {
    "dense": {},
    "split": {"split": SPLIT},
    "ragged_rows": {"ends": ENDS},
    "sliced": {"ends": ENDS, "partition": "int", "length": "int"},
    "grouped": {"group": GROUP},
}


def problem_struct(batch_rank: int, products: int, arrays: int) -> Struct:
    """Strides are in bytes. `arrays` holds the outputs, the arguments, and then any block scales."""
    matrix = Struct("Matrix", address="u64", row_stride="i64", column_stride="i64", batch_stride=("i64", batch_rank))
    return Struct("Problem", a=matrix, b=(matrix, products), arrays=(matrix, arrays), m="int", n="int", k="int")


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


def problem_struct_of(traits: Traits) -> Struct:
    scales = (1 + traits.products) * traits.block_scaled
    return problem_struct(traits.batch_rank, traits.products, len(traits.outs) + len(traits.args) + scales)


def params_struct(traits: Traits, with_maps: bool) -> Struct:
    maps: dict[str, Any] = {
        "a_maps": OPERAND_MAPS,
        "b_maps": (OPERAND_MAPS, traits.products),
        "out_map": ("TensorMap", len(traits.outs)),
    }
    return Struct(
        "Params",
        **(maps if with_maps else {}),
        problem=problem_struct_of(traits),
        grid=grid_struct(traits.batch_rank),
        partials="u64",
        promote_from="int",
        prefetch="int",
        numbers=(traits.epilogue_types.numbers.cuda, traits.numbers),
        **SCHEDULER_FIELDS[traits.scheduler],
    )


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


def tensor_map(view: View, inner: int, box: tuple[int, int], rounds_to_tf32: bool = False) -> TensorMap:
    """`box` is (along, across) the inner axis. Its lines are swizzled at their own width."""
    axes = (-3 - inner, *range(len(view.shape) - 2))
    line_bytes = box[0] * view.dtype.size
    return TensorMap(
        Address(view.buffer, view.offset),
        view.dtype,
        extents=(view.shape[inner], *(view.shape[axis] if view.strides[axis] else 1 for axis in axes)),
        strides=tuple(view.strides[axis] * view.dtype.size or WIDEST_ACCESS for axis in axes),
        box=box + (1,) * (len(axes) - 1),
        swizzle=line_bytes if line_bytes > WIDEST_ACCESS else 0,
        rounds_to_tf32=rounds_to_tf32,
    )
