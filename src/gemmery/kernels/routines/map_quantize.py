"""Quantises an element-wise program's results to e4m3: see map_quantize.cuh and problem/map_quantize.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmery.expr.program import Program
from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.routines.strided import STRIDED, common_vector, strided_values
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Definitions, Source, define_struct, structs
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import BF16, E4M3, F32, DType
from gemmery.problem.epilogue_types import EpilogueTypes, epilogue_types
from gemmery.problem.map_quantize import COLUMN, COLUMNS, INDEX, MATRIX, ROWS, SCALES, SPANS, SUMS, Target
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.problem.rounding import round_to, scale_for
from gemmery.problem.routines import Routine

THREADS, RUN = 256, 16
SLOT_BYTES = SCALE_BLOCK * SCALE_BLOCK * BF16.size


class _Input(NamedTuple):
    """Its arrays are views, or NumPy's."""

    values: Any
    factors: Any


class _Output(NamedTuple):
    way: str
    result: int
    place: int
    """Among the results that share its arrays."""
    codes: Any
    scales: Any


def _inputs(roles: Sequence[str], arrays: Sequence[Any]) -> list[_Input]:
    found: list[_Input] = []
    for role, array in zip(roles, arrays, strict=True):
        if role == SCALES:
            found[-1] = found[-1]._replace(factors=array)
        elif role in (MATRIX, COLUMN):
            found.append(_Input(array, None) if role == MATRIX else _Input(None, array))
    return found


def _outputs(targets: Sequence[Target], arrays: Sequence[Any]) -> Iterator[_Output]:
    each = iter(arrays)
    for way, results in targets:
        codes, scales = None if way == SUMS else next(each), next(each)
        yield from (_Output(way, result, place, codes, scales) for place, result in enumerate(results))


def types_of(routine: Routine) -> EpilogueTypes:
    return _types(routine.program, len(_inputs(routine.settings[0], routine.inputs)))


def _types(program: Any, inputs: int) -> EpilogueTypes:
    return epilogue_types(program, F32, inputs, (), (F32,))


@lru_cache(maxsize=256)
def _source(
    program: Program,
    numbers: int,
    inputs: tuple[tuple[DType | None, int, DType | None], ...],
    outputs: tuple[tuple[str, int], ...],
    vector: int,
) -> Source:
    functions, types, ways = Functions(), _types(program, len(inputs)), [way for way, _ in outputs]
    statements, results = functions.body(program, types, "input({})")
    mapping: Definitions = {
        "INPUTS": len(inputs),
        "RESULTS": len(program.results),
        "OUTPUTS": len(outputs),
        "SLOTS": ways.count(COLUMNS),
        "VECTOR": vector,
        "IN_FLIGHT": 4 if len(inputs) == 1 and inputs[0][1] >= 8 else 2 if min(x[1] for x in inputs) >= 8 else 1,
    }
    text = ["#include <Params>", define_struct("Mapping", mapping), functions.ops()]
    text += ["template <int I> struct Input;", "template <int I> struct Output;"]
    for index, (element, own, factor) in enumerate(inputs):
        members: Definitions = {"Element": element or E4M3, "VECTOR": own, "Factor": factor or F32}
        has = {"HAS_VALUES": element is not None, "HAS_FACTOR": factor is not None}
        text.append("template <> " + define_struct(f"Input<{index}>", {**members, **has}))
    for index, (way, result) in enumerate(outputs):
        members = {"BY_ROWS": way == ROWS, "BY_COLUMNS": way == COLUMNS, "SLOT": ways[:index].count(COLUMNS)}
        text.append("template <> " + define_struct(f"Output<{index}>", {**members, "RESULT": result}))
    text.append(
        f"template <class Inputs> DEVICE Vector<{types.results.cuda}, Mapping::RESULTS> "
        f"program(const Params& params, Inputs input) {{\n{'  const auto& numbers = params.numbers;' * bool(numbers)}\n"
        f"{statements}  return {{{results}}};\n}}\n"
    )
    params = Struct(
        "Params",
        **dict.fromkeys(("values", "factors"), (STRIDED, len(inputs))),
        **dict.fromkeys(("codes", "scales"), (STRIDED, len(outputs))),
        **dict.fromkeys(("index", "spans"), "u64"),
        **dict.fromkeys(("rows", "width", "across"), "int"),
        numbers=(types.numbers.cuda, numbers),
    )
    provided = structs(Block={"THREADS": THREADS, "RESIDENT": 2}) | {"Mapping": "\n".join(text)}
    return Source.assemble("gemmery_map_quantize", "routines/map_quantize.cuh", params, provided)


