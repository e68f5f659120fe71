"""The launches that fold the rows of a matrix: see finish.cuh."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import NamedTuple

from gemmery.expr.reductions import KINDS
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.parameters import grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.ends import ENDS, ends_values
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Definitions, Source, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Problem
from gemmery.problem.view import WORKSPACE, View, packed_strides

MIN_THREADS, MAX_TEAM, MIN_ACROSS = 256, 128, 8
ENTRIES_PER_MEMBER = 8
CHUNK = 8192
"""The most entries that one team folds."""


class Fold(NamedTuple):
    kind: str
    value: DType
    """In which it computes."""

    @property
    def state(self) -> DType:
        return _state(self.value, 1 if self.kind in ("sum", "max", "min") else 2)


@cache
def _state(value: DType, count: int) -> DType:
    return DType("a state", "state", f"Vector<{value.cuda}, {count}>", count * value.size)


class Groups(NamedTuple):
    """Of ragged rows."""

    problem: Problem
    band: int
    """How many of a group's rows each entry stands for."""
    spare: int
    """How many entries each group may leave unused."""


def scratch(launches: LaunchList, dtype: DType, shape: tuple[int, ...]) -> View:
    """A packed array in the workspace."""
    offset = launches.reserve(math.prod(shape) * dtype.size).offset
    return View(WORKSPACE, dtype, shape, packed_strides(shape), 0, offset)


@lru_cache(maxsize=256)
def _source(fold: Fold, source: DType, target: DType, vector: int, batch_rank: int) -> Source:
    constants: Definitions = {
        "KIND": KINDS.index(fold.kind),
        "Value": fold.value,
        "Source": source,
        "Target": target,
        "READS_STATES": source is fold.state,
        "WRITES_STATES": target is fold.state,
        "VECTOR": vector,
    }
    sizes = dict.fromkeys(("team", "across", "team_first", "chunk", "length", "band", "spare"), "int")
    params = Struct(
        "Params", problem=problem_struct(batch_rank, 1, 0), grid=grid_struct(batch_rank), ends=ENDS, **sizes
    )
    provided = helper_definitions(MAX_TEAM * MIN_ACROSS, batch_rank, resident=1) | structs(Finishing=constants)
    return Source.assemble("gemmery_finish", "epilogue/finish.cuh", params, provided)


def emit_folding(launches: LaunchList, fold: Fold, source: View, target: View, groups: Groups | None = None) -> None:
    """From (*batch, rows, entries) to the first column of (*batch, rows, any). The order depends only on `entries`."""
    *batch, rows, entries = source.shape
    if not math.prod(batch) * rows:
        return
    chunks = 1 if groups else max(1, ceil_div(entries, CHUNK))
    written = target if chunks == 1 else scratch(launches, fold.state, (*batch, rows, chunks))
    typical = ceil_div(entries, batch[0]) if groups else entries
    team = min(MAX_TEAM, 1 << max(0, ceil_div(typical, ENTRIES_PER_MEMBER) - 1).bit_length())
    across = max(MIN_ACROSS, MIN_THREADS // team)
    vector = math.gcd(source.vector(-2), rows, 4) if source.dtype.size <= 2 and entries else 1
    grid = grid_values(ceil_div(rows, across * vector), chunks, 1, batch)
    values = {
        "problem": {"a": matrix_values(source), "b": [matrix_values(written)], "m": rows, "n": chunks, "k": entries},
        "grid": grid,
        "team": team,
        "across": across,
        "team_first": int(source.strides[-1] == 1),
        "chunk": CHUNK,
    }
    if groups:
        values |= {"ends": ends_values(groups.problem), "length": groups.problem.m}
        values |= {"band": groups.band, "spare": groups.spare}
    kernel, threads = _source(fold, source.dtype, written.dtype, vector, len(batch)), team * across
    launches.append(
        Launch(kernel, kernel.params.pack(values), grid["tiles"], threads, threads * vector * fold.state.size)
    )
    if chunks > 1:
        emit_folding(launches, fold, written, target)
