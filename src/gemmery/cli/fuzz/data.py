"""The values that an Array's description stands for."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.cli.fuzz.case import PERMUTATION, REALS, SCALES, Array, Fill


def write(array: Array, view: NDArray[Any]) -> None:
    if array.fill is None or not view.size:
        return
    random = np.random.default_rng(array.seed)
    view[...] = _drawn(array.fill, view.dtype, view.shape, random)
    if array.ramp:
        axis, reach = array.ramp
        factors = np.exp2(np.linspace(-reach, reach, view.shape[axis]).round())
        view[...] = view * factors.reshape(-1, *[1] * (-1 - axis))
    for _ in range(array.nans):
        view[tuple(random.integers(extent) for extent in view.shape)] = _spoiled(view.dtype, random)


def _drawn(fill: Fill, dtype: np.dtype[Any], shape: tuple[int, ...], random: np.random.Generator) -> Any:
    if isinstance(fill, tuple):
        return fill
    if isinstance(fill, range):
        return random.integers(fill.start, fill.stop, shape)
    if fill == PERMUTATION:
        return random.random(shape).argsort()
    if fill == REALS:
        # Rows and columns differ in magnitude, so that a block which takes its neighbour's scale shows.
        rows, columns = (random.lognormal(0, 1, lines) for lines in ((*shape[:-1], 1), shape[-1]))
        return random.standard_normal(shape, np.float32) * rows * columns / 64
    return _palette(dtype, fill).take(random.integers(256, size=shape, dtype=np.uint8))


@cache
def _palette(dtype: np.dtype[Any], fill: int | str) -> NDArray[Any]:
    """256 values to draw from: a look-up is quicker than a cast."""
    if fill == SCALES:
        return np.resize([0.5, 1, 2], 256).astype(dtype)
    values = np.linspace(-int(fill) - 0.49, int(fill) + 0.49, 256).round()
    return np.asarray(values + 1j * values.reshape(16, 16).T.ravel() if dtype.kind == "c" else values).astype(dtype)


def _spoiled(dtype: np.dtype[Any], random: np.random.Generator) -> Any:
    """An index of 2³² would be 0 if it lost its upper half."""
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        return random.choice([limits.min, limits.max, min(2**32, limits.max)])
    return complex(np.nan, np.nan) if dtype.kind == "c" else np.nan
