"""The quantising kernel's source and launches."""

from __future__ import annotations

import math
from functools import lru_cache

from gemmery.errors import ShapeError
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.parameters import grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Definitions, Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import F32, DType, compute_type
from gemmery.problem.problem import MAX_EXTENT
from gemmery.problem.quantization import Quantization

THREADS, WARP = 256, 32
WARP_REGION = 1024
"""Up to this many elements, a region is one warp's."""
STRIPS = 1024
"""One scale for everything is found in about this many strips of rows."""


@lru_cache(maxsize=256)
def _source(
    source: DType, target: DType, given: DType | None, vector: int, team: int, batch_rank: int, step: str
) -> Source:
    constants: Definitions = {
        **{name: name == step for name in ("ONLY_ROUNDS", "MEASURES", "COMBINES")},
        "GIVEN": given is not None,
        "TEAM": team,
        "VECTOR": vector,
        "LARGEST": int(target.largest),
        "Source": source,
        "Target": target,
        "Given": given or F32,
        "Compute": compute_type(source),
    }
    sizes = dict.fromkeys(("rows", "columns", "lanes_across", "span"), "int")
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, 1, 2),
        grid=grid_struct(batch_rank),
        maxima="u64",
        **sizes,
        numbers=("float", 1),
    )
    provided = helper_definitions(THREADS, batch_rank) | structs(Quantizing=constants)
    return Source.assemble("gemmery_quantize", "operands/quantize.cuh", params, provided)


def emit_quantization(launches: LaunchList, job: Quantization) -> None:
    (*batch, m, n), (rows, columns) = job.source.shape, job.block
    matrices = math.prod(batch)
    if not matrices:
        return
    in_strips = job.whole or (rows >= m and columns >= n)
    if in_strips:
        rows = max(1, ceil_div(m, ceil_div(STRIPS, matrices)))
    grid = grid_values(max(1, ceil_div(m, rows)), max(1, ceil_div(n, columns)), 1, batch)
    if grid["tiles"] > MAX_EXTENT:
        raise ShapeError(f"x has more than {MAX_EXTENT:,} blocks, which is the limit: quantise it in parts")
    team = WARP if rows * columns <= WARP_REGION else THREADS
    vector = math.gcd(job.source.vector(-1), n, columns, 4 if team == WARP else 8)
    given = job.given_scale.dtype if job.given_scale else F32 if job.given else None
    values = {
        "problem": {
            "a": matrix_values(job.source),
            "b": [matrix_values(job.values)],
            "arrays": [scale and matrix_values(scale) for scale in (job.new_scale, job.given_scale)],
            "m": m,
            "n": n,
        },
        "grid": grid,
        "rows": rows,
        "columns": columns,
        "lanes_across": min(team, 1 << (columns // vector - 1).bit_length()),
        "span": grid["tiles"] // (1 if job.whole else matrices),
    }
    steps = ["ONLY_ROUNDS"] if not job.new_scale else ["MEASURES", "COMBINES"] if in_strips else ["ALONE"]
    if len(steps) > 1:
        values["maxima"] = launches.reserve(4 * grid["tiles"])
    for step in steps:
        source = _source(job.source.dtype, job.values.dtype, given, vector, team, len(batch), step)
        blocks = ceil_div(grid["tiles"] * team, THREADS)
        launches.append(Launch(source, source.params.pack(values), blocks, THREADS, 4 * THREADS // WARP))
