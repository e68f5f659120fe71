"""Made-up weights, for timing."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.lowbit.decoding import E8M0_BIAS
from gemmery.lowbit.packing import pack
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.coding import BAND_ROWS, INT4, MIDDLE, MXFP4, Coding

_PERIOD = 17
"""Bands repeat after so many."""
_E2M1_UNITS = (0b1010, 0, 0b0010)


def sample_bands(coding: Coding, rows: int, columns: int, exact: bool) -> NDArray[Any]:
    """One matrix's data, with scales of 1. Its codes are random, and stand for -1, 0 and 1 if they must be `exact`."""
    units = (MIDDLE - 1, MIDDLE, MIDDLE + 1) if coding.format == INT4 else _E2M1_UNITS
    whole, rest = divmod(rows, BAND_ROWS)
    height = _PERIOD * BAND_ROWS + rest
    codes = np.random.default_rng(0).choice(np.array(units if exact else range(16), np.uint8), (height, columns))
    shape = height, ceil_div(columns, coding.group)
    scales = np.full(shape, E8M0_BIAS if coding.format == MXFP4 else 1, coding.scale.numpy)
    zeros = np.full(shape, MIDDLE, np.uint8) if coding.zeros else None
    bands: NDArray[Any] = pack(codes, scales, zeros, coding.format, coding.group).data
    return np.concatenate([bands[np.arange(whole) % _PERIOD], bands[_PERIOD:]])
