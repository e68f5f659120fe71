"""Packs each operand that the mainloop cannot take as it lies. Packing is quadratic, and the product cubic."""

from gemmery.algorithms.direct import direct
from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.operands.pack import Pack, Writer
from gemmery.problem.problem import Problem


def packed(problem: Problem, mainloop: Mainloop) -> Steps | None:
    """A group's members are too many to pack, and a gathered operand is never copied. Threads convert those."""
    if problem.product.is_group or isinstance(steps := direct(problem, mainloop), str):
        return None
    packs = packs_for(steps, mainloop)
    return steps.after(packs) if any(packs) else None


def packs_for(steps: Steps, mainloop: Mainloop) -> list[Pack | None]:
    """An entry for A and for each B."""
    problem, packs = steps.problem, list[Pack | None]()
    for side, (operands, reuse) in enumerate((((problem.a,), problem.n), (problem.bs, problem.reuse_of_b))):
        element = steps.elements[side]
        inner = mainloop.inner_axis(problem, side, element)
        needed = not operands[0].gather and mainloop.needs_packing(operands, element, inner, reuse)
        axis = mainloop.packed_axis(problem, side, element)
        packs += [Pack.of(operand, Writer.plain(element), axis) if needed else None for operand in operands]
    return packs
