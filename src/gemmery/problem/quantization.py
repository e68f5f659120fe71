"""Validates a call of gm.quantize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ShapeError
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import DType, dtype_of
from gemmery.problem.problem import MAX_BATCH_RANK, MAX_EXTENT, SCALE_BLOCK
from gemmery.problem.signature import Signature
from gemmery.problem.view import WIDEST_ACCESS, View

TARGET_TYPES = (*dtypes.FP8, dtypes.I8)


class Quantization(NamedTuple):
    """values = round(source / scale). All views are (*batch, rows, columns), with one batch axis at least."""

    source: View
    values: View
    given_scale: View | None
    """A fixed scale, with an entry for each block. None if there is none, or it is a number."""
    new_scale: View | None
    """The scales that are written. int8 has no NaN, so it gets them even from a fixed scale, to hold one."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    whole: bool
    """Whether all the matrices share one new scale."""
    given: bool
    padded: bool = False
    """Whether the values' columns run along memory, and may be written up to a multiple of 16 bytes."""
    number: tuple[int, int] = 0, 1
    """Which of the call's numbers a given scale is, unless it is an array, and how many the call has."""
    second: Quantization | None = None
    """Of the same source, for the transposed copy."""

    @property
    def copies(self) -> tuple[Quantization, ...]:
        return (self, self.second) if self.second else (self,)

    @property
    def transposed(self) -> Quantization:
        given, new = (view and view.transposed for view in (self.given_scale, self.new_scale))
        block = self.block[1], self.block[0]
        return Quantization(self.source.transposed, self.values.transposed, given, new, block, self.whole, self.given)

    @property
    def of_scale_alone(self) -> Quantization:
        """For an empty batch with one scale, which would run nothing. An empty matrix has its scale written."""
        source, values = (view.laid_out((1, 0, 0), (0, 0, 0)) for view in (self.source, self.values))
        given, new = (view and view.laid_out((1, 1, 1), (0, 0, 0)) for view in (self.given_scale, self.new_scale))
        return self._replace(source=source, values=values, given_scale=given, new_scale=new, block=(1, 1))

    @property
    def compute(self) -> DType:
        return dtypes.compute_type(self.source.dtype)


def scale_shape(
    x: Sequence[Any], block: Sequence[Any] | None, given: Sequence[Any] = (), maximum: Callable[[Any, Any], Any] = max
) -> tuple[Any, ...]:
    """Of the scales that are written, for a `given` scale of that shape. Symbolic sizes need their own `maximum`."""
    if len(given) == len(x):
        return *x[:-2], *given[-2:]
    if not block:
        return ()
    return *x[:-2], *(
        1 if side in (None, -1) else maximum(1, ceil_div(n, side)) for n, side in zip(x[-2:], block, strict=True)
    )


def copy_shapes(
    x: Sequence[Any], block: Sequence[Any] | None, given: Sequence[Any], transposed: bool, maximum: Callable[..., Any]
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Of the values and the scales. A transposed copy's rows are padded, so that TMA can load them."""
    if not transposed:
        return tuple(x), scale_shape(x, block, given, maximum)
    *batch, rows, columns = x
    its_scale = (*given[:-2], given[-1], given[-2]) if len(given) > 1 else given
    scales = scale_shape((*batch, columns, rows), block, its_scale, maximum)
    return (*batch, columns, round_up(rows, WIDEST_ACCESS)), scales


def checked_scale(scale: View, x: tuple[int, ...]) -> View:
    scale = scale.squeezed_if_single(len(x))
    dtype_of(scale.dtype, "scale", (dtypes.F32, *dtypes.HALVES))
    if scale.shape and len(scale.shape) != len(x):
        raise ShapeError(
            f"scale has shape {scale.shape}, which is ambiguous for x of shape {x}: "
            "give a scalar, or as many axes as x has"
        )
    return scale


def copies_of(signature: Signature) -> int:
    """2 if the transposed copy is written too. Each copy's outputs are its values, and then any scales."""
    return signature.out_dtypes.count(signature.out_dtypes[0])


def result_shapes(
    signature: Signature, x: Sequence[Any], given: Sequence[Any], maximum: Callable[[Any, Any], Any] = max
) -> list[tuple[Any, ...]]:
    copies = [copy_shapes(x, signature.block, given, bool(i), maximum) for i in range(copies_of(signature))]
    return [shape for copy in copies for shape in copy[: len(signature.out_dtypes) // len(copies)]]


def quantization_of(signature: Signature, views: tuple[View, ...]) -> tuple[Quantization, tuple[View, ...]]:
    """Also gives the views of all buffers, outputs included."""
    x, (operand,) = views[0], signature.operands
    dtype_of(x.dtype, "x", (dtypes.F64, dtypes.F32, *dtypes.HALVES))
    if not 2 <= len(x.shape) <= 2 + MAX_BATCH_RANK or max(x.shape) > MAX_EXTENT:
        raise ShapeError(
            f"quantize takes 2 to {2 + MAX_BATCH_RANK} axes of up to {MAX_EXTENT:,}, but x has shape {x.shape}"
        )
    inputs = views[: 1 + operand.scale_array]
    dtype_of(signature.out_dtypes[0], "quantize's dtype", TARGET_TYPES)
    scale = checked_scale(views[1], x.shape) if operand.scale_array else None
    _block_of(x, signature.block, scale)
    shapes = result_shapes(signature, x.shape, scale.shape if scale else ())
    outs = [
        View.packed(len(inputs) + index, dtype_of(dtype, "a type"), shape)
        for index, (dtype, shape) in enumerate(zip(signature.out_dtypes, shapes, strict=True))
    ]
    each = len(outs) // copies_of(signature)
    found = _copy_of(x, signature.block, scale, operand.is_scaled, *outs[:each])
    if outs[each:]:
        values, its_scale = outs[each].resized(-1, x.shape[-2]), scale.transposed if scale and scale.shape else scale
        other = _copy_of(x.transposed, signature.block, its_scale, operand.is_scaled, values, *outs[each + 1 :])
        found = found._replace(second=other.transposed._replace(padded=True))
    return found, (*inputs, *outs)


def _block_of(x: View, block: Sequence[Any] | None, scale: View | None) -> tuple[int, int]:
    wanted, extents = block or (None, None), x.shape[-2:]
    if scale:
        counts = zip(scale.shape[-2:] or (1, 1), extents, strict=True)
        wanted = tuple(None if count == 1 else 1 if count == extent else SCALE_BLOCK for count, extent in counts)
    for side, extent in zip(wanted, extents, strict=True):
        if side not in (None, -1, 1, SCALE_BLOCK, extent):
            raise ShapeError(f"each side of block must be 1, {SCALE_BLOCK}, or None for the whole axis, not {side!r}")
    down, across = (
        max(1, extent if side in (None, -1) else min(int(side), extent))
        for side, extent in zip(wanted, extents, strict=True)
    )
    return down, across


def _copy_of(
    x: View, block: Sequence[Any] | None, scale: View | None, given: bool, values: View, written: View | None = None
) -> Quantization:
    def lifted(view: View) -> View:
        return view if len(x.shape) > 2 else view.with_axes(None, 0, 1)

    sides = _block_of(x, block, scale)
    grid, whole = scale_shape(x.shape, sides), not (written and written.shape)
    given_scale, new_scale = (view and lifted(view.broadcast(grid, "scale")) for view in (scale, written))
    found = Quantization(lifted(x), lifted(values), given_scale, new_scale, sides, whole, given)
    return found.of_scale_alone if written and whole and 0 in x.shape[:-2] else found
