"""`gm.matmul`, by the rules of numpy.matmul."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from gemmery.errors import ShapeError
from gemmery.problem.products.base import ALL, Part, Product, Shape
from gemmery.problem.signature import MATMUL


def matmul_shape(a: Shape, b: Shape) -> tuple[Any, ...]:
    """A tracer gives a size of 1 as a plain int, so a symbolic size is never broadcast."""
    batch = [y if type(x) is int and x == 1 else x for x, y in _batch_pairs(a, b)]
    return *batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())


def _batch_pairs(a: Shape, b: Shape) -> list[tuple[Any, Any]]:
    missing = len(b[:-2]) - len(a[:-2])
    return list(zip([1] * missing + list(a[:-2]), [1] * -missing + list(b[:-2]), strict=True))


class Dense(Product):
    schedulers: ClassVar[tuple[str, ...]] = ("dense", "split")
    differentiated_by = MATMUL

    def result_shape(self, a: Shape, b: Shape, ends: Shape) -> tuple[Any, ...]:
        return matmul_shape(a, b)

    def check(self, a: Shape, b: Shape, ends: Shape) -> None:
        if any(x != y and 1 not in (x, y) for x, y in _batch_pairs(a, b)):
            raise ShapeError(f"the batch axes of a, {a}, and of b, {b}, do not broadcast")

    def batch_and_axes(self, a: Shape, b: Shape, ends: Shape) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
        rank = len(_batch_pairs(a, b))
        return matmul_shape(a, b)[:rank], (*range(rank), rank if len(a) > 1 else None, -1 if len(b) > 1 else None)

    def parts(self, ends: Sequence[int]) -> Iterator[Part]:
        yield Part(..., ALL, ALL)
