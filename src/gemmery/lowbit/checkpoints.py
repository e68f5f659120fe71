"""Reads other libraries' 4-bit tensors. `gm.formats` documents their layouts.

A loader that has a checkpoint's settings passes `group`, which is -1 for the whole row. Without it, the shapes decide.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmery.errors import ConfigError, ShapeError
from gemmery.expr.recording import NUMBER_TYPES
from gemmery.lowbit.array_ops import ArrayOps, check_shape, check_type, ops_for, type_name
from gemmery.lowbit.packing import FIXED_CODINGS, GROUP_MULTIPLE, SCALE_TYPES, Unpacked, as_stored, coding_of, packed
from gemmery.lowbit.slabs import Slab, stacked
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import INT4, MIDDLE, MXFP4, NVFP4
from gemmery.problem.operands import LowBit

PER_WORD = 8
_WORDS = ("int32", "uint32")
_ONE_IN_EACH_NIBBLE = 0x11111111


def _nibbles(ops: ArrayOps, array: Any) -> Any:
    """Along the last axis, the lowest first."""
    data = ops.bits(array, "uint8")
    return ops.xp.stack([data & 15, data >> 4], -1).reshape((*data.shape[:-1], 2 * data.shape[-1]))


def _awq_nibbles(ops: ArrayOps, words: Any) -> Any:
    """A word holds the four even columns, and then the four odd ones."""
    columns = _nibbles(ops, words).reshape((*words.shape, 2, 4)).swapaxes(-1, -2)
    return columns.reshape((*words.shape[:-1], PER_WORD * words.shape[-1]))


def _matrix_shape(label: str, array: Any, layout: str, *types: str, rank: int = 2) -> tuple[int, ...]:
    check_type(label, array, *types)
    if array.ndim < rank:
        raise ShapeError(f"{label} has shape {tuple(array.shape)}, but must be (..., {layout})")
    return tuple(array.shape)


def _group_size(label: str, columns: int, groups: int, given: int | None) -> int | None:
    """None for the whole row. Only a power of two is taken to leave a partial group."""
    if given is None:
        if groups == 1 or not columns:
            return None
        least = ceil_div(columns, max(groups, 1))
        given = least if least * groups == columns else 1 << (least - 1).bit_length()
    size = max(columns, 1) if given == -1 else given
    if size < 1 or ceil_div(columns, size) != groups:
        raise ShapeError(f"{label} has {groups} groups, which do not fit K = {columns} in groups of {size}")
    if groups > 1 and size % GROUP_MULTIPLE:
        raise ShapeError(
            f"{label} has groups of {size} columns, but a group must be a multiple of {GROUP_MULTIPLE} or the whole row"
        )
    return size if groups > 1 else None


def _order_of(
    ops: ArrayOps, label: str, g_idx: Any, shape: Sequence[int], groups: int, group: int | None
) -> tuple[Any, int | None]:
    """The order that sorts the columns by group, unless they are sorted, and the size of the groups if that shows."""
    *batch, _, columns = shape
    check_type(label, g_idx, "int32", "int64")
    if tuple(g_idx.shape) != (columns,):
        check_shape(label, g_idx, (*batch, columns), f"a weight of {tuple(shape)}")
    known = ops.on_host(g_idx)
    if known is not None:
        if not known.size:
            return None, group
        if known.min() < 0 or known.max() >= groups:
            raise ShapeError(f"{label} runs from {known.min()} to {known.max()}, but there are {groups} groups")
        in_order = np.sort(known, axis=-1)
        size = max(1, int((known.reshape(-1, columns)[0] == 0).sum())) if group is None else group
        if (in_order != np.arange(columns) // (columns if size == -1 else max(size, 1))).any():
            raise ShapeError(f"{label} has unequal groups: each but the last must have {size} columns")
        if (known == in_order).all():
            return None, size
        group = size
    return ops.cast(ops.argsort(g_idx), "int32"), group


def _int4(
    ops: ArrayOps,
    codes: Callable[[Slab], Any],
    shape: Sequence[int],
    scales: Any,
    zeros: Any,
    group: int | None,
    order: Any = None,
) -> LowBit:
    """`scales` and `zeros` are (..., N, groups), and `codes` gives a slab's in the true order of columns."""
    *batch, _, columns = shape
    coding = coding_of(INT4, group, columns, type_name(scales), zeros is not None)
    scales, zeros = stacked(ops, scales, batch), None if zeros is None else stacked(ops, zeros, batch)
    picks = None if order is None else stacked(ops, order[..., None, :], batch)

    def read(slab: Slab) -> Unpacked:
        stored = codes(slab) if picks is None else ops.take_columns(codes(slab), slab.of(picks))
        return Unpacked(stored, slab.of(scales), None if zeros is None else slab.of(zeros))

    return packed(ops, read, shape, coding, order=order)


