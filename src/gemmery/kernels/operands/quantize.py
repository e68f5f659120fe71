"""Plans a quantisation as passes over its source, and gives their launches.

A block that a team of threads can hold takes one pass. A larger one takes three: the first leaves what each of its
pieces needs in the workspace, the next combines those needs into scales, and the last rounds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gemmery.errors import ShapeError
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.parameters import (
    DIVISOR,
    divisor_values,
    grid_struct,
    grid_values,
    matrix_values,
    problem_struct,
)
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Source, define_struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import F32, F64, compute_type
from gemmery.problem.problem import MAX_EXTENT, SCALE_BLOCK
from gemmery.problem.quantization import Quantization, scale_shape
from gemmery.problem.view import WIDEST_ACCESS, WORKSPACE, View

WARP = 32
TEAMS = WARP, 64, 128, 256, 512
USUAL_THREADS = 128
"""Of a block whose teams are warps, and of a team that takes a piece of a larger block."""
HELD = 8
"""A thread of either kernel holds this many runs of adjacent values."""
TILE_THREADS, PATCH, WARP_ROWS = 256, 8, 16
SMALL_MATRIX = 1024
"""Up to this many elements, a matrix would leave too much of a tile empty."""
THREADS_AT_64_REGISTERS = 1024

Items = tuple[tuple[str, Any], ...]


class Pass(NamedTuple):
    """quantize.cuh explains the steps. It finds maxima if its job has a `new_scale`."""

    job: Quantization
    piece: tuple[int, int] | None
    """The rows and columns of a team's region. None for the kernel of tiles."""
    settles: bool = True
    rounds: bool = True
    combines: bool = False

    @property
    def by_number(self) -> bool:
        return self.job.given and not self.job.given_scale

    @property
    def suits_warps(self) -> bool:
        """Whether each warp of a tile can work by itself."""
        job = self.job
        shares_scales = job.block[1] == 1 or (job.new_scale is not None and job.block[0] > 1)
        return not shares_scales and not (self.rounds and _transposes(job))

    def constants(self) -> Items:
        job = self.job
        by_rows, by_columns = (not self.piece and side == 1 for side in job.block)
        return (
            ("FINDS", job.new_scale is not None),
            ("SETTLES", self.settles),
            ("ROUNDS", self.rounds),
            ("COMBINES", self.combines),
            ("GIVEN", job.given),
            ("BY_NUMBER", self.by_number),
            ("BY_ROWS", by_rows),
            ("BY_COLUMNS", by_columns),
            ("TRANSPOSES", self.rounds and not self.piece and _transposes(job)),
            ("Given", job.given_scale.dtype if job.given_scale else F32),
        )


def emit_quantization(launches: LaunchList, job: Quantization) -> None:
    if not math.prod(job.source.shape[:-2]):
        return
    plans = [_passes(launches, each) for each in job.copies]
    while plans := [plan for plan in plans if plan]:
        passes = [plan.pop(0) for plan in plans]
        if tiled := [each for each in passes if not each.piece]:
            launches.append(_tiles_launch(tiled))
        for each in passes:
            if each.piece:
                launches.append(_regions_launch(each, each.piece))


def _transposes(job: Quantization) -> bool:
    return not job.values.is_contiguous(-1)


def _takes_tiles(job: Quantization) -> bool:
    source, (m, n) = job.source, job.source.shape[-2:]
    if source.dtype is F64 or job.block == (1, 1) or n % PATCH or m * n <= SMALL_MATRIX:
        return False
    stores = job.padded if _transposes(job) else job.values.vector(-1) >= PATCH
    return stores and source.vector(-1) * source.dtype.size == WIDEST_ACCESS


def _vector(job: Quantization, rounds: bool) -> int:
    stored = job.values.vector(-1) if rounds else 0
    return math.gcd(job.source.vector(-1), stored, job.source.shape[-1], job.block[1])


