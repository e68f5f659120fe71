"""The product alone, on the operands as they lie."""

from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.problem.dtypes import FP8
from gemmery.problem.problem import MODULAR, PROMOTED, SMALL_FIRST, Problem


def direct(problem: Problem, mainloop: Mainloop) -> Steps | str:
    if isinstance(elements := mainloop.elements(_widened(problem)), str):
        return elements
    if (precision := problem.precision) in (MODULAR, PROMOTED, SMALL_FIRST) and not mainloop.uses_tensor_cores:
        return "the error bound of an emulated product is proven for tensor cores, whose sums are promoted"
    promoted = (elements[0] in FP8 and precision != "fast_accumulate") or precision in (PROMOTED, SMALL_FIRST)
    tf32 = precision == "tf32" and mainloop.uses_tensor_cores
    return Steps(problem, elements, promoted, tf32, small_sixths=4 * (precision == SMALL_FIRST))


def _widened(problem: Problem) -> Problem:
    """Mainloops go by A's type, and convert an operand of a narrower one as they copy or pack it."""
    if (element := problem.element) is problem.a.view.dtype:
        return problem
    a = problem.a._replace(view=problem.a.view._replace(dtype=element))
    return problem.with_arrays(a, problem.bs, problem.outs, problem.args)
