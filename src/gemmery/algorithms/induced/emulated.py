"""precision="emulated": the guard, and then both a scheme's launches and the native ones, of which the GPU runs one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from gemmery.algorithms.induced.guard import Scaling, guard
from gemmery.algorithms.induced.pieces import Pieces
from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.residues import Residues
from gemmery.kernels.spec import KernelSpec
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import F32
from gemmery.problem.problem import Problem
from gemmery.problem.view import View

MIN_K, OLDEST = 512, 80
"""The schemes' error bounds are proven from this K on. Older architectures have no kernels for int8 or bf16 pieces."""


class Scheme(Protocol):
    problem: Problem
    """It may be transposed."""

    def scalings(self) -> tuple[Scaling, Scaling]:
        """Of A, and of the Bs."""

    def emit(self, recipe: Recipe[Any], factors: list[View], native: KernelSpec) -> None: ...


def can_emulate(problem: Problem, target: Target) -> bool:
    """The guard's verdict depends on all rows, so it cannot be batch invariant."""
    product = problem.product
    return (
        problem.k >= MIN_K
        and target.arch >= OLDEST
        and problem.reads_operands
        and not (product.cuts_rows or product.cuts_k or problem.batch_invariant)
        and not any(operand.scale for operand in problem.operands)
    )


def emulate(recipe: Recipe[Any], problem: Problem, native: KernelSpec, natively: Callable[[], None]) -> None:
    """`natively` adds the launches that run where the guard says no. `native` is their product's kernel."""
    scheme: Scheme = Pieces(problem) if problem.element is F32 else Residues(problem)
    flag, factors = guard(recipe, scheme.problem, *scheme.scalings())
    with recipe.only_if(flag, True):
        scheme.emit(recipe, factors, native)
    cycles = recipe.cycles
    with recipe.only_if(flag, False):
        natively()
    recipe.cycles = cycles + recipe.constants.packing.launch
