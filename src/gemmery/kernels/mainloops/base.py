"""What a mainloop must supply before there is a kernel. Its subclass of KernelSpec supplies the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

from gemmery.kernels.config import Config, Triple
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.kernels.target import Target
from gemmery.problem import dtypes
from gemmery.problem.dtypes import DType
from gemmery.problem.problem import Operand, Problem

REUSE_THAT_REPAYS = 256
"""A mainloop that can convert in place still packs an operand that meets this many rows of the other."""
SHORT_LINE = 64
"""With fewer rows than this, lines along M or N would be mostly padding."""
THRESHOLDS = (1, 2, SHORT_LINE, REUSE_THAT_REPAYS)
"""Every size at which a mainloop takes an operand differently. Problems between two of them share their approaches."""
NO_TRUE_F32 = 'its tensor cores take float32 only with precision="tf32" or "bf16x6"'

Spec = TypeVar("Spec", bound=KernelSpec)


class Mainloop(ABC):
    """Where a method gives a string, that is the reason why this mainloop cannot."""

    name: ClassVar[str]
    uses_tensor_cores: ClassVar[bool] = True
    gains_by_swapping: ClassVar[bool] = False
    """Whether its tiles differ so much along M and N that exchanging A and B is worth an estimate."""
    rivals_packing: ClassVar[bool] = False
    """Whether it is worth an estimate where it can read in place what a preferred mainloop must pack."""
    decodes: ClassVar[bool] = False
    """Whether it takes only narrow weights, and 4-bit ones as they lie."""

    @abstractmethod
    def rank(self, problem: Problem) -> int:
        """The lowest one that can run a problem is preferred."""

    @abstractmethod
    def owns(self, instruction: Triple) -> bool: ...

    def refusal(self, target: Target) -> str | None:
        return None

    def complements(self, problem: Problem, after_packing: bool) -> bool:
        """Whether it is worth an estimate, though another is preferred. That one may pack the operands first."""
        return False

    def splits_in_clusters(self, target: Target) -> bool:
        """Whether that is worth an estimate where the caller has not asked for it."""
        return False

    @abstractmethod
    def elements(self, problem: Problem) -> tuple[DType, DType] | str:
        """The types of A and B in shared memory. Every conversion to them is exact."""

    def inner_axis(self, problem: Problem, side: int, element: DType) -> int:
        """The axis along which it would best have the lines of A (0) or B (1): -1 for K, or -2."""
        return -1 if element.size == 1 else problem.operands[side].view.inner_axis

    def packed_axis(self, problem: Problem, side: int, element: DType) -> int:
        """Likewise, where the operand is packed anyway."""
        short = problem.operands[side].view.shape[-2] < SHORT_LINE
        return -1 if short or element.size == 4 else self.inner_axis(problem, side, element)

    @abstractmethod
    def needs_packing(self, operands: Sequence[Operand], element: DType, inner: int, reuse: int) -> bool:
        """For A, or all the Bs, whose elements each meet `reuse` rows of the other."""

    @abstractmethod
    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        """The kernels that obey the Config and are worth an estimate."""


def tensor_core_elements(problem: Problem) -> tuple[DType, DType]:
    """For instructions that take two operands of one type, and no fp8."""
    a = problem.a.view.dtype
    return (dtypes.F16, dtypes.F16) if a in dtypes.FP8 else (a, a)


def is_changed(operand: Operand, element: DType) -> bool:
    return operand.view.dtype is not element or operand.function is not None


def legal(found: Iterable[Spec | str]) -> list[Spec] | str:
    """The kernels among some kernels and refusals. If there are none, the first refusal."""
    found = list(found)
    return [each for each in found if not isinstance(each, str)] or str(found[0])
