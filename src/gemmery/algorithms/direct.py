"""The product alone, on the operands as they lie."""

from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.problem.dtypes import FP8
from gemmery.problem.problem import Problem


def direct(problem: Problem, mainloop: Mainloop) -> Steps | str:
    if isinstance(elements := mainloop.elements(problem), str):
        return elements
    promoted = elements[0] in FP8 and problem.precision != "fast_accumulate"
    return Steps(problem, elements, promoted, tf32=problem.precision == "tf32" and mainloop.uses_tensor_cores)
