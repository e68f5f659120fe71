"""Moves codes, scales and zero points into the layout of problem/coding.py, and out of it, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gemmery.errors import ConfigError, ShapeError
from gemmery.lowbit.array_ops import ArrayOps, check_shape, check_type, ops_for, type_name
from gemmery.lowbit.slabs import Slab, slabs_of, stacked
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import ceil_div, round_up, whole_number
from gemmery.problem.coded_operands import check_data, check_factor, check_order
from gemmery.problem.coding import (
    BAND_ROWS,
    BLOCK_K,
    FP4_MAGNITUDE_BITS,
    FP4_SIGN_BITS,
    INT4,
    INT4_BITS,
    MIDDLE,
    MXFP4,
    NVFP4,
    Coding,
)
from gemmery.problem.operands import LowBit
from gemmery.problem.problem import MAX_EXTENT

GROUP_MULTIPLE = 32
FIXED_CODINGS = {MXFP4: Coding(MXFP4, 32, dtypes.I8), NVFP4: Coding(NVFP4, 16, dtypes.E4M3)}
SCALE_TYPES = {
    INT4: ("float16", "bfloat16", "float32"),
    MXFP4: ("uint8", "int8", "float8_e8m0fnu"),
    NVFP4: ("float8_e4m3fn", "uint8"),
}
"""What is taken. The integers hold the bits."""


class Unpacked(NamedTuple):
    codes: Any
    """uint8, (..., N, K), in the stored order of columns."""
    scales: Any
    """(..., N, groups). In mxfp4 they are uint8."""
    zeros: Any
    """uint8 in the scales' shape, or None."""


def coding_of(format: str, group: int | None, columns: int, scale: str, zeros: bool) -> Coding:
    """`group` may be None: for the whole row in int4, and for their own in the others."""
    if fixed := FIXED_CODINGS.get(format):
        if group not in (None, fixed.group):
            raise ShapeError(f"{format} has groups of {fixed.group} columns, not {group!r}")
        if zeros:
            raise ConfigError(f"{format} has no zero points")
        return fixed
    size = round_up(max(columns, 1), GROUP_MULTIPLE) if group is None else whole_number("a group", group, 1, ShapeError)
    if size % GROUP_MULTIPLE:
        raise ShapeError(f"a group of int4 must be a multiple of {GROUP_MULTIPLE} columns or the whole row, not {size}")
    if size > MAX_EXTENT:
        raise ShapeError(f"a group of int4 has {MAX_EXTENT:,} columns at most, not {size:,}: None means the whole row")
    return Coding(INT4, size, dtypes.dtype_of(scale, "scales"), zeros)


def pack(
    codes: Any, scales: Any, zeros: Any, format: str, group: int | None = None, *, scale: Any = None, order: Any = None
) -> LowBit:
    """The arrays are those of `Unpacked`, and only the low four bits of a code or a zero point count.

    `scale` and `order` are LowBit's. Without `group`, int4 has one for the whole row.
    """
    ops = ops_for(codes=codes, scales=scales, zeros=zeros, scale=scale, order=order)
    check_type("codes", codes, "uint8")
    if codes.ndim < 2:
        raise ShapeError(f"codes has shape {tuple(codes.shape)}, but must be (..., N, K)")
    *batch, rows, columns = codes.shape
    if format not in SCALE_TYPES:
        raise ConfigError(f"format must be one of {', '.join(SCALE_TYPES)}, not {format!r}")
    check_type("scales", scales, *SCALE_TYPES[format])
    coding = coding_of(format, group, columns, type_name(scales), zeros is not None)
    reason = f"a weight of {tuple(codes.shape)} in groups of {coding.group}"
    check_shape("scales", scales, (*batch, rows, ceil_div(columns, coding.group)), reason)
    if zeros is not None:
        check_type("zeros", zeros, "uint8")
        check_shape("zeros", zeros, scales.shape, reason)
    with ops.scope():
        given = codes, as_stored(ops, scales, coding), zeros
        arrays = [None if each is None else stacked(ops, each, batch) for each in given]

        def read(slab: Slab) -> Unpacked:
            own_codes, own_scales, own_zeros = (None if each is None else slab.of(each) for each in arrays)
            return Unpacked(own_codes & 15, own_scales, None if zeros is None else own_zeros & 15)  # type: ignore[operator]

        return packed(ops, read, codes.shape, coding, scale, order)


