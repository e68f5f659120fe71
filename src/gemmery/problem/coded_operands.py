"""Validates the arrays of a 4-bit B, and gives them the views that problem/coding.py describes."""

from __future__ import annotations

from collections.abc import Sequence

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, Coded, Coding
from gemmery.problem.dtypes import F32, HALVES, I8, INDEX_TYPES
from gemmery.problem.geometry import Geometry
from gemmery.problem.signature import CodedSignature, Places, Signature
from gemmery.problem.view import WIDEST_ACCESS, View


def check_data(label: str, dtype: str, shape: Sequence[int], coding: Coding, rows: int, columns: int) -> None:
    advice = "make it with gm.quantize or gm.formats, and never cast or reshape it"
    if dtype != I8.name:
        raise DTypeError(f"the data of {label} is {dtype}, not int8: {advice}")
    bands, size = ceil_div(rows, BAND_ROWS), coding.band_bytes(columns)
    if tuple(shape[-2:]) != (bands, size):
        raise ShapeError(
            f"the data of {label} has shape {tuple(shape)}, but {rows} by {columns} in {coding.format} "
            f"takes (..., {bands}, {size}): {advice}"
        )


def _fits(own: Sequence[int], batch: Sequence[int]) -> bool:
    return len(own) == len(batch) and all([x in (1, y) for x, y in zip(own, batch, strict=True)])


def check_factor(label: str, dtype: str, shape: Sequence[int], batch: Sequence[int], rows: int) -> None:
    if dtype != F32.name:
        raise DTypeError(f"{label} is {dtype}, but must be float32")
    if len(shape) and not _fits(shape, (*batch, rows, 1)):
        raise ShapeError(f"{label} has shape {tuple(shape)}, but must be (), {(*batch, 1, 1)} or {(*batch, rows, 1)}")


def check_order(label: str, dtype: str, shape: Sequence[int], batch: Sequence[int], columns: int) -> None:
    if dtype not in [each.name for each in INDEX_TYPES]:
        raise DTypeError(f"{label} is {dtype}, but must be int32 or int64")
    if tuple(shape[-1:]) != (columns,) or not (len(shape) == 1 or _fits(shape[:-1], batch)):
        raise ShapeError(f"{label} has shape {tuple(shape)}, but must be {(columns,)} or {(*batch, columns)}")


def as_operands(signature: Signature, places: Places, views: tuple[View, ...]) -> tuple[View, ...]:
    """The views, with each 4-bit B and its scale in the shape that the caller sees."""
    seen, a = list(views), views[places.operands[0]]
    for operand, place, at, order in zip(
        signature.operands, places.operands, places.scales, places.orders, strict=True
    ):
        if not (own := operand.coded):
            continue
        if a.dtype not in HALVES:
            raise DTypeError(f"a is {a.dtype}, but a 4-bit b needs float16 or bfloat16: convert a, or gm.dequantize b")
        data, label, ((rows, columns),) = views[place], places.labels[place], own.shapes
        check_data(label, data.dtype.name, data.shape, own.coding, rows, columns)
        _check_layout(label, data)
        batch = data.shape[:-2]
        seen[place] = data.laid_out(own.shape_of(data.shape), (*data.strides[:-2], 1, 1))
        if order is not None:
            check_order(places.labels[order], views[order].dtype.name, views[order].shape, batch, columns)
        if at is not None:
            check_factor(places.labels[at], views[at].dtype.name, views[at].shape, batch, rows)
            seen[at] = _factor(places.labels[at], views[at], own)
    if len({views[order].dtype for order in places.orders if order is not None}) > 1:
        raise DTypeError("the orders of all Bs must have one type")
    return tuple(seen)


def _check_layout(label: str, data: View) -> None:
    *steps, inner = data.strides
    is_aligned = not any(each % WIDEST_ACCESS for each in (data.misalignment, *steps))
    bands_follow = data.shape[-2] == 1 or steps[-1] >= data.shape[-1]
    if 0 not in data.shape and not (inner == 1 and is_aligned and bands_follow):
        raise ShapeError(
            f"the data of {label} needs contiguous rows in order, each aligned to {WIDEST_ACCESS} bytes: pass a copy"
        )


def _factor(label: str, scale: View, own: CodedSignature) -> View:
    if not scale.shape:
        return scale
    if not own.transposed and scale.shape[-2] != 1:
        raise ShapeError(
            f"{label} has an entry for each of the weight's rows, and this product sums over them: "
            "multiply the columns of a by it, and pass the weight with scale=None"
        )
    return scale.transposed


def coded_of(own: CodedSignature, data: View, order: View | None, geometry: Geometry) -> Coded:
    """From the arrays' views as the caller has them."""
    if geometry.product.cuts_k:
        raise ConfigError(
            "a 4-bit b cannot be cut along K, as partitioned_matmul and a ragged_matmul of two matrices do: "
            "gm.dequantize it first"
        )
    if order:
        order = geometry.operand(order.with_axes(*range(len(order.shape) - 1), None, -1), False, "the order of b")
    return Coded(own.coding, data.strides[-2] or data.shape[-1], not own.transposed, order, own.shares_order)
