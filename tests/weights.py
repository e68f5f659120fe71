"""Random narrow weights, each with the values that it stands for, worked out from its codes in f64."""

import numpy as np
from harness import holding, numpy_type, wide

import gemmery as gm
from gemmery.lowbit.packing import pack

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def spread(scales, group, columns):
    return np.repeat(wide(scales), group, axis=-1)[..., :columns]


def in_guards(w):
    return gm.LowBit(holding(w.data, "i8"), w.coding, w.rows, w.columns, w.scale, w.order)


def coded(format, codes, scales, zeros=None, group=None, **more):
    group = {"mxfp4": 32, "nvfp4": 16}.get(format, group)
    columns, w = codes.shape[-1], in_guards(pack(codes, scales, zeros, format, group, **more))
    if format == "int4":
        steps = wide(codes) - (8 if zeros is None else spread(zeros, group or columns, columns))
    else:
        steps = E2M1[codes]
    if format == "mxfp4":
        scales = np.where(scales == 255, np.nan, 2.0 ** (wide(scales) - 127))
    with np.errstate(invalid="ignore"):
        return w, steps * spread(scales, group or columns, columns)


def weight(rng, kind, shape, scale_type="bf16", order=None):
    """Small multiples of a power of two, so that sums are exact. `kind` is a format, with any group after a dash."""
    format, _, size = kind.partition("-")
    *outer, columns = shape
    if format in ("i8", "e4m3", "e5m2"):
        values, rows = holding(rng.integers(-4, 5, shape), format, align=True), shape[-2]
        sides = {"row": (rows, 1), "128": (rows, -(-columns // 128)), "block": (-(-rows // 128), -(-columns // 128))}
        scales = holding(2.0 ** rng.integers(-1, 2, (*shape[:-2], *sides[size])), scale_type)
        by_row = np.repeat(scales, 128, axis=-2)[..., :rows, :] if size == "block" else scales
        return gm.Scaled(values, scales), wide(values) * spread(by_row, columns if size == "row" else 128, columns)
    group = {"mxfp4": 32, "nvfp4": 16}.get(format) or (None if size == "row" else int(size.rstrip("s")))
    powers = rng.integers(-2, 1, (*outer, -(-columns // (group or columns))))
    scale_type = "e4m3" if format == "nvfp4" else scale_type
    scales = (powers + 127).astype(np.uint8) if format == "mxfp4" else (2.0**powers).astype(numpy_type(scale_type))
    zeros = rng.integers(0, 16, powers.shape, np.uint8) if format == "int4" and not size.endswith("s") else None
    overall = np.array(0.5, np.float32) if format == "nvfp4" else None
    w, values = coded(format, rng.integers(0, 16, shape, np.uint8), scales, zeros, group, scale=overall, order=order)
    if order is not None:
        np.put_along_axis(values, np.broadcast_to(order[..., None, :], shape), values.copy(), -1)
    return w, values * (1 if overall is None else 0.5)