def as_stored(ops: ArrayOps, scales: Any, coding: Coding) -> Any:
    """Scales of one byte travel as uint8, which every library can copy."""
    return ops.bits(scales, "uint8") if coding.scale.size == 1 else scales


def packed(
    ops: ArrayOps,
    read: Callable[[Slab], Unpacked],
    shape: Sequence[int],
    coding: Coding,
    scale: Any = None,
    order: Any = None,
) -> LowBit:
    """From a function that gives each slab's arrays, with three axes."""
    *batch, rows, columns = shape
    bands = (ops.run(_bands, read(slab), coding=coding) for slab in slabs_of(ops, shape))
    data = ops.joined(bands, (*batch, ceil_div(rows, BAND_ROWS), coding.band_bytes(columns)), "int8")
    weight = LowBit(data, coding, rows, columns, scale, order)
    ops_of_weight(weight)
    return weight


def ops_of_weight(weight: LowBit) -> ArrayOps:
    """Checks that its arrays fit each other."""
    data, scale, order = weight.data, weight.scale, weight.order
    ops = ops_for(data=data, scale=scale, order=order)
    check_data("the weight", type_name(data), data.shape, weight.coding, weight.rows, weight.columns)
    if scale is not None:
        check_factor("the scale of the weight", type_name(scale), scale.shape, data.shape[:-2], weight.rows)
    if order is not None:
        check_order("the order of the weight", type_name(order), order.shape, data.shape[:-2], weight.columns)
    return ops


def _bands(ops: ArrayOps, slab: Unpacked, coding: Coding) -> Any:
    codes, scales, zeros = slab
    matrices, rows, columns = codes.shape
    height, nothing = round_up(rows, BAND_ROWS), MIDDLE if coding.format == INT4 else 0
    codes = ops.padded(codes, -1, round_up(columns, BLOCK_K), nothing if zeros is None else zeros[..., -1:])
    count = matrices * height // BAND_ROWS

    def by_group(array: Any, padding: int) -> Any:
        return ops.permute(ops.padded(array, -2, height, padding).reshape((count, BAND_ROWS, -1)), 0, 2, 1)

    records = ops.bits(by_group(ops.bits(scales, f"int{8 * coding.scale.size}"), 0), "int8")
    if zeros is not None:
        points = by_group(zeros, nothing)
        records = ops.xp.concatenate([records, ops.bits(points[..., 0::2] | points[..., 1::2] << 4, "int8")], -1)
    blocks = _blocks(ops, ops.padded(codes, -2, height, nothing), count, coding.format)
    return ops.padded(ops.xp.concatenate([blocks, records.reshape((count, -1))], -1), -1, coding.band_bytes(columns), 0)


