"""The registry of algorithms."""

from collections.abc import Callable

from gemmery.algorithms.bf16x6 import bf16x6
from gemmery.algorithms.coded import coded
from gemmery.algorithms.direct import direct
from gemmery.algorithms.packed import packed
from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.problem.problem import Problem

Algorithm = Callable[[Problem, Mainloop], Steps | None]
"""Gives None where it does not apply."""
ALGORITHMS: tuple[Algorithm, ...] = (bf16x6, coded, packed)


def rewrite(problem: Problem, mainloop: Mainloop) -> Steps | str:
    """By the first algorithm that applies, or else directly. A string is the mainloop's refusal."""
    return next(filter(None, (each(problem, mainloop) for each in ALGORITHMS)), None) or direct(problem, mainloop)
