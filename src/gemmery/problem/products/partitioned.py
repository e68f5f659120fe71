"""`gm.partitioned_matmul`: slices of K of one size, the last of which takes the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gemmery.errors import ShapeError
from gemmery.problem.products.base import Product, Shape, check_matrices
from gemmery.problem.signature import PARTITIONED, RAGGED


@dataclass(frozen=True)
class Partitioned(Product):
    count: int
    multiple: int

    schedulers = ("sliced",)
    differentiated_by = RAGGED
    cuts_k = True

    def result_shape(self, a: Shape, b: Shape, ends: Shape) -> tuple[Any, ...]:
        return self.count, *a[:1], *b[-1:]

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        check_matrices(PARTITIONED, a, b)
        if self.k_grain(a[1]) == 0:
            raise ShapeError(
                f"K = {a[1]} cannot be cut into {self.count} partitions of at least {self.multiple}: ask for fewer"
            )

    def k_grain(self, k: int) -> int:
        return k // self.count // self.multiple * self.multiple

    def along_longer_k(self, factor: int) -> Product:
        return replace(self, multiple=self.multiple * factor)

    def typical_sizes(self, m: int, n: int, k: int, matrices: int) -> list[tuple[int, int, int, float]]:
        return [(m, n, self.k_grain(k), matrices)]
