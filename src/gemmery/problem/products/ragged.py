"""The two forms of `gm.ragged_matmul`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gemmery.errors import ShapeError
from gemmery.problem.products.base import Product, Shape
from gemmery.problem.signature import RAGGED

UNEVEN_GROUPS = (0.45, 0.8, 1.2, 1.55)
"""The sizes of the groups are on the GPU. The cost model takes these multiples of their mean."""


class RaggedK(Product):
    """(K,T) @ (T,N) gives (G,K,N)."""

    schedulers = ("sliced",)
    differentiated_by = RAGGED
    cuts_k = True

    def result_shape(self, a: Shape, b: Shape, ends: Shape) -> tuple[Any, ...]:
        return *ends[:1], *a[:1], *b[-1:]

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        _check_ranks(a, b, ends)

    def k_grain(self, k: int) -> int:
        return 1

    def typical_sizes(self, m: int, n: int, k: int, matrices: int) -> list[tuple[int, int, int, float]]:
        return [(m, n, round(k / matrices * size), matrices / len(UNEVEN_GROUPS)) for size in UNEVEN_GROUPS]


@dataclass(frozen=True, kw_only=True)
class RaggedRows(Product):
    """(T,K) @ (G,K,N) gives (T,N)."""

    swaps: bool = False

    schedulers = ("ragged_rows",)
    differentiated_by = RAGGED
    cuts_rows = True

    def result_shape(self, a: Shape, b: Shape, ends: Shape) -> tuple[Any, ...]:
        return *a[:1], *b[-1:]

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        _check_ranks(a, b, ends)
        if b[0] != ends[0]:
            raise ShapeError(f"b holds {b[0]} matrices, but ends has {ends[0]} entries: give one end for each group")

    def batch_and_axes(self, a: Shape, b: Shape, ends: Shape) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
        """With no groups there is nothing to read, but still rows to fill."""
        return (max(ends[0], 1),), (None, 0, 1)

    def typical_sizes(self, m: int, n: int, k: int, matrices: int) -> list[tuple[int, int, int, float]]:
        filled = max(1, min(matrices, m))
        return [(max(1, round(m / filled * size)), n, k, filled / len(UNEVEN_GROUPS)) for size in UNEVEN_GROUPS]


def _check_ranks(a: Shape, b: Shape, ends: Shape) -> None:
    if len(a) != 2 or len(b) not in (2, 3) or len(ends) != 1:
        raise ShapeError(
            "ragged_matmul takes (T,K) @ (G,K,N) or (K,T) @ (T,N), and ends of shape (G,), "
            f"but a has shape {a}, b has {b} and ends has {ends}"
        )
