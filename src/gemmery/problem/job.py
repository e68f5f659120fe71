"""A validated call: one problem, or a group of them, with the layouts of their buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gemmery.errors import ShapeError
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Problem
from gemmery.problem.quantization import Quantization
from gemmery.problem.routines import Routine
from gemmery.problem.signature import GROUPED, Signature
from gemmery.problem.view import View


@dataclass(frozen=True, eq=False)
class Member:
    """One problem, with the views of its buffers as the caller has them: the inputs, then the outputs."""

    problem: Problem | Quantization | Routine
    views: tuple[View, ...]
    outputs: int

    @property
    def outs(self) -> tuple[View, ...]:
        return self.views[-self.outputs :]

    @cached_property
    def dtypes(self) -> list[DType]:
        return [view.dtype.plain for view in self.views]

    def twins(self) -> list[tuple[int, int]]:
        """Pairs of an argument's buffer and an output's that have one layout."""
        if not isinstance(self.problem, Problem):
            return []
        return [
            (arg.buffer, out.buffer)
            for arg in self.problem.args
            for out in self.problem.outs
            if (arg.strides, arg.dtype.size) == (out.strides, out.dtype.size)
        ]


@dataclass(frozen=True, eq=False)
class Job:
    """What a back end runs. Of G members, buffer j of member i is the call's buffer j·G + i."""

    signature: Signature
    members: Sequence[Member]
    own_transpose: bool = False
    """Whether B is A's transpose in the same memory."""

    @property
    def problems(self) -> list[Problem]:
        """Empty for a quantization or a routine."""
        return [member.problem for member in self.members if isinstance(member.problem, Problem)]

    @property
    def grouped(self) -> bool:
        return self.signature.product == GROUPED

    @property
    def outputs(self) -> int:
        """How many of the buffers, the last ones, are written."""
        return len(self.members) * len(self.signature.out_dtypes)

    def views(self) -> list[View]:
        return [view for column in zip(*(member.views for member in self.members), strict=True) for view in column]

    def check_ends(self, addresses: list[int]) -> None:
        """For ends on the host. Kernels check those on the GPU themselves."""
        problem = self.members[0].problem
        if isinstance(problem, Problem) and problem.ends:
            ends = problem.ends.as_numpy(addresses[problem.ends.buffer]).tolist()
            _check_ends(ends, problem.m if problem.product.cuts_rows else problem.k)


def _check_ends(ends: Sequence[int], limit: int) -> None:
    for index, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if not begin <= end <= limit:
            raise ShapeError(
                f"ends[{index}] is {end}, but must lie between {begin} and {limit}: "
                "ends holds each group's cumulative end, not its size"
            )
