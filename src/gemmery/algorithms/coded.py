"""What a product with 4-bit weights needs beside the mainloop.

One that decodes takes act-order weights as they lie, and A's columns are put in their order. For any other, the weights
are first expanded into the workspace.
"""

from gemmery.algorithms.direct import direct
from gemmery.algorithms.packed import packs_for
from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.operands.pack import Pack, Writer
from gemmery.problem.problem import Gather, Problem


def coded(problem: Problem, mainloop: Mainloop) -> Steps | None:
    if not (own := problem.bs[0].coded) or isinstance(steps := direct(problem, mainloop), str):
        return None
    a, *bs = packs_for(steps, mainloop)
    if not mainloop.decodes:
        from gemmery.kernels.operands.expand import Expansion  # Most programs never need it.

        bs = [Expansion.to(b, problem.a.view.dtype) for b in problem.bs]
    elif own.order:
        gathered = problem.a._replace(gather=Gather(own.order.with_axes(-1), along_k=True, bound=problem.k))
        a = Pack.of(gathered, Writer.plain(steps.elements[0]), -1)
    return steps.after([a, *bs]) if a or any(bs) else None
