"""One member of `gm.grouped_matmul`."""

from __future__ import annotations

from typing import ClassVar

from gemmery.problem.products.base import Shape, check_matrices
from gemmery.problem.products.dense import Dense
from gemmery.problem.signature import GROUPED


class Grouped(Dense):
    schedulers: ClassVar[tuple[str, ...]] = ("grouped",)
    differentiated_by = GROUPED
    is_group = True

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        check_matrices(GROUPED, a, b)

    def batch_and_axes(self, a: Shape, b: Shape, ends: Shape) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
        return (1,), (None, 0, 1)


class Apart(Grouped):
    """A member that has launches of its own, for indices, codings, reductions or scales that its table cannot hold."""

    schedulers = Dense.schedulers
    is_group = False