def _shifted(view: Any, rows: int, columns: int) -> dict[str, Any]:
    found = strided_values(view)
    return found | {"address": Address(view.buffer, view.offset + rows * found["down"] + columns * found["across"])}


def emit(launches: LaunchList, routine: Routine) -> None:
    (roles, targets), first = routine.settings, routine.inputs[0]
    inputs, outputs = _inputs(roles, routine.inputs), list(_outputs(targets, routine.outs))
    named = dict(zip(roles, routine.inputs, strict=True))
    rows, width = named.get(INDEX, first).shape[0], first.shape[1]
    down = named[SPANS].shape[0] if SPANS in named else ceil_div(rows, SCALE_BLOCK)
    if not rows * (across := ceil_div(width, SCALE_BLOCK)):
        return
    codes, scales = [], []
    for way, _, place, of_codes, of_scales in outputs:
        start = place * across * SCALE_BLOCK
        codes.append(of_codes and _shifted(of_codes, *((start, 0) if way == COLUMNS else (0, start))))
        scales.append(_shifted(of_scales, *((0, start) if way == COLUMNS else (place * across, 0))))
    values = {
        "values": [each.values and strided_values(each.values) for each in inputs],
        "factors": [each.factors and strided_values(each.factors) for each in inputs],
        "codes": codes,
        "scales": scales,
        **{role: Address(named[role].buffer) for role in (INDEX, SPANS) if role in named},
        "rows": rows,
        "width": width,
        "across": across,
    }
    for each, own in zip(inputs, values["factors"], strict=True):  # type: ignore[call-overload]
        if each.values is None:
            own["across"] = 0
    kinds = tuple((x and x.dtype, common_vector(x) if x else RUN, factors and factors.dtype) for x, factors in inputs)
    ways = tuple((each.way, each.result) for each in outputs)
    source = _source(routine.program, routine.numbers, kinds, ways, math.gcd(width, RUN))
    shared = SLOT_BYTES * sum(each.way == COLUMNS for each in outputs)
    launches.append(Launch(source, source.params.pack(values), down * across, THREADS, shared))


def _quantized(lines: Any) -> tuple[Any, Any]:
    """Of a matrix of whole blocks. The scales come transposed."""
    blocks = round_to(lines, BF16).astype(np.float32).reshape(len(lines), lines.shape[1] // SCALE_BLOCK, SCALE_BLOCK)
    scales = scale_for(np.where(np.isfinite(blocks), np.abs(blocks), 0).max(axis=-1, keepdims=True), E4M3)
    return round_to(blocks / scales, E4M3).reshape(lines.shape), scales[..., 0].T


def on_host(routine: Routine, evaluate: Callable[[list[Any]], list[Any]], *arrays: Any) -> None:
    (roles, targets), given = routine.settings, arrays[: len(routine.inputs)]
    named, width = dict(zip(roles, given, strict=True)), given[0].shape[1]
    inputs, padded_width = [], ceil_div(width, SCALE_BLOCK) * SCALE_BLOCK
    for values, factors in _inputs(roles, given):
        if values is not None and factors is not None:
            values = values.astype(np.float32) * factors.repeat(SCALE_BLOCK, axis=1)[:, :width]
        inputs.append((factors if values is None else values).astype(np.float32)[named.get(INDEX, ...)])
    rows = len(inputs[0])
    if SPANS in named:
        tiles, offsets = np.nonzero(np.arange(SCALE_BLOCK) < named[SPANS][:, 2:3])
        places, padded_rows = tiles * SCALE_BLOCK + offsets, len(named[SPANS]) * SCALE_BLOCK
    else:
        places, padded_rows = np.arange(rows), ceil_div(rows, SCALE_BLOCK) * SCALE_BLOCK
    results, live = evaluate(inputs), len(places)
    for way, result, place, codes, scales in _outputs(targets, arrays[len(given) :]):
        matrix = np.zeros((padded_rows if way == COLUMNS else rows, padded_width), np.float32)
        lines = places if way == COLUMNS else slice(live)
        matrix[lines, :width] = np.broadcast_to(results[result], (rows, width))[:live]
        own = slice(place * padded_width, (place + 1) * padded_width)
        blocks = slice(own.start // SCALE_BLOCK, own.stop // SCALE_BLOCK)
        if way == COLUMNS:
            codes[own], scales[:, own] = _quantized(matrix.T)
        elif way == ROWS:
            codes[:, own], scales[blocks] = _quantized(matrix)
        else:
            scales[blocks] = matrix.reshape(rows, padded_width // SCALE_BLOCK, SCALE_BLOCK).sum(axis=-1).T
