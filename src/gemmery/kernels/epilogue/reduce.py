"""The combiner of split tiles. They leave partial sums in the workspace, and reduce.cuh adds those up."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch
from gemmery.kernels.parameters import params_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div, round_up

if TYPE_CHECKING:
    from gemmery.kernels.spec import KernelSpec

THREADS = 128
PARTIALS_PER_LANE = 4
BLOCK_ROWS, BLOCK_COLUMNS = 4, 8
"""Of a block in partials.cuh. A thread reduces one row of it."""


def partial_bytes(spec: KernelSpec, slots: int) -> int:
    (m, n), operands = spec.cluster_tile, spec.operands
    return slots * round_up(m, BLOCK_ROWS) * round_up(n, BLOCK_COLUMNS) * operands.bs * operands.accumulator.size


def reduction_values(spec: KernelSpec, rows: int, partials: int) -> dict[str, int]:
    """For tiles with so many partials each. The team sets the order of the additions, so it depends only on those."""
    team = min(32, 1 << (partials // PARTIALS_PER_LANE).bit_length() >> 1) or 1
    runs = round_up(min(rows, spec.tile[0]), BLOCK_ROWS) * ceil_div(spec.tile[1], BLOCK_COLUMNS)
    return {
        "team": team,
        **dict(zip(("tile_m", "tile_n", "cluster_m", "cluster_n"), spec.tile[:2] + spec.cluster, strict=True)),
        "blocks_per_tile": ceil_div(runs * team, THREADS),
    }


@lru_cache(maxsize=1024)
def _source(spec: KernelSpec) -> Source:
    functions = Functions()
    provided = {
        **helper_definitions(THREADS, spec.operands.batch_rank, tiling=spec.scheduler.tiling),
        **structs(Operands={"BS": spec.operands.bs, "Accumulator": spec.operands.accumulator}),
        **spec.epilogue.provided(functions),
        "Functions": functions.ops(),
    }
    return Source.assemble("gemmery_reduce", "epilogue/reduce.cuh", params_struct(spec, {}), provided)


def reduction_launch(spec: KernelSpec, values: Mapping[str, Any], tiles: int) -> Launch:
    source, blocks = _source(spec), tiles * values["split"]["blocks_per_tile"] * spec.cluster_size
    return Launch(source, source.params.pack(values), blocks, THREADS)
