"""A large column-major complex A by a few columns, with no copy of either.

A's memory is a real matrix of twice the rows. Its products with B's two parts go to the workspace, and an
element-wise kernel then adds them in pairs and runs the epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.workspace import bytes_of
from gemmery.algorithms.swapped import orientations
from gemmery.expr.operators import ADD, NEGATE
from gemmery.expr.program import INPUT, Program, Recorder
from gemmery.kernels.epilogue.elementwise import elementwise_launch
from gemmery.kernels.mainloops.base import SHORT_LINE
from gemmery.problem.complex_values import CONJUGATED_PARTS, parts_of
from gemmery.problem.problem import MAX_EXTENT, Operand, Problem
from gemmery.problem.products.dense import Dense
from gemmery.problem.view import WORKSPACE, View

_BOTH = Program(((INPUT, (0,)), (INPUT, (1,))), (0, 1))


def is_as_it_lies(problem: Problem, operand: Operand) -> bool:
    """Whether its memory holds its values, or their conjugates."""
    return operand.view.dtype is problem.element and operand.function in (None, CONJUGATED_PARTS) and not operand.gather


def _sums(problem: Problem) -> View:
    return View.packed(WORKSPACE, problem.compute, (*problem.batch, 2 * problem.m, problem.n))


def suits(problem: Problem, room: int) -> bool:
    """Copying A must cost more than the second launch and its traffic."""
    return (
        problem.product == Dense()
        and len(problem.bs) == 2
        and problem.reads_operands
        and not problem.batch_invariant
        and all(is_as_it_lies(problem, operand) for operand in problem.operands)
        and problem.a.view.strides[-2] == 1
        and problem.n < SHORT_LINE <= problem.m <= MAX_EXTENT // 2
        and problem.k >= 4 * problem.n
        and 2 * bytes_of(_sums(problem)) <= room
    )


def _adding(problem: Problem) -> Program:
    """It has one unused product. Its last arguments are A's two parts by B's real part, and by B's imaginary part."""
    record, first = Recorder(), 1 + len(problem.args)
    a, b = (operand.function is not None for operand in (problem.a, problem.bs[0]))

    def term(index: int, is_negated: bool) -> int:
        value = record.leaf(INPUT, first + index)
        return record.apply(NEGATE, [value]) if is_negated else value

    def leaf(what: str, index: int) -> int:
        if what != INPUT or index >= 2:
            return record.leaf(what, index - (what == INPUT))
        return record.apply(ADD, [term(1, a), term(2, b)] if index else [term(0, False), term(3, a == b)])

    return record.program(problem.program.run(leaf, record.apply))


def by_columns(recipe: Recipe[Any], problem: Problem) -> None:
    real = parts_of(problem.a.view)[0]
    tall = real.laid_out(real.resized(-2, 2 * problem.m).shape, (*real.strides[:-2], 1, real.strides[-1]))
    bs, sums = list(map(Operand, parts_of(problem.bs[0].view))), [recipe.placed(_sums(problem)) for _ in range(2)]
    product = problem.with_arrays(Operand(tall), bs, sums, ())
    recipe.multiply(replace(product, program=_BOTH, unread_args=frozenset()))

    shape, strides = (*problem.batch, problem.m, problem.n), (*sums[0].strides[:-2], 2 * problem.n, 1)
    terms = [each.sliced(-2, row, 1).laid_out(shape, strides) for each in sums for row in (0, 1)]
    a, b = (Operand(view.resized(-1, 0)) for view in (real, bs[0].view))
    adding = replace(problem.with_arrays(a, [b], problem.outs, [*problem.args, *terms]), program=_adding(problem))
    for part in adding.simplified():
        recipe.run(elementwise_launch(orientations(part)[0].problem), 3 * bytes_of(sums[0]))
