"""Scales the rows of the operands, and has the GPU decide whether emulation keeps the error bound for their values.

docs/emulated.md states what a scheme must promise, and proves the criterion.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.runs import FOLDER, Reader, elements_of, reading_launch
from gemmery.expr.operators import ADD, MULTIPLY
from gemmery.expr.program import INPUT, Recorder
from gemmery.kernels.epilogue.thread_map import WARP
from gemmery.kernels.launch import Launch
from gemmery.kernels.operands.pack import packed_like
from gemmery.kernels.parameters import grid_struct, grid_values, matrix_values, problem_struct
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, structs
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import F64, DType
from gemmery.problem.problem import Operand, Problem
from gemmery.problem.view import WIDEST_ACCESS, View

_STATISTICS = DType("statistics", "statistics", "", 32)
SUMMARY_BYTES = 40
MAX_SUMMARIES = 512
"""Of one operand."""
MAX_SPAN = 8192
"""So that a span's sums in f32 are off by 2⁻¹⁰ at most, and its logarithms fit 32 bits."""
BUSY_WARPS = 8192
"""About so many keep a large GPU's memory busy."""


class Scaling(NamedTuple):
    """How a scheme wants an operand's rows. With neither `norm` nor `exponent` they stay as they are."""

    floor: float
    """In a scaled row, smaller magnitudes have the absolute error that this one may have."""
    range: int
    """The exponent of a row's largest magnitude must be within this of 0."""
    norm: float = 0
    """A scaled row's 2-norm lies between half of this and this."""
    exponent: int = 0
    """Or its largest magnitude has this exponent."""


def distinct_operands(problem: Problem) -> tuple[Operand, ...]:
    return problem.a, *problem.bs[:: 1 + bool(problem.element.part)]


@cache
def _scaling_source(real: DType, batch_rank: int) -> Source:
    rule = {"floor": "double", "range": "int", "norm": "double", "exponent": "int"}
    params = Struct(
        "Params", problem=problem_struct(batch_rank, 1, 0), grid=grid_struct(batch_rank), summaries="u64", **rule
    )
    provided = helper_definitions(WARP, batch_rank, (WARP, 1, 1)) | structs(Own={"Real": real})
    return Source.assemble("gemmery_scale_rows", f"{FOLDER}/scale_rows.cuh", params, provided)


@cache
def _deciding_source() -> Source:
    fields = {"summaries": "u64", "flag": "u64", "of_a": "u32", "count": "u32", "exponents": "int"}
    params = Struct("Params", problem=problem_struct(1, 1, 0), **fields)
    return Source.assemble("gemmery_decide", f"{FOLDER}/decide.cuh", params, helper_definitions(WARP, 1))


def _measure(recipe: Recipe[Any], problem: Problem, operand: Operand) -> View:
    """Gives the statistics, as (*batch, rows, spans)."""
    view, (rows, k) = operand.view, operand.view.shape[-2:]
    if view.inner_axis == -1:
        reader, grain = Reader("measure", WIDEST_ACCESS // view.dtype.size, 1), 1024
    else:
        reader, grain = Reader("measure", 16 if view.dtype.size < 8 else 8, WARP), 128
    warps = math.prod(view.own_batch) * ceil_div(rows, reader.row_lanes)
    span = min(MAX_SPAN, round_up(ceil_div(k, ceil_div(BUSY_WARPS, warps)), grain))
    statistics = recipe.placed(packed_like(view, _STATISTICS, rows, ceil_div(k, span), -2))
    launch = reading_launch(reader, problem, operand, statistics, more={"span": span})
    recipe.run(launch, elements_of(view) * view.dtype.size)
    return statistics


def guard(recipe: Recipe[Any], problem: Problem, of_a: Scaling, of_bs: Scaling) -> tuple[Address, list[View]]:
    """Gives the flag, and for A and each B the reciprocals of its rows' scales, as (*batch, rows, 1)."""
    operands, launches = distinct_operands(problem), recipe.launches
    flag, summaries = launches.reserve(4), launches.reserve(len(operands) * MAX_SUMMARIES * SUMMARY_BYTES)
    factors = [recipe.placed(packed_like(x.view, problem.compute, x.view.shape[-2], 1, -2)) for x in operands]
    counts: list[int] = []
    for operand, factor in zip(operands, factors, strict=True):
        with launches.reusing():
            statistics = _measure(recipe, problem, operand)
        (rows, spans), source = statistics.shape[-2:], _scaling_source(problem.compute, len(problem.batch))
        grid = grid_values(ceil_div(rows, WARP), 1, 1, operand.view.own_batch)
        arrays = {"a": matrix_values(statistics), "b": [matrix_values(factor)]}
        values = {
            "problem": {**arrays, "m": rows, "n": spans, "k": problem.k},
            "grid": grid,
            "summaries": summaries._replace(offset=summaries.offset + sum(counts) * SUMMARY_BYTES),
            **(of_bs if counts else of_a)._asdict(),
        }
        counts.append(min(MAX_SUMMARIES, grid["tiles"]))
        recipe.run(Launch(source, source.params.pack(values), counts[-1], WARP))
    # No sum of the native kernel can overflow either, so the two agree on what is finite.
    exponents = (1023 if problem.compute is F64 else 127) - problem.k.bit_length() - 4
    values = {"problem": {"k": problem.k}, "summaries": summaries, "flag": flag, "exponents": exponents}
    source = _deciding_source()
    recipe.run(Launch(source, source.params.pack(values | {"of_a": counts[0], "count": sum(counts)}), 1, WARP))
    return flag, factors


def unscaled(problem: Problem, factors: Sequence[View], terms: int = 1) -> Problem:
    """With a program that first undoes the scales. `factors` become its last arguments.

    Each B may become several `terms`, the largest first, whose accumulators it adds.
    """
    shape, products, record = (*problem.batch, problem.m, problem.n), len(problem.bs), Recorder()
    first = products * terms + len(problem.args)

    def leaf(what: str, index: int) -> int:
        if what != INPUT or index >= products:
            return record.leaf(what, index + (what == INPUT) * products * (terms - 1))
        value, *larger = (record.leaf(INPUT, index * terms + term) for term in reversed(range(terms)))
        for term in larger:
            value = record.apply(ADD, [value, term])
        for factor in (0, 1 + index * (len(factors) - 1) // products):
            value = record.apply(MULTIPLY, [value, record.leaf(INPUT, first + factor)])
        return value

    by_row = [view.laid_out(view.shape, (*view.strides[:-1], 0)) for view in factors]
    args = [(view.transposed if index else view).broadcast(shape, "a scale") for index, view in enumerate(by_row)]
    program = record.program(problem.program.run(leaf, record.apply))
    return replace(problem, args=(*problem.args, *args), program=program)


def factors_of(panel: Problem) -> list[View]:
    """Those that `unscaled` gave its problem, again with a row for each of the operand's."""
    own = panel.args[-len(distinct_operands(panel)) :]
    return [view.transposed if index else view for index, view in enumerate(own)]
