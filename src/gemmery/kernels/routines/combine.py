"""Adds up each token's rows: see combine.cuh. Both inputs are packed, and the places are those of route.py."""

import math
from functools import cache
from typing import Any

from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Definitions, Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType, compute_type, dtype_of
from gemmery.problem.routines import Routine

THREADS = 128
_ARRAYS = ("rows", "places", "out")
_PARAMS = Struct("Params", **dict.fromkeys(_ARRAYS, "u64"), choices="u32", runs="u32", blocks_per_token="u32")


@cache
def _source(element: DType, vector: int) -> Source:
    constants: Definitions = {"Element": element, "Sum": compute_type(element), "VECTOR": vector}
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 4}, Combining=constants)
    return Source.assemble("gemmery_combine", "routines/combine.cuh", _PARAMS, provided)


def emit(launches: LaunchList, routine: Routine) -> None:
    (rows, places), (tokens, width) = routine.inputs, routine.outs[0].shape
    if tokens * width:
        vector = math.gcd(rows.vector(-1), width)
        blocks = ceil_div(width // vector, THREADS)
        values = {name: Address(buffer) for buffer, name in enumerate(_ARRAYS)}
        sizes = {"choices": places.shape[1], "runs": width // vector, "blocks_per_token": blocks}
        launches.append(Launch(_source(rows.dtype, vector), _PARAMS.pack(values | sizes), tokens * blocks, THREADS))


def on_host(rows: Any, places: Any, out: Any) -> None:
    out[...] = rows[places].sum(axis=1, dtype=compute_type(dtype_of(rows.dtype, "x")).numpy)
