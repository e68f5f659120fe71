"""Rounds a weight to the nearest codes of a 4-bit format, with no calibration."""

from __future__ import annotations

import math
from typing import Any

from gemmery.errors import ShapeError
from gemmery.lowbit.array_ops import ArrayOps, check_type, ops_for, type_name
from gemmery.lowbit.decoding import E8M0_BIAS, E8M0_NAN, scale_values
from gemmery.lowbit.packing import FIXED_CODINGS, Unpacked, coding_of, packed
from gemmery.lowbit.slabs import Slab, from_groups, in_groups, slabs_of, stacked
from gemmery.problem.coding import INT4, NVFP4, Coding
from gemmery.problem.dtypes import F16, F32, DType, dtype_of
from gemmery.problem.limits import check_extents
from gemmery.problem.operands import LowBit

DEFAULT_GROUP = 128
E2M1_MAX, E2M1_MAX_EXPONENT = 6, 2
E4M3_MAX, E4M3_NAN, E4M3_BIAS, E4M3_STEP = 448, 0x7F, 7, 2.0**-9
F32_TINY, F16_TINY, F16_STEP = 2.0**-126, 2.0**-14, 2.0**-24
"""The least normal numbers, and the gaps between subnormal ones."""


def coding_for(format: str, block: tuple[Any, Any] | None, columns: int, dtype: DType) -> Coding:
    """That which a weight of this type is quantised to."""
    rows, group = block or (1, DEFAULT_GROUP if format == INT4 else None)
    if rows != 1 or (block and format != INT4 and group != FIXED_CODINGS[format].group):
        wanted = "(1, a multiple of 32) or (1, None)" if format == INT4 else f"(1, {FIXED_CODINGS[format].group})"
        raise ShapeError(f"the block of {format} is {wanted}, not {block}")
    scale = dtype if dtype.size == 2 else F32
    return coding_of(format, None if group in (-1, columns) else group, columns, scale.name, format == INT4)


def quantize(weight: Any, format: str, block: tuple[Any, Any] | None) -> LowBit:
    ops = ops_for(x=weight)
    check_type("x", weight, "float16", "bfloat16", "float32", "float64")
    if weight.ndim < 2:
        raise ShapeError(f"x has shape {tuple(weight.shape)}, but a weight is (..., N, K)")
    *batch, rows, columns = weight.shape
    check_extents(batch, 1, rows, columns)
    coding = coding_for(format, block, columns, dtype_of(type_name(weight), "x"))
    with ops.scope():
        matrices = stacked(ops, weight, batch)
        overall = _overall_scales(ops, matrices) if format == NVFP4 else None

        def read(slab: Slab) -> Unpacked:
            own = None if overall is None else slab.of(overall)
            found: Unpacked = ops.run(_encoded, slab.of(matrices), own, coding=coding)
            return found

        scale = None if overall is None else overall.reshape((*batch, 1, 1) if batch else ())
        return packed(ops, read, weight.shape, coding, scale)


def _encoded(ops: ArrayOps, values: Any, overall: Any, coding: Coding) -> Unpacked:
    groups = in_groups(ops, ops.cast(values, "float32"), coding.group)
    if coding.format == NVFP4:
        found = _nvfp4(ops, groups, overall)
    else:
        found = _int4(ops, groups, coding.scale) if coding.format == INT4 else _mxfp4(ops, groups)
    return Unpacked(from_groups(found.codes, values.shape[-1]), found.scales, found.zeros)


def _as_codes(ops: ArrayOps, values: Any, largest: int, finite: Any) -> Any:
    return ops.cast(ops.xp.where(finite, ops.xp.clip(values, 0, largest), 0), "uint8")


