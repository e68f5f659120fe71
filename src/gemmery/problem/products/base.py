"""What a product must supply. Whatever its own shapes, every array is then seen as a batch of matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gemmery.errors import ShapeError
from gemmery.expr.reductions import Quantized, Reduction

Shape = Sequence[Any]
"""Its sizes may be symbolic."""
ALL = slice(None)


class Part(NamedTuple):
    """One plain product of the NumPy reference."""

    batch: Any
    rows: slice
    ks: slice


@dataclass(frozen=True, kw_only=True)
class Product(ABC):
    tiling: str = "rectangular"
    sink: str = "store"
    """Keys of the registries in kernels/."""
    swaps: bool = True
    """Whether Dᵀ = Bᵀ·Aᵀ may be computed in its place."""
    stacks_rows: bool = True
    """Whether a batch of As that share their Bs may be taken as one tall A."""
    is_symmetric: bool = False
    reductions: tuple[Reduction | None, ...] = ()
    """Empty, or an entry for each output. Their axes are the problem's: -2 is M, and -1 is N."""
    quantized: tuple[Quantized | None, ...] = ()
    """Likewise, for those that are not element-wise. A quantising sink then stands before the one that is named."""
    in_tiles: frozenset[int] = frozenset()
    """The outputs whose block and layout let a kernel quantise them in its tiles."""
    equivalent: Product | None = None
    """Another that gives this one's guarantees as long as all tiles cut K alike, and may be faster."""

    schedulers: ClassVar[tuple[str, ...]]
    """Those that can run it, the plainest first."""
    differentiated_by: ClassVar[str]
    """The function that computes the gradients of A and B."""
    is_group: ClassVar[bool] = False
    """Whether it is one of many unrelated problems in a launch."""
    cuts_rows: ClassVar[bool] = False
    cuts_k: ClassVar[bool] = False
    """Whether its one batch axis counts groups of rows, or slices of K."""

    @abstractmethod
    def result_shape(self, a: Shape, b: Shape, ends: Shape) -> tuple[Any, ...]:
        """The rule for shapes. It compares no symbolic size, and so checks nothing."""

    @abstractmethod
    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        """Raises unless real shapes fit the rule. K has been checked."""

    def batch_and_axes(self, a: Shape, b: Shape, ends: Shape) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
        """The batch, and which axis of the result is each of (*batch, M, N)."""
        return self.result_shape(a, b, ends)[:1], (0, 1, 2)

    def k_grain(self, k: int) -> int:
        """Slices of K begin and end at multiples of this. 0 means that there are none."""
        return 0

    def along_longer_k(self, factor: int) -> Product:
        """The same, where each element of K becomes so many."""
        return self

    def parts(self, ends: Sequence[int]) -> Iterator[Part]:
        for group, span in enumerate(map(slice, [0, *ends], ends)):
            yield Part(group, span, ALL) if self.cuts_rows else Part(group, ALL, span)

    def typical_sizes(self, m: int, n: int, k: int, matrices: int) -> list[tuple[int, int, int, float]]:
        """For the cost model: sizes (M, N, K), each with the number of matrices that have it."""
        return [(m, n, k, matrices)]


def check_matrices(function: str, a: Shape, b: Shape) -> None:
    if len(a) != 2 or len(b) != 2:
        raise ShapeError(f"{function} takes matrices, but a has shape {a} and b has {b}")
