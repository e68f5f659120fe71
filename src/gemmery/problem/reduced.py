"""Outputs that are reduced: their rules for shapes and types, and their views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemmery.errors import ConfigError, ShapeError
from gemmery.expr.reductions import Reduction, check_last, reductions_of
from gemmery.problem.dtypes import F32, F64, I64, DType, complex_type
from gemmery.problem.geometry import Geometry
from gemmery.problem.products.base import Product, Shape
from gemmery.problem.signature import Signature
from gemmery.problem.view import View


def shape_of(product: Product, result: Shape, groups: Shape, reduction: Reduction | None) -> tuple[Any, ...]:
    """From the shape that the whole result would have. Sizes may be symbolic."""
    if reduction is None:
        return tuple(result)
    kept = [result[axis] for axis in range(-len(result), 0) if axis not in reduction.axes]
    return (*groups, *kept) if product.cuts_rows and -2 in reduction.axes else tuple(kept)


def default_type(product: DType, reduction: Reduction | None, is_complex: bool = False) -> DType:
    """From the type of A·B."""
    if is_complex and not (reduction and reduction.gives_index):
        return complex_type(product)
    whole = product.part or product
    return whole if reduction is None else I64 if reduction.gives_index else F64 if whole is F64 else F32


def checked(signature: Signature, geometry: Geometry) -> list[Reduction | None]:
    """For each output."""
    for function in filter(None, (operand.function for operand in signature.operands)):
        check_last(function)
        if any(reductions_of(function)):
            raise ConfigError("Mapped's function cannot reduce: return the reduction from the epilogue")
    if signature.epilogue is None:
        return [None] * len(signature.out_dtypes)
    check_last(signature.epilogue)
    reductions, has_vector = reductions_of(signature.epilogue), None in geometry.result_axes[-2:]
    for kind, axes in filter(None, reductions):
        if has_vector and (axes != (-1,) or geometry.result_axes[-2:] == (None, None)):
            raise ShapeError(
                f"with a vector operand the result has shape {geometry.result}, and only a last axis of M or N can be "
                "reduced: write axis=-1, or give the vector a second axis"
            )
        empty = [axis for axis in axes if not geometry.result[axis] and not (geometry.product.cuts_rows and axis == -2)]
        if empty and kind not in ("sum", "logsumexp"):
            raise ShapeError(f"the result has shape {geometry.result}, so there is no {kind} along axis {empty[0]}")
    return reductions


def reducing(geometry: Geometry, reductions: Sequence[Reduction | None]) -> Product:
    if geometry.result_axes[-1] is None:  # B is a vector, so the caller's last axis is M.
        reductions = [each and each._replace(axes=(-2,)) for each in reductions]
    by_rows = all(each.axes == (-1,) for each in reductions if each)
    return replace(geometry.product, sink="reduce", reductions=tuple(reductions), swaps=False, stacks_rows=by_rows)


def spread(out: View, reduction: Reduction | None, geometry: Geometry) -> View:
    """As (*batch, M, N), with strides of 0 along the axes that are reduced."""
    if reduction:
        own = iter(range(rank := len(out.shape)))
        out = out.with_axes(
            *(None if i in reduction.axes else next(own) for i in range(-rank - len(reduction.axes), 0))
        )
    return geometry.output(out, "out")
