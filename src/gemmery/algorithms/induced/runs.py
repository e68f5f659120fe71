"""The launches of the kernels that read an operand through runs.cuh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gemmery.expr.program import Program
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch
from gemmery.kernels.parameters import gather_values, grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Struct
from gemmery.kernels.source import Definitions, Source, define_struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType, compute_type
from gemmery.problem.epilogue_types import epilogue_types
from gemmery.problem.problem import Operand, Problem
from gemmery.problem.view import SECTOR, View

FOLDER = "../algorithms/induced"
WARPS = 4


class Reader(NamedTuple):
    """A kernel, less what depends on its operand."""

    name: str
    """Of its header too."""
    length: int
    """Of a thread's run."""
    row_lanes: int
    own: str = ""
    """The text of its `#include <Own>`."""


def sector_lanes(view: View) -> int:
    """The fewest row lanes whose loads take whole sectors."""
    return 1 if view.inner_axis == -1 else min(8, SECTOR // view.dtype.size)


def elements_of(view: View) -> int:
    return math.prod(view.own_batch) * view.shape[-2] * view.shape[-1]


@lru_cache(maxsize=256)
def _source(
    reader: Reader, constants: tuple[tuple[str, Any], ...], function: Program | None, batch_rank: int, numbers: int
) -> Source:
    own, functions, methods = dict(constants), Functions(), []
    if function:
        types = epilogue_types(function, own["Compute"], own["SOURCE_PARTS"], (), ())
        statements, results = functions.body(function, types, "x[{}]")
        value = "Vector<Compute, SOURCE_PARTS>"
        results = ", ".join(f"Compute({each})" for each in results.split(", "))
        methods = [
            f"static DEVICE {value} map(const Real* numbers, {value} x) {{\n{statements}  return {{{results}}};\n}}"
        ]
    tile, run_bytes = (WARPS * reader.row_lanes, 1, 1), reader.length * own["Real"].size * own["PARTS"]
    resident = 8 if run_bytes <= 64 and not function else 5  # Left alone, the compiler takes registers for nothing.
    provided = helper_definitions(WARPS * WARP, batch_rank, tile, resident=resident) | {
        "Runs": "#include <Functions>\n" + define_struct("Runs", own, methods),
        "Functions": functions.ops(),
        "Own": reader.own,
    }
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, 1, 1, own["GATHERS_ROWS"] or own["GATHERS_K"]),
        grid=grid_struct(batch_rank),
        plane_stride="i64",
        span="int",
        rows="int",
        sign="int",
        numbers=(own["Real"].cuda, numbers),
    )
    return Source.assemble(f"gemmery_{reader.name}", f"{FOLDER}/{reader.name}.cuh", params, provided)


def _constants(reader: Reader, operand: Operand, element: DType) -> Definitions:
    view, gather = operand.view, operand.gather
    gathers_k, source = bool(gather and gather.along_k), view.dtype.part or view.dtype
    return {
        "Real": element.part or element,
        "PARTS": 1 + bool(element.part),
        "Source": source,
        "SOURCE_PARTS": 1 + bool(view.dtype.part),
        "Compute": compute_type(source),
        "LENGTH": reader.length,
        "ROW_LANES": reader.row_lanes,
        "CONTIGUOUS": view.strides[-1] == 1,
        "VECTOR": 1 if gathers_k else math.gcd(view.vector(-1), view.shape[-1], reader.length),
        "MAPPED": operand.function is not None,
        "GATHERS_ROWS": bool(gather) and not gathers_k,
        "GATHERS_K": gathers_k,
        "Index": gather.indices.dtype if gather else "int",
    }


def reading_launch(
    reader: Reader,
    problem: Problem,
    operand: Operand,
    target: View,
    scales: View | None = None,
    more: Mapping[str, int] = {},
) -> Launch:
    """A block takes `span` of K, by default one run for each lane. The kernel covers `rows` by `width` of the operand.

    `more` may give those three, and the kernel's other parameters.
    """
    view, batch, given = operand.view, operand.view.own_batch, dict(more)
    constants = tuple(_constants(reader, operand, problem.element).items())
    source = _source(reader, constants, operand.function, len(batch), problem.numbers)
    (m, k), width = view.shape[-2:], given.pop("width", view.shape[-1])
    given = {"rows": m, "span": WARP // reader.row_lanes * reader.length} | given
    grid = grid_values(ceil_div(given["rows"], WARPS * reader.row_lanes), ceil_div(width, given["span"]), 1, batch)
    arrays = {"a": matrix_values(view), "b": [matrix_values(target)], "arrays": [scales and matrix_values(scales)]}
    if operand.gather:
        arrays["gathers"] = [gather_values(operand.gather)]
    values = {"problem": {**arrays, "m": m, "n": width, "k": k}, "grid": grid, **given}
    return Launch(source, source.params.pack(values), grid["tiles"], WARPS * WARP)
