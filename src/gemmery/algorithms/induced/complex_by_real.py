"""A complex product as one real product, with twice the K and two Bs for each: see complex_parts.cuh.

It does the four real multiplications of each complex one, so a small part beside a large one keeps its digits.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from gemmery.algorithms.induced.complex_columns import by_columns, is_as_it_lies, suits
from gemmery.algorithms.induced.panels import panels
from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.runs import FOLDER, Reader, elements_of, reading_launch, sector_lanes
from gemmery.algorithms.induced.workspace import Slot, bytes_of, plane_bytes, planes_like
from gemmery.kernels.epilogue.pairs import are_pairs
from gemmery.kernels.launch import Launch
from gemmery.kernels.parameters import problem_struct
from gemmery.kernels.schedulers.ends import ENDS, ends_values
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schema import Address, Struct
from gemmery.kernels.source import Source, define_struct
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import I64
from gemmery.problem.problem import Operand, Problem
from gemmery.problem.view import WIDEST_ACCESS, WORKSPACE, View

THREADS = 128


def with_paired_sink(problem: Problem) -> Problem:
    """Where all its outputs are complex and are only stored."""
    product = problem.product
    stores_pairs = product.sink == "store" and not product.quantized and are_pairs(problem.outs)
    return replace(problem, product=replace(product, sink="pairs")) if stores_pairs else problem


def _reads_a_in_place(problem: Problem) -> bool:
    return is_as_it_lies(problem, problem.a) and problem.a.view.is_contiguous(-1)


def _traffic(problem: Problem) -> int:
    """In elements. B is read, written twice over and read again, and columns of the result are stored in pieces."""
    of_a = elements_of(problem.a.view) * (1 if _reads_a_in_place(problem) else 3)
    of_result = problem.matrices * problem.m * problem.n * (4 if problem.outs[0].inner_axis == -2 else 1)
    return of_a + 5 * elements_of(problem.bs[0].view) + of_result


def _oriented(problem: Problem) -> Problem:
    if len(problem.bs) > 2 or not problem.product.swaps or problem.batch_invariant:
        return problem
    return min(problem, problem.swapped(), key=_traffic)


def _layouts(problem: Problem, in_place: bool) -> list[View | None]:
    """Of the planes of A, unless it is read in place, and of each B."""
    a, *bs = (
        planes_like(operand.view, 1 + bool(index), problem.compute, operand.view.shape[-2], 2 * problem.k)
        for index, operand in enumerate((problem.a, *problem.bs[::2]))
    )
    return [None if in_place else a, *bs]


def _lay_out(recipe: Recipe[Any], problem: Problem, operand: Operand, planes: View, sign: int) -> None:
    view, own = operand.view, define_struct("Own", {"PLANES": planes.shape[0]})
    reader = Reader("complex_parts", WIDEST_ACCESS // problem.element.size, sector_lanes(view), own)
    more = {"plane_stride": plane_bytes(planes), "sign": sign}
    launch = reading_launch(reader, problem, operand, planes.at(0, 0), more=more)
    recipe.run(launch, elements_of(view) * view.dtype.size + bytes_of(planes))


@cache
def _doubling() -> Source:
    params = Struct("Params", problem=problem_struct(1, 1, 0), ends=ENDS, target="u64")
    return Source.assemble("gemmery_double_ends", f"{FOLDER}/double_ends.cuh", params, helper_definitions(THREADS, 1))


def _with_doubled_slices(recipe: Recipe[Any], problem: Problem) -> Problem:
    if not (problem.product.cuts_k and problem.ends):
        return replace(problem, product=problem.product.along_longer_k(2))
    ends, source = recipe.placed(View(WORKSPACE, I64, problem.ends.shape, (1,))), _doubling()
    assert ends.offset == 0, "schedulers read ends from the start of a buffer"
    params = source.params.pack({"ends": ends_values(problem), "target": Address(WORKSPACE)})
    recipe.run(Launch(source, params, ceil_div(ends.shape[0], THREADS), THREADS))
    return replace(problem, ends=ends)


def by_real(recipe: Recipe[Any], problem: Problem) -> None:
    problem = _oriented(replace(problem, precision=None))
    if suits(problem, recipe.room):
        by_columns(recipe, problem)
        return
    problem = _with_doubled_slices(recipe, with_paired_sink(problem))
    reads, slots = problem.reads_operands and problem.k > 0, list[Slot | None]()
    in_place = _reads_a_in_place(problem)

    def workspace_of(panel: Problem) -> int:
        return reads * sum(map(bytes_of, filter(None, _layouts(panel, in_place))))

    for panel in panels(problem, workspace_of, recipe.room):
        layouts, a = _layouts(panel, in_place), panel.a
        slots = slots or [recipe.slot(each) if each and reads else None for each in layouts]
        sign, real = -1 if a.function and in_place else 1, list[Operand]()
        for operand, planes, slot in zip((a, *panel.bs[::2]), layouts, slots, strict=True):
            if planes is None:
                strides = (*(2 * stride for stride in a.view.strides[:-1]), 1)
                view = a.view._replace(dtype=panel.compute, strides=strides).resized(-1, 2 * panel.k)
                real.append(Operand(view))
                continue
            planes = slot.place(planes) if slot else planes
            if slot and slot.takes(operand):
                _lay_out(recipe, panel, operand, planes, sign)
            real += [Operand(planes.at(0, index)) for index in range(planes.shape[0])]
        recipe.multiply(panel.with_arrays(real[0], real[1:], panel.outs, panel.args))