def _groups_first(qzeros: Any, scales: Any, shape: Sequence[int], reason: str) -> int:
    """Checks the side arrays of GPTQ or AWQ, and gives the number of groups."""
    *batch, rows, _ = shape
    groups = _matrix_shape("scales", scales, "groups, N", *SCALE_TYPES[INT4])[-2]
    check_shape("scales", scales, (*batch, groups, rows), reason)
    check_type("qzeros", qzeros, *_WORDS)
    check_shape("qzeros", qzeros, (*batch, groups, ceil_div(rows, PER_WORD)), f"{reason}, with {groups} groups,")
    return groups


def gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int = 1, group: int | None = None
) -> LowBit:
    if version not in (1, 2):
        raise ConfigError(f"GPTQ's version must be 1 or 2, not {version!r}")
    ops = ops_for(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    *batch, words, rows = _matrix_shape("qweight", qweight, "K / 8, N", *_WORDS)
    shape = *batch, rows, words * PER_WORD
    groups = _groups_first(qzeros, scales, shape, f"a 4-bit qweight of {tuple(qweight.shape)}")
    with ops.scope():
        order, group = (None, group) if g_idx is None else _order_of(ops, "g_idx", g_idx, shape, groups, group)
        # Version 1 takes the ones from a whole word, so that a zero point of 0 borrows from the next.
        zeros = _nibbles(ops, ops.bits(qzeros, "int32") + _ONE_IN_EACH_NIBBLE * (version == 1))[..., :rows]
        is_symmetric = ops.on_host((zeros == MIDDLE).all())
        by_row = stacked(ops, qweight, batch).swapaxes(-1, -2)
        return _int4(
            ops,
            lambda slab: _nibbles(ops, slab.of(by_row)),
            shape,
            scales.swapaxes(-1, -2),
            None if is_symmetric else zeros.swapaxes(-1, -2),
            _group_size("scales", shape[-1], groups, group),
            order,
        )


def awq(qweight: Any, qzeros: Any, scales: Any, *, group: int | None = None) -> LowBit:
    ops = ops_for(qweight=qweight, qzeros=qzeros, scales=scales)
    *batch, columns, words = _matrix_shape("qweight", qweight, "K, N / 8", *_WORDS)
    shape = *batch, words * PER_WORD, columns
    groups = _groups_first(qzeros, scales, shape, f"a 4-bit qweight of {tuple(qweight.shape)}")
    with ops.scope():
        by_row = stacked(ops, qweight, batch).swapaxes(-1, -2)
        return _int4(
            ops,
            lambda slab: _awq_nibbles(ops, slab.of(by_row, PER_WORD).swapaxes(-1, -2)).swapaxes(-1, -2),
            shape,
            scales.swapaxes(-1, -2),
            _awq_nibbles(ops, qzeros).swapaxes(-1, -2),
            _group_size("scales", columns, groups, group),
        )


def compressed_tensors(
    weight_packed: Any,
    weight_scale: Any,
    weight_zero_point: Any = None,
    *,
    weight_g_idx: Any = None,
    columns: int | None = None,
    group: int | None = None,
) -> LowBit:
    """`columns` is the K of `weight_shape`, which need not fill the last word."""
    points = weight_zero_point
    ops = ops_for(
        weight_packed=weight_packed, weight_scale=weight_scale, weight_zero_point=points, weight_g_idx=weight_g_idx
    )
    *batch, rows, words = _matrix_shape("weight_packed", weight_packed, "N, K / 8", *_WORDS)
    shape = *batch, rows, words * PER_WORD if columns is None else columns
    check_shape("weight_packed", weight_packed, (*batch, rows, ceil_div(shape[-1], PER_WORD)), f"a weight of {shape}")
    reason = f"a 4-bit weight_packed of {tuple(weight_packed.shape)}"
    groups = _matrix_shape("weight_scale", weight_scale, "N, groups", *SCALE_TYPES[INT4])[-1]
    check_shape("weight_scale", weight_scale, (*batch, rows, groups), reason)
    with ops.scope():
        order = None
        if weight_g_idx is not None:
            order, group = _order_of(ops, "weight_g_idx", weight_g_idx, shape, groups, group)
        if points is not None:
            check_type("weight_zero_point", points, *_WORDS)
            wanted = *batch, ceil_div(rows, PER_WORD), groups
            check_shape("weight_zero_point", points, wanted, f"{reason}, with {groups} groups,")
            points = _nibbles(ops, points.swapaxes(-1, -2))[..., :rows].swapaxes(-1, -2)
        by_row, size = stacked(ops, weight_packed, batch), _group_size("weight_scale", shape[-1], groups, group)
        return _int4(
            ops, lambda slab: _nibbles(ops, slab.of(by_row))[..., : shape[-1]], shape, weight_scale, points, size, order
        )


def _fp4(ops: ArrayOps, format: str, pairs: Any, scales: Any, overall: Any = None) -> LowBit:
    """`pairs` is (..., N, K / 2)."""
    (*batch, rows, count), coding = pairs.shape, FIXED_CODINGS[format]
    pairs, scales = stacked(ops, ops.bits(pairs, "uint8"), batch), stacked(ops, as_stored(ops, scales, coding), batch)

    def read(slab: Slab) -> Unpacked:
        return Unpacked(_nibbles(ops, slab.of(pairs)), slab.of(scales), None)

    return packed(ops, read, (*batch, rows, 2 * count), coding, overall)


def mxfp4(blocks: Any, scales: Any) -> LowBit:
    ops, size = ops_for(blocks=blocks, scales=scales), FIXED_CODINGS[MXFP4].group // 2
    *outer, groups, _ = _matrix_shape("blocks", blocks, f"N, K / 32, {size}", "uint8", rank=3)
    check_shape("blocks", blocks, (*outer, groups, size), "MXFP4")
    check_type("scales", scales, *SCALE_TYPES[MXFP4])
    check_shape("scales", scales, (*outer, groups), f"a weight with blocks of {tuple(blocks.shape)}")
    with ops.scope():
        return _fp4(ops, MXFP4, blocks.reshape((*outer, groups * size)), scales)


def nvfp4(weight: Any, weight_scale: Any, weight_scale_2: Any) -> LowBit:
    is_number = isinstance(weight_scale_2, NUMBER_TYPES)
    ops = ops_for(weight=weight, weight_scale=weight_scale, weight_scale_2=None if is_number else weight_scale_2)
    *batch, rows, count = _matrix_shape("weight", weight, "N, K / 2", "uint8", "float4_e2m1fn_x2")
    check_type("weight_scale", weight_scale, *SCALE_TYPES[NVFP4])
    groups = ceil_div(2 * count, FIXED_CODINGS[NVFP4].group)
    check_shape("weight_scale", weight_scale, (*batch, rows, groups), f"a weight of {tuple(weight.shape)}")
    with ops.scope():
        overall = ops.full((), float(weight_scale_2), "float32") if is_number else weight_scale_2
        check_type("weight_scale_2", overall, "float32", "bfloat16", "float16")
        own = tuple(overall.shape)
        if math.prod(own) == 1:
            own = ()
        elif own in ((*batch,), (*batch, 1), (*batch, 1, 1)):
            own = *batch, 1, 1
        elif own != (*batch, rows, 1):
            raise ShapeError(
                f"weight_scale_2 has shape {own}, but needs one entry, one for each matrix of {tuple(batch)}, "
                f"or one for each row, as {(*batch, rows, 1)}"
            )
        return _fp4(ops, NVFP4, weight, weight_scale, ops.joined([ops.cast(overall, "float32")], own, "float32"))
