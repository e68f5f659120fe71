"""One member of `gm.grouped_matmul`."""

from __future__ import annotations

from gemmery.problem.products.base import Shape, check_matrices
from gemmery.problem.products.dense import Dense
from gemmery.problem.signature import GROUPED


class Grouped(Dense):
    schedulers = ("grouped",)
    differentiated_by = GROUPED
    is_group = True

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        check_matrices(GROUPED, a, b)

    def batch_and_axes(self, a: Shape, b: Shape, ends: Shape) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
        return (1,), (None, 0, 1)
