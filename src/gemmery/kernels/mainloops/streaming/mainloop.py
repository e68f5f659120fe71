"""What the streaming mainloop takes, and where it is worth an estimate. Its kernels are imported only there."""

from __future__ import annotations

from collections.abc import Sequence

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.mainloops.base import REUSE_THAT_REPAYS, SHORT_LINE, Mainloop
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Operand, Problem


class Streaming(Mainloop):
    name = "streaming"
    uses_tensor_cores = False

    def rank(self, problem: Problem) -> int:
        return 4

    def owns(self, instruction: Triple) -> bool:
        return False

    def complements(self, problem: Problem, after_packing: bool) -> bool:
        """M does not count for a single matrix that needs no packing, so that one short list serves every M."""
        if (
            problem.product.in_tiles
            or problem.bs[0].coded
            or (problem.product.is_symmetric and problem.n >= SHORT_LINE)
        ):
            return False
        thinnest = min(problem.reuse_of_b, problem.n, problem.k)
        is_one_of_many = problem.product.is_group or (problem.matrices > 1 and not problem.product.cuts_rows)
        return (
            (problem.a.view.dtype.size >= 4 and not problem.precision)
            or min(problem.n, problem.k) < SHORT_LINE
            or (is_one_of_many and thinnest < SHORT_LINE)
            or (after_packing and thinnest < REUSE_THAT_REPAYS)
        )

    def elements(self, problem: Problem) -> tuple[DType, DType] | str:
        if any(each.scale or each.gather for each in problem.operands):
            return "it takes no block scales and no gathers"
        if problem.batch_invariant:
            return "the order of its sums follows the operands' alignment, so it is not batch invariant"
        a, b = problem.a.view.dtype, problem.bs[0].view.dtype
        return a, a if problem.bs[0].coded else b

    def inner_axis(self, problem: Problem, side: int, element: DType) -> int:
        return problem.operands[side].view.inner_axis

    def needs_packing(self, operands: Sequence[Operand], element: DType, inner: int, reuse: int) -> bool:
        return False

    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        from gemmery.kernels.mainloops.streaming.teams import candidates

        return candidates(parts, config)
