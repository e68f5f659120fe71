"""The sinks of complex results: see pairs.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from gemmery.kernels.epilogue.base import Access, Sink
from gemmery.kernels.epilogue.mirror import Mirror
from gemmery.problem.dtypes import complex_type
from gemmery.problem.problem import Problem
from gemmery.problem.view import View

if TYPE_CHECKING:
    from gemmery.kernels.spec import KernelSpec


def are_pairs(outs: Sequence[View]) -> bool:
    """Whether they are the parts of complex arrays."""
    return list(outs[1::2]) == [real._replace(offset=real.offset + real.dtype.size) for real in outs[::2]]


class Pairs(Sink):
    header, struct = "epilogue/pairs.cuh", "PairSink"

    def suits(self, spec: KernelSpec) -> bool:
        return not spec.store.offers_pieces

    def access(self, problem: Problem, index: int) -> Access:
        real = problem.outs[index // 2 * 2]
        whole = real._replace(dtype=complex_type(real.dtype), strides=tuple(each // 2 for each in real.strides))
        return Access(real.dtype, False, math.gcd(whole.vector(-1), whole.shape[-1]))


class Hermitian(Pairs, Mirror):
    struct = "HermitianSink"

    def finish(self, outs: Sequence[NDArray[Any]]) -> None:
        super().finish(outs)
        for row in range(outs[1].shape[-1]):
            outs[1][..., row, row] = 0
            outs[1][..., row, row + 1 :] *= -1  # NumPy 2.4's `negative` misreads some strides when it writes in place.
