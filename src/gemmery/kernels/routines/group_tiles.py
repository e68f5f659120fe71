"""Lays groups of rows out in whole tiles: see group_tiles.cuh.

From packed ends that are in order, and any array with an entry for each row, to each tile's span and to the ends that
the groups have once they are padded. A span is the first row, the count of rows, how many lie in a group, and 0.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.problem.routines import Routine

THREADS = 128
_PARAMS = Struct("Params", ends="u64", spans="u64", padded_ends="u64", groups="int", rows="int", tiles="int")


@cache
def _source(end: DType) -> Source:
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 4}, Tiling={"End": end, "ROWS": SCALE_BLOCK})
    return Source.assemble("gemmery_group_tiles", "routines/group_tiles.cuh", _PARAMS, provided)


def emit(launches: LaunchList, routine: Routine) -> None:
    (ends, rows), (spans, padded_ends) = routine.inputs, routine.outs
    arrays = {"ends": Address(ends.buffer), "spans": Address(spans.buffer), "padded_ends": Address(padded_ends.buffer)}
    params = _PARAMS.pack({**arrays, "groups": ends.shape[0], "rows": rows.shape[0], "tiles": spans.shape[0]})
    launches.append(Launch(_source(ends.dtype), params, ceil_div((ends.shape[0] + 1) * WARP, THREADS), THREADS))


def on_host(ends: Any, rows: Any, spans: Any, padded_ends: Any) -> None:
    bounds, tile = [0, *ends.tolist(), len(rows)], 0
    spans[...] = 0
    for group, (begin, end) in enumerate(pairwise(bounds)):
        for first in range(begin, end, SCALE_BLOCK):
            count = min(SCALE_BLOCK, end - first)
            spans[tile, :3] = first, count, count * (group < len(ends))
            tile += 1
    padded_ends[...] = np.cumsum(-(-np.diff(bounds[:-1]) // SCALE_BLOCK)) * SCALE_BLOCK
