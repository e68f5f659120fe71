"""NumPy's product with a 4-bit B, which is decoded a slab at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.lowbit.array_ops import ArrayOps
from gemmery.lowbit.decoding import slab_values
from gemmery.lowbit.slabs import slabs_of
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS
from gemmery.problem.dtypes import F32, DType
from gemmery.problem.problem import Operand


def coded_product(a: NDArray[Any], b: Operand, batch: Any, dtype: DType, addresses: list[int]) -> NDArray[Any]:
    """`a` is f32, and belongs to this index of the batch. The weights are rounded to `dtype`."""
    assert b.coded
    view, (coding, pitch, transposed, order, _) = b.view, b.coded
    sums = np.zeros((*a.shape[:-1], view.shape[-2]), np.float32)
    if not (a.size and sums.size):
        return sums
    rows, columns = view.shape[:-3:-1] if transposed else view.shape[-2:]
    shape = *view.shape[:-2], ceil_div(rows, BAND_ROWS), coding.band_bytes(columns)
    data = view.laid_out(shape, (*view.strides[:-2], pitch, 1)).as_numpy(addresses[view.buffer])[batch]
    orders = order.as_numpy(addresses[order.buffer])[batch] if order else data
    ops = ArrayOps(a)
    # A weight is decoded once for all the matrices of A that share it.
    varies = [bool(x or y) for x, y in zip(data.strides[:-2], orders.strides[:-2], strict=True)]
    for index in np.ndindex(*(extent if flag else 1 for extent, flag in zip(data.shape, varies, strict=False))):
        sharing = tuple(each if flag else slice(None) for each, flag in zip(index, varies, strict=True))
        own, out = a[sharing], sums[sharing]
        # An order that is no permutation gives no meaningful result, and reads nothing out of bounds.
        places = np.clip(orders[index][0], 0, columns - 1) if order else None
        own = own if places is None or transposed else own[..., places]
        for slab in slabs_of(ops, (rows, columns)):
            bands = slab.of(data[index][None], BAND_ROWS)
            (weights,) = slab_values(ops, bands, None, coding, (slab.rows, columns), dtype, F32)
            if transposed:
                out += own[..., slab.top : slab.bottom] @ weights
            else:
                out[..., slab.top : slab.bottom] = own @ weights.T
        if places is not None and transposed:
            out[..., places] = out.copy()
    return sums
