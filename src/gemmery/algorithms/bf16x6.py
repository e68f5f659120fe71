"""f32 on tensor cores: each value as three bf16 pieces, and six of their products, laid end to end along K."""

from gemmery.algorithms.steps import Steps
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.operands.pack import Pack, Writer
from gemmery.problem.dtypes import BF16, F32
from gemmery.problem.problem import MAX_EXTENT, Problem

PIECES = ((2, 0, 1, 1, 0, 0), (0, 2, 1, 0, 1, 0))
"""Which piece of A and of B each of the six products takes, the smallest products first."""


def _writer(side: int) -> Writer:
    digits = sum(piece << 4 * plane for plane, piece in enumerate(PIECES[side]))
    return Writer("../algorithms/bf16x6.cuh", F32, BF16, vector=4, planes=6, constants=(("PIECES", digits),))


def bf16x6(problem: Problem, mainloop: Mainloop) -> Steps | None:
    """Slices of K, members of a group, gathers and block scales cannot be cut into planes, and stay in true f32."""
    if problem.precision != "bf16x6" or not mainloop.uses_tensor_cores or mainloop.decodes:
        return None
    if problem.k > MAX_EXTENT // 8:
        return None
    if problem.product.is_group or problem.product.cuts_k or any(x.scale or x.gather for x in problem.operands):
        return None
    sides = [0] + [1] * len(problem.bs)
    return Steps(problem, (BF16, BF16), promoted=True, small_sixths=5).after(
        [
            Pack.of(operand, _writer(side), mainloop.packed_axis(problem, side, BF16))
            for side, operand in zip(sides, problem.operands, strict=True)
        ]
    )