def _passes(launches: LaunchList, job: Quantization, combines: bool = False) -> list[Pass]:
    """A job that `combines` has needs for its source, and writes only scales."""
    (*batch, m, n), (rows, columns) = job.source.shape, job.block
    tiles, in_a_run = not combines and _takes_tiles(job), HELD * _vector(job, not combines)
    is_shared = job.whole and math.prod(batch) > 1
    if tiles and (not job.new_scale or (max(job.block) <= SCALE_BLOCK and not is_shared)):
        return [Pass(job, None)]
    if rows * columns <= TEAMS[-1] * in_a_run and not (is_shared or (tiles and (columns < n or _transposes(job)))):
        return [Pass(job, job.block, rounds=not combines, combines=combines)]
    width = min(columns, capacity := USUAL_THREADS * in_a_run)
    piece = None if tiles else (min(rows, 1 << (capacity // width).bit_length() - 1), width)
    if not job.new_scale:
        return [Pass(job, piece)]

    sides = piece or (min(rows, SCALE_BLOCK), min(columns, SCALE_BLOCK))
    shape = scale_shape((*batch, m, n), sides)
    needs = View.packed(WORKSPACE, F32, shape)._replace(offset=launches.reserve(4 * math.prod(shape)).offset)
    combining = job._replace(source=needs, block=(ceil_div(rows, sides[0]), ceil_div(columns, sides[1])))
    if job.whole:
        flat = needs.laid_out((*[1] * (len(shape) - 1), math.prod(shape)), (*[0] * (len(shape) - 1), 1))
        combining = job._replace(source=flat, block=(1, math.prod(shape)))
    return [
        Pass(job._replace(new_scale=needs), piece, settles=False, rounds=False, combines=combines),
        *_passes(launches, combining, combines=True),
        *([] if combines else [Pass(job._replace(given_scale=job.new_scale, new_scale=None, given=True), piece)]),
    ]


def _regions_launch(own: Pass, piece: tuple[int, int]) -> Launch:
    (rows, columns), vector = piece, math.gcd(_vector(own.job, own.rounds), piece[1])
    team = next(team for team in TEAMS if rows * columns <= team * HELD * vector)
    threads, (block_rows, block_columns) = USUAL_THREADS if team == WARP else team, own.job.block
    constants = ("TEAM", team), ("VECTOR", vector), ("HELD", HELD), ("ONE_ROW", rows == 1)
    divisors = {"columns": columns, "block_rows": block_rows, "block_columns": block_columns}
    source = _source_of("regions", [own], constants, threads, THREADS_AT_64_REGISTERS // threads)
    values = _values([own], piece)
    values.update({name: divisor_values(each) for name, each in divisors.items()}, rows=rows)
    blocks = ceil_div(values["grid"]["tiles"] * team, threads)
    return Launch(source, source.params.pack(values), blocks, threads, 4 * threads // WARP)


def _tiles_launch(passes: Sequence[Pass]) -> Launch:
    pitch = 4 * SCALE_BLOCK + WIDEST_ACCESS
    pass_bytes = 8 * SCALE_BLOCK + SCALE_BLOCK // PATCH * pitch
    turned_bytes = SCALE_BLOCK**2 * _transposes(passes[-1].job)
    height = WARP_ROWS if len(passes) == 1 and passes[0].suits_warps else SCALE_BLOCK
    constants = ("PASSES", len(passes)), ("MAXIMA_PITCH", pitch), ("PASS_BYTES", pass_bytes), ("HEIGHT", height)
    resident = 2 if passes[0].job.source.dtype is F32 else 3 + (len(passes) == 1 and not turned_bytes)
    source = _source_of("tiles", passes, constants, TILE_THREADS, resident)
    values, shared_bytes = _values(passes, (height, SCALE_BLOCK)), len(passes) * pass_bytes + turned_bytes
    blocks = ceil_div(values["grid"]["tiles"] * height, SCALE_BLOCK)
    return Launch(source, source.params.pack(values), blocks, TILE_THREADS, shared_bytes)


def _values(passes: Sequence[Pass], piece: tuple[int, int]) -> dict[str, Any]:
    jobs = [each.job for each in passes]
    *batch, m, n = jobs[0].source.shape
    grid = grid_values(max(1, ceil_div(m, piece[0])), max(1, ceil_div(n, piece[1])), 1, batch)
    if grid["tiles"] > MAX_EXTENT:
        raise ShapeError(f"x has more than {MAX_EXTENT:,} blocks, which is the limit: quantise it in parts")
    problem = {
        "a": matrix_values(jobs[0].source),
        "b": [matrix_values(job.values) for job in jobs],
        "arrays": [scale and matrix_values(scale) for job in jobs for scale in (job.new_scale, job.given_scale)],
        "m": m,
        "n": n,
    }
    return {"problem": problem, "grid": grid}


def _source_of(kernel: str, passes: Sequence[Pass], constants: Items, threads: int, resident: int) -> Source:
    source, target = passes[0].job.source, passes[0].job.values.dtype
    constants += ("Source", source.dtype), ("Target", target), ("Compute", compute_type(source.dtype))
    steps = tuple(each.constants() for each in passes)
    number, numbers = passes[0].job.number if any(each.by_number for each in passes) else (0, 0)
    return _source(kernel, steps, (*constants, ("NUMBER", number)), threads, resident, len(source.shape) - 2, numbers)


@lru_cache(maxsize=256)
def _source(
    kernel: str, passes: tuple[Items, ...], constants: Items, threads: int, resident: int, batch_rank: int, numbers: int
) -> Source:
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, len(passes), 2 * len(passes)),
        grid=grid_struct(batch_rank),
        rows="int",
        **dict.fromkeys(("columns", "block_rows", "block_columns"), DIVISOR),
        numbers=("float", numbers),
    )
    inner = define_struct("First", dict(passes[0])), define_struct("Last", dict(passes[-1]))
    provided = helper_definitions(threads, batch_rank, resident=resident)
    provided["Quantizing"] = define_struct("Quantizing", dict(constants), inner)
    return Source.assemble(f"gemmery_quantize_{kernel}", f"operands/quantize_{kernel}.cuh", params, provided)
