"""The packing kernel's source and launch."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from gemmery.arithmetic import ceil_div
from gemmery.codegen.functor import Functions
from gemmery.codegen.launch import Launch
from gemmery.codegen.operands import operand_struct
from gemmery.codegen.parameters import grid_struct, grid_values, matrix_values, problem_struct
from gemmery.codegen.schema import Struct
from gemmery.codegen.source import Source, define
from gemmery.planning.packing import PLANE_MULTIPLE, Pack
from gemmery.planning.shared_tile import SharedTile, ThreadCopy
from gemmery.planning.traits import Load
from gemmery.problem.dtypes import F32, DType
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS

THREADS = 256


def _tile(load: Load, k_major: bool) -> SharedTile:
    if load.k_major != k_major:
        side = 128 if load.element.size == 1 else 64
        return SharedTile.padded(load.element, k_major, side, side)
    lines, along = 16, 256 if load.element.size > 1 else 512
    return SharedTile.padded(load.element, k_major, *((lines, along) if k_major else (along, lines)))


@lru_cache(maxsize=256)
def _source(
    load: Load, tile: SharedTile, pieces: tuple[int, ...], batch_rank: int, compute: DType, numbers: int, arch: int
) -> Source:
    functions = Functions()
    operand = operand_struct("A", load, tile, ThreadCopy.of(load, tile, arch), functions)
    constants = {
        "THREADS": THREADS,
        "RESIDENT_BLOCKS": 4,
        "TILE_M": tile.extent,
        "TILE_N": tile.depth,
        "TILE_K": tile.depth,
        "CLUSTER_M": 1,
        "CLUSTER_N": 1,
        "K_ALIGNMENT": 1,
        "BATCH_RANK": batch_rank,
        "STORE_VECTOR": PLANE_MULTIPLE if pieces else WIDEST_ACCESS // load.element.size,
        "PLANES": len(pieces) or 1,
        "PIECES": sum(piece << 4 * plane for plane, piece in enumerate(pieces)),
    }
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, 1, 0),
        grid=grid_struct(batch_rank),
        plane_stride="i64",
        numbers=(compute.cuda, numbers),
    )
    parts = ["work.cuh", "schedulers/order.cuh", "mainloops/copy.cuh", "pack.cuh"]
    return Source.assemble(
        "gemmery_pack",
        params,
        [define({**constants, "Compute": compute, "Number": compute}), functions.ops(), operand],
        parts,
    )


def pack_launch(pack: Pack, problem: Problem, arch: int) -> Launch:
    source_view, target = pack.source.view, pack.target
    load = replace(Load.of([pack.source], F32 if pack.pieces else target.dtype), grain=0, scale=F32)
    tile = _tile(load, target.inner_axis == -1)
    *batch, rows, k = source_view.shape
    batch = [extent if stride else 1 for extent, stride in zip(batch, target.strides, strict=False)]
    source = _source(load, tile, pack.pieces, len(batch), problem.compute, problem.numbers, arch)
    # The planes' padding along K must be written too, as zeros.
    width = target.shape[-1] // (len(pack.pieces) or 1)
    grid = grid_values(ceil_div(rows, tile.extent), ceil_div(width, tile.depth), 1, batch)
    values = {
        "problem": {"a": matrix_values(source_view), "b": [matrix_values(target)], "m": rows, "n": width, "k": k},
        "grid": grid,
        "plane_stride": width * target.strides[-1] * target.dtype.size,
    }
    return Launch(source, source.params.pack(values), grid["tiles"], THREADS, tile.bytes)
