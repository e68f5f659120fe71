"""Sees all the arrays of a product as batches of matrices."""

from __future__ import annotations

from typing import NamedTuple

from gemmery.errors import ShapeError
from gemmery.problem.limits import MAX_BATCH_AXES, check_extents
from gemmery.problem.products.base import Product
from gemmery.problem.view import View


class Geometry(NamedTuple):
    product: Product
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    result: tuple[int, ...]
    """The shape that the caller sees."""
    result_axes: tuple[int | None, ...]
    """Which of its axes is each of (*batch, M, N)."""

    @staticmethod
    def of(product: Product, a: View, b: View, ends: View | None) -> Geometry:
        for label, view in (("a", a), ("b", b)):
            if not view.shape:
                raise ShapeError(f"{label} is a scalar, and a matrix product needs a vector at least: use * to scale")
            if (axes := len(view.shape) - 2) > MAX_BATCH_AXES:
                raise ShapeError(
                    f"{label} has {axes} batch axes, and the limit is {MAX_BATCH_AXES}: reshape it to fewer"
                )
        (m, k), (n, b_k) = as_rows_of_k(a, False).shape[-2:], as_rows_of_k(b, True).shape[-2:]
        if k != b_k:
            raise ShapeError(
                f"a has shape {a.shape} and b has {b.shape}, so K is {k} in a but {b_k} in b: is one transposed?"
            )
        shapes = a.shape, b.shape, ends.shape if ends else ()
        product.check(*shapes)
        batch, result_axes = product.batch_and_axes(*shapes)
        check_extents(batch, m, n, k)
        return Geometry(product, batch, m, n, k, product.result_shape(*shapes), result_axes)

    def operand(self, view: View, is_b: bool, label: str) -> View:
        """An operand, or its scale, as (*batch, M or N, K)."""
        view = as_rows_of_k(view, is_b)
        if self.product.cuts_rows and view.shape[:-2] == (0,):
            view = view.at(0, 0)
        return view.broadcast((*self.batch, *view.shape[-2:]), label)

    def output(self, view: View, label: str) -> View:
        """An output, or an array that broadcasts against it, as (*batch, M, N). Groups of rows may each have one."""
        if not self.product.cuts_rows or len(view.shape) != 3:
            view = view.broadcast(self.result, label).with_axes(*self.result_axes)
        elif view.shape[0] == 0 and self.batch == (1,):
            view = view.at(0, 0)
        return view.broadcast((*self.batch, self.m, self.n), label)


def as_rows_of_k(view: View, is_b: bool) -> View:
    if len(view.shape) < 2:
        return view.with_axes(None, 0 if view.shape else None)
    return view.transposed if is_b else view
