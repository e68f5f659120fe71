"""Rounds a result to its output type on the host, by the rules of kernels/numbers.cuh."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.problem.dtypes import F32, F64, FP8, I8, I32, DType


def round_to(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """f32 or f64 `values` in `dtype`, rounded once, to nearest even."""
    if values.dtype == dtype.numpy and dtype in (F32, F64):
        return values
    with np.errstate(all="ignore"):
        if dtype in (I8, I32):
            values = np.rint(np.clip(np.nan_to_num(values.astype(np.float64)), -dtype.largest - 1, dtype.largest))
        elif dtype not in (F32, F64) and values.dtype == np.float64:
            values = _round_to_odd(values)
        if dtype in FP8:
            values = np.where(np.isfinite(values), np.clip(values, -dtype.largest, dtype.largest), values)
        return values.astype(dtype.numpy, copy=False)


def _round_to_odd(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """To f32, in such a way that rounding on to a narrower type counts as one rounding."""
    nearest = values.astype(np.float32)
    odd = (nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values))) | np.uint32(1)
    return np.where((nearest == values) | np.isnan(values), nearest, odd.view(np.float32))


def scale_for(largest: Any, dtype: DType) -> Any:
    """The f32 scale of a block whose largest finite magnitude this is."""
    ratio = (largest / largest.dtype.type(dtype.largest)).astype(np.float32)
    return np.where(largest == 0, 1, np.maximum(ratio, np.finfo(np.float32).tiny))
