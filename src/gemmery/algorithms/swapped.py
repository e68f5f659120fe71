"""Computes Dᵀ = Bᵀ·Aᵀ in place of D = A·B. Any other algorithm may follow."""

from typing import NamedTuple

from gemmery.problem.problem import Problem


class Orientation(NamedTuple):
    problem: Problem
    swapped: bool


def orientations(problem: Problem) -> list[Orientation]:
    """First the one whose outputs are row-major."""
    given, (a, b, *others) = Orientation(problem, False), problem.operands
    if others or not problem.product.swaps or problem.batch_invariant or a.view.dtype.size != b.view.dtype.size:
        return [given]
    swapped = Orientation(problem.swapped(), True)
    column_major = problem.outs[0].strides[-2] == 1 and problem.n > 1
    return [swapped, given] if column_major else [given, swapped]