def _int4(ops: ArrayOps, groups: Any, dtype: DType) -> Unpacked:
    xp = ops.xp
    low, high = xp.clip(xp.amin(groups, -1), None, 0), xp.clip(xp.amax(groups, -1), 0, None)
    finite = xp.isfinite(low) & xp.isfinite(high)
    step = xp.clip((high * 0.5 - low * 0.5) / 7.5, F32_TINY, None)  # The range itself could overflow.
    if dtype is F16:  # A subnormal scale has few bits, and one that was rounded down would lose much of the range.
        step = xp.where(step < F16_TINY, xp.ceil(step / F16_STEP) * F16_STEP, step)
    elif dtype is F32:  # Rounded up to a bf16, which kernels decode with half the instructions.
        step = ops.bits(ops.bits(step, "int32") + 0xFFFF >> 16 << 16, "float32")
    scales = ops.cast(xp.where(finite, xp.where(high == low, 1, step), math.nan), dtype.name)
    step = ops.cast(scales, "float32")
    zeros = xp.clip(xp.round(-low / step), 0, 15)
    codes = _as_codes(ops, xp.round(groups / step[..., None]) + zeros[..., None], 15, finite[..., None])
    return Unpacked(codes, scales, _as_codes(ops, zeros, 15, finite))


def _e2m1(ops: ArrayOps, values: Any, finite: Any) -> Any:
    """The codes step by 0.5 up to 2, by 1 up to 4, and then by 2. Ties go to the even one."""
    xp = ops.xp
    size = xp.abs(values)
    codes = xp.minimum(xp.minimum(xp.round(size * 2), xp.round(size) + 2), xp.round(size * 0.5) + 4)
    return _as_codes(ops, codes, 7, finite[..., None]) | ops.cast(values < 0, "uint8") << 3


def _mxfp4(ops: ArrayOps, groups: Any) -> Unpacked:
    """A block's largest magnitude, rounded to e2m1's two bits, becomes 4 or 6."""
    xp = ops.xp
    largest = xp.amax(xp.abs(groups), -1)
    finite = xp.isfinite(largest)
    exponent = ops.bits(largest, "int32") + (1 << 21) >> 23
    exponent = xp.clip(exponent, E2M1_MAX_EXPONENT, 2 * E8M0_BIAS) - E2M1_MAX_EXPONENT
    inverse = ops.bits(2 * E8M0_BIAS - exponent << 23, "float32")
    scales = ops.cast(xp.where(finite, exponent, E8M0_NAN), "uint8")
    return Unpacked(_e2m1(ops, groups * inverse[..., None], finite), scales, None)


def _overall_scales(ops: ArrayOps, matrices: Any) -> Any:
    """(B, 1, 1). Each maps its matrix's largest finite magnitude to the largest code at the largest scale."""
    xp, (count, rows, _) = ops.xp, matrices.shape
    if 0 in matrices.shape:
        return ops.full((count, 1, 1), 1, "float32")

    def of_rows(slab: Slab) -> Any:
        size = xp.abs(ops.cast(slab.of(matrices), "float32"))
        return xp.amax(xp.where(xp.isfinite(size), size, 0), -1)

    largest = xp.amax(ops.joined(map(of_rows, slabs_of(ops, matrices.shape)), (count, rows), "float32"), -1)
    scales = xp.clip(largest / (E2M1_MAX * E4M3_MAX), F32_TINY / E4M3_STEP, None)
    return xp.where(largest == 0, 1, scales).reshape((count, 1, 1))


def _nvfp4(ops: ArrayOps, groups: Any, overall: Any) -> Unpacked:
    xp = ops.xp
    largest = xp.amax(xp.abs(groups), -1)
    finite = xp.isfinite(largest)
    wanted = xp.where(finite, xp.clip(largest / (overall * E2M1_MAX), E4M3_STEP, E4M3_MAX), 1)
    bits = ops.bits(wanted, "int32")
    normal = (bits + (1 << 19) - 1 + (bits >> 20 & 1) >> 20) - (E8M0_BIAS - E4M3_BIAS << 3)  # To nearest even.
    scales = xp.where(wanted < 8 * E4M3_STEP, ops.cast(xp.round(wanted / E4M3_STEP), "int32"), normal)
    scales = ops.cast(xp.where(finite, scales, E4M3_NAN), "uint8")
    step = scale_values(ops, scales, FIXED_CODINGS[NVFP4], F32) * overall
    return Unpacked(_e2m1(ops, groups / step[..., None], finite), scales, None)
