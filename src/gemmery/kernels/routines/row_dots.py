"""(x * w[picks]).sum(axis=1): see row_dots.cuh. The picks are packed int64, and all in range."""

from functools import cache
from typing import Any

import numpy as np

from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.routines.strided import STRIDED, common_vector, strided_values
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType
from gemmery.problem.routines import Routine

THREADS = 128
HOST_ROWS = 1024
"""So many rows are widened at a time."""
_PARAMS = Struct("Params", x=STRIDED, w=STRIDED, picks="u64", out="u64", rows="u32", width="u32")


@cache
def _source(element: DType, vector: int) -> Source:
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 4}, Dots={"Element": element, "VECTOR": vector})
    return Source.assemble("gemmery_row_dots", "routines/row_dots.cuh", _PARAMS, provided)


def emit(launches: LaunchList, routine: Routine) -> None:
    (x, w, picks), (out,) = routine.inputs, routine.outs
    rows, width = x.shape
    if rows:
        arrays = {"x": strided_values(x), "w": strided_values(w), "picks": Address(picks.buffer)}
        params = _PARAMS.pack({**arrays, "out": Address(out.buffer), "rows": rows, "width": width})
        launches.append(Launch(_source(x.dtype, common_vector(x, w)), params, ceil_div(rows * WARP, THREADS), THREADS))


def on_host(x: Any, w: Any, picks: Any, out: Any) -> None:
    for first in range(0, len(x), HOST_ROWS):
        rows = slice(first, first + HOST_ROWS)
        out[rows] = np.einsum("ij,ij->i", x[rows].astype(np.float32), w[picks[rows]].astype(np.float32))