def _blocks(ops: ArrayOps, codes: Any, bands: int, format: str) -> Any:
    """The axes' letters are those of problem/coding.py, and h is a word's half."""
    codes = codes.reshape((bands, 8, 2, -1, 2, 8))  # band, g, p % 2, (block, w), p // 2, (t, h)
    halves: Any = 0
    for p in range(4):
        pair = ops.cast(codes[:, :, p % 2, :, p // 2], "int16")
        if format == INT4:
            halves = halves | pair << INT4_BITS[p]
        else:
            halves = halves | (pair & 7) << FP4_MAGNITUDE_BITS[p] | (pair >> 3) << FP4_SIGN_BITS[p]
    words = ops.bits(halves, "int32").reshape((bands, 8, -1, 4, 4))  # band, g, block, w, t
    return ops.bits(ops.permute(words, 0, 2, 1, 4, 3), "int8").reshape((bands, -1))


def _codes(ops: ArrayOps, blocks: Any, format: str) -> Any:
    """The inverse of `_blocks`."""
    bands = blocks.shape[0]
    words = ops.permute(ops.bits(blocks, "int32").reshape((bands, -1, 8, 4, 4)), 0, 2, 1, 4, 3)
    halves, pairs = ops.bits(words, "int16").reshape((bands, 8, 1, -1, 8)), []
    for p in range(4):
        if format == INT4:
            pair = halves >> INT4_BITS[p] & 15
        else:
            pair = halves >> FP4_MAGNITUDE_BITS[p] & 7 | halves >> (FP4_SIGN_BITS[p] - 3) & 8
        pairs.append(ops.bits(ops.cast(pair, "uint8"), "int32"))  # Four codes then move as one element.
    rows = [ops.xp.concatenate(pairs[odd::2], -1) for odd in range(2)]
    return ops.bits(ops.xp.concatenate(rows, 2), "uint8")


def codes_of(ops: ArrayOps, bands: Any, coding: Coding, rows: int, columns: int) -> Any:
    """`bands` are a slab's, with three axes."""
    matrices, count, _ = bands.shape
    codes = _codes(ops, bands[..., : coding.codes_bytes(columns)].reshape((matrices * count, -1)), coding.format)
    return codes.reshape((matrices, count * BAND_ROWS, -1))[:, :rows, :columns]


def records_of(ops: ArrayOps, bands: Any, coding: Coding, rows: int, columns: int) -> tuple[Any, Any]:
    """Likewise the scales, `as_stored`, and the zero points or None."""
    (matrices, count, _), start, groups = bands.shape, coding.codes_bytes(columns), ceil_div(columns, coding.group)
    records = bands[..., start : start + groups * coding.record_bytes].reshape((matrices, count, groups, -1))

    def by_row(array: Any) -> Any:
        array = ops.permute(array.reshape((matrices, count, groups, BAND_ROWS)), 0, 1, 3, 2)
        return array.reshape((matrices, count * BAND_ROWS, groups))[:, :rows]

    split = BAND_ROWS * coding.scale.size
    scales = by_row(ops.bits(records[..., :split], _stored_type(coding)))
    if not coding.zeros:
        return scales, None
    points = ops.bits(records[..., split:], "uint8")
    return scales, by_row(ops.xp.stack([points & 15, points >> 4], -1))


def _stored_type(coding: Coding) -> str:
    return "uint8" if coding.scale.size == 1 else coding.scale.name


def unpack(weight: LowBit) -> Unpacked:
    """In the weight's own orientation, even if it is transposed. Its `scale` and `order` stay with it."""
    ops, coding, rows, columns = ops_of_weight(weight), weight.coding, weight.rows, weight.columns
    batch = tuple(weight.data.shape[:-2])
    shape, of_groups = (*batch, rows, columns), (*batch, rows, ceil_div(columns, coding.group))
    with ops.scope():
        data = weight.data.reshape((math.prod(batch), *weight.data.shape[-2:]))

        def by_slab(function: Callable[..., Any]) -> Iterator[Any]:
            for slab in slabs_of(ops, shape):
                yield ops.run(function, slab.of(data, BAND_ROWS), coding=coding, rows=slab.rows, columns=columns)

        records = list(by_slab(records_of))
        scales = ops.joined([each[0] for each in records], of_groups, _stored_type(coding))
        return Unpacked(
            ops.joined(by_slab(codes_of), shape, "uint8"),
            ops.bits(scales, coding.scale.name) if coding.format == NVFP4 else scales,
            ops.joined([each[1] for each in records], of_groups, "uint8") if coding.zeros else None,
        )
