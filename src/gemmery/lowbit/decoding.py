"""The values of a quantised array: exact, and then rounded once."""

from __future__ import annotations

import math
from typing import Any

from gemmery.errors import DTypeError, ShapeError
from gemmery.expr.recording import NUMBER_TYPES
from gemmery.lowbit.array_ops import ArrayOps, ops_for
from gemmery.lowbit.packing import codes_of, ops_of_weight, records_of
from gemmery.lowbit.slabs import Slab, from_groups, in_groups, slabs_of, stacked
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, INT4, MIDDLE, MXFP4, Coding
from gemmery.problem.dtypes import F32, F64, DType, dtype_of
from gemmery.problem.operands import LowBit, Scaled
from gemmery.problem.problem import SCALE_BLOCK

E8M0_BIAS, E8M0_NAN = 127, 255


def rounded(ops: ArrayOps, values: Any, dtype: DType) -> Any:
    """Libraries take f64 to 16 bits through f32. If that step rounds to odd, the two count as one rounding."""
    if dtype in dtypes.HALVES and values.dtype.itemsize == 8:
        xp, nearest = ops.xp, ops.cast(values, "float32")
        back = ops.cast(nearest, "float64")
        odd = ops.bits(nearest, "int32") - ops.cast(xp.abs(back) > xp.abs(values), "int32") | 1
        values = xp.where((back == values) | xp.isnan(values), nearest, ops.bits(odd, "float32"))
    return ops.cast(values, dtype.name)


def scale_values(ops: ArrayOps, stored: Any, coding: Coding, wide: DType) -> Any:
    if coding.format != MXFP4:
        return ops.cast(stored if coding.format == INT4 else ops.bits(stored, coding.scale.name), wide.name)
    exponent = ops.cast(stored, "int32")
    is_least = exponent == 0  # 2^-127 is subnormal in f32.
    power = ops.cast(ops.bits(ops.xp.where(is_least, 1, exponent) << 23, "float32"), wide.name)
    return ops.xp.where(exponent == E8M0_NAN, math.nan, ops.xp.where(is_least, power * 0.5, power))


def _levels(ops: ArrayOps, format: str, zeros: Any, wide: DType) -> Any:
    """The values of the 16 codes, before any scale."""
    codes = ops.arange(16)
    if format == INT4:
        return ops.cast(codes, wide.name) - (MIDDLE if zeros is None else ops.cast(zeros, wide.name)[..., None])
    exponent, fraction = codes >> 1 & 3, codes & 1
    magnitude = ops.cast(ops.xp.where(exponent == 0, 2 * fraction, (2 + fraction) << exponent), wide.name) * 0.25
    return ops.xp.where(codes < 8, magnitude, -magnitude)


def slab_values(
    ops: ArrayOps, bands: Any, factor: Any, coding: Coding, shape: tuple[int, int], dtype: DType, held: DType
) -> Any:
    """In the stored order of columns, rounded to `dtype` and held as `held`. Each group's 16 values are a table."""
    scales, zeros = records_of(ops, bands, coding, *shape)
    f32_serves = factor is None and (dtype is F32 or (dtype is not F64 and coding.scale is not F32))
    wide = F32 if f32_serves else F64
    with ops.with_float64():
        tables = _levels(ops, coding.format, zeros, wide) * scale_values(ops, scales, coding, wide)[..., None]
        if factor is not None:
            tables = tables * ops.cast(factor, wide.name)[..., None]
        tables = ops.cast(rounded(ops, tables, dtype), held.name)
    codes = in_groups(ops, codes_of(ops, bands, coding, *shape), coding.group)
    starts = (ops.arange(math.prod(scales.shape)) * 16).reshape((*scales.shape, 1))
    return from_groups(ops.take(tables.reshape(-1), starts + codes), shape[1])


def dense_of_low_bit(weight: LowBit, dtype: DType) -> Any:
    ops, batch, columns = ops_of_weight(weight), tuple(weight.data.shape[:-2]), weight.columns
    shape, scale = (*batch, weight.rows, columns), None if weight.scale is None else ops.constant(weight.scale)
    with ops.scope():
        data = stacked(ops, weight.data, batch)
        factor = None if scale is None else stacked(ops, scale, batch)
        places = None if weight.order is None else stacked(ops, ops.argsort(weight.order)[..., None, :], batch)

        def values(slab: Slab) -> Any:
            arrays, own = (slab.of(data, BAND_ROWS), None if factor is None else slab.of(factor)), (slab.rows, columns)
            found = ops.run(slab_values, *arrays, coding=weight.coding, shape=own, dtype=dtype, held=dtype)
            return found if places is None else ops.take_columns(found, slab.of(places))

        dense = ops.joined(map(values, slabs_of(ops, shape)), shape, dtype.name)
    return dense.swapaxes(-1, -2) if weight.transposed else dense


def _grains(values: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, int]:
    """How many rows, and how many columns, share an entry of the scale."""
    if math.prod(scale) == 1 and len(scale) <= len(values):
        scale = (1,) * len(values)
    fits = len(scale) == len(values) and all([x in (1, y) for x, y in zip(scale[:-2], values, strict=False)])
    pairs = list(zip((1, 1, *scale)[-2:], (1, 1, *values)[-2:], strict=True))
    if not fits or any([count not in (1, extent, ceil_div(extent, SCALE_BLOCK)) for count, extent in pairs]):
        raise ShapeError(
            f"the scale has shape {scale}, which does not fit values of shape {values}: give a scalar, or as many "
            f"axes as the values have, with one entry, one for each element, or one for each {SCALE_BLOCK}"
        )
    down, across = [1 if count == extent else extent if count == 1 else SCALE_BLOCK for count, extent in pairs]
    return down, across


def dense_of_scaled(operand: Scaled, dtype: DType) -> Any:
    given, scale = operand.values, operand.scale
    is_number = isinstance(scale, NUMBER_TYPES)
    ops = ops_for(values=given, scale=None if is_number else scale)
    own = dtype_of(given.dtype, "the values", dtypes.OPERAND_TYPES)
    of_scale = F64 if is_number else dtype_of(scale.dtype, "the scale", dtypes.FLOATS)
    wide = F32 if dtype is F32 and F64 not in (own, of_scale) else F64
    shape, given, scale = tuple(given.shape), ops.constant(given), scale if is_number else ops.constant(scale)
    (down, across), batch = _grains(shape, () if is_number else tuple(scale.shape)), shape[:-2]
    with ops.scope():
        flat = stacked(ops, ops.bits(given, f"int{8 * own.size}") if own.size == 1 else given, batch)
        scales = None if is_number else stacked(ops, scale, batch)

        def values(slab: Slab) -> Any:
            with ops.with_float64():
                exact = in_groups(ops, ops.cast(ops.bits(slab.of(flat), own.name), wide.name), across)
                if scales is None:
                    return from_groups(rounded(ops, exact * float(scale), dtype), flat.shape[-1])
                factor = ops.cast(slab.of(scales, down), wide.name)
                if 1 < factor.shape[1] < slab.rows:
                    factor = factor[:, ops.arange(slab.rows) // down]
                return from_groups(rounded(ops, exact * factor[..., None], dtype), flat.shape[-1])

        return ops.joined(map(values, slabs_of(ops, flat.shape)), shape, dtype.name)


def dense_of(operand: Any, dtype: DType) -> Any:
    if type(operand) is LowBit:
        return dense_of_low_bit(operand, dtype)
    if type(operand) is Scaled:
        return dense_of_scaled(operand, dtype)
    raise DTypeError(f"dequantize takes a gm.LowBit or a gm.Scaled, not {type(operand).__name__}")
