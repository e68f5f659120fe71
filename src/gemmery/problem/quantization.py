"""Validates a call of gm.quantize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ShapeError
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.dtypes import DType, dtype_of
from gemmery.problem.problem import MAX_BATCH_RANK, MAX_EXTENT, SCALE_BLOCK
from gemmery.problem.signature import Signature
from gemmery.problem.view import View

TARGET_TYPES = (*dtypes.FP8, dtypes.I8)


class Quantization(NamedTuple):
    """values = round(source / scale). All views are (*batch, rows, columns), with one batch axis at least."""

    source: View
    values: View
    given_scale: View | None
    """A fixed scale, with an entry for each block. None if there is none, or it is the call's first number."""
    new_scale: View | None
    """The scales that are written. int8 has no NaN, so it gets them even from a fixed scale, to hold one."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    whole: bool
    """Whether all the matrices share one scale."""
    given: bool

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


def quantization_of(signature: Signature, views: tuple[View, ...]) -> tuple[Quantization, tuple[View, ...]]:
    """Also gives the views of all buffers, outputs included."""
    x, (operand,) = views[0], signature.operands
    dtype_of(x.dtype, "x", (dtypes.F64, dtypes.F32, *dtypes.HALVES))
    if not 2 <= len(x.shape) <= 2 + MAX_BATCH_RANK or max(x.shape) > MAX_EXTENT:
        raise ShapeError(
            f"quantize takes 2 to {2 + MAX_BATCH_RANK} axes of up to {MAX_EXTENT:,}, but x has shape {x.shape}"
        )
    *batch, rows, columns = x.shape
    inputs = views[: 1 + operand.scale_array]
    values = View.packed(len(inputs), dtype_of(signature.out_dtypes[0], "quantize's dtype", TARGET_TYPES), x.shape)
    given = operand.is_scaled
    scale = views[1].squeezed_if_single(len(x.shape)) if operand.scale_array else None
    wanted = signature.block or (None, None)
    if scale:
        dtype_of(scale.dtype, "scale", (dtypes.F32, *dtypes.HALVES))
        if scale.shape and len(scale.shape) != len(x.shape):
            raise ShapeError(
                f"scale has shape {scale.shape}, which is ambiguous for x of shape {x.shape}: "
                "give a scalar, or as many axes as x has"
            )
        counts = zip(scale.shape[-2:] or (1, 1), (rows, columns), strict=True)
        wanted = tuple(None if count == 1 else 1 if count == extent else SCALE_BLOCK for count, extent in counts)
    for side, extent in zip(wanted, (rows, columns), strict=True):
        if side not in (None, -1, 1, SCALE_BLOCK, extent):
            raise ShapeError(f"each side of block must be 1, {SCALE_BLOCK}, or None for the whole axis, not {side!r}")
    down, across = (
        max(1, extent if side in (None, -1) else min(int(side), extent))
        for side, extent in zip(wanted, (rows, columns), strict=True)
    )
    grid, written = (
        scale_shape(x.shape, (down, across)),
        scale_shape(x.shape, signature.block and (down, across), scale.shape if scale else ()),
    )
    outs = [values, View.packed(values.buffer + 1, dtypes.F32, written)][: len(signature.out_dtypes)]

    def lifted(view: View) -> View:
        return view if batch else view.with_axes(None, 0, 1)

    given_scale, new_scale = (view and lifted(view.broadcast(grid, "scale")) for view in (scale, (*outs, None)[1]))
    found = Quantization(lifted(x), lifted(values), given_scale, new_scale, (down, across), not written, given)
    return found, (*inputs, *outs)
