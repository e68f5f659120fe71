"""What an output must hold, and how it is compared."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


def wide(array: Any) -> Values:
    array = np.asarray(array)
    return np.asarray(array.astype(np.complex128 if array.dtype.kind == "c" else np.float64))


def rounded(values: Values, dtype: np.dtype[Any]) -> Values:
    """Rounded once to the nearest of `dtype`, ties to even. Infinity is for types of 16 bits or more."""
    if dtype.kind == "i":
        return np.asarray(np.rint(np.clip(np.nan_to_num(values), np.iinfo(dtype).min, np.iinfo(dtype).max)))
    if dtype.kind in "fc" and dtype.itemsize >= 4:
        return np.asarray(values).astype(dtype)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    last_place = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    nearest, largest = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place), float(info.max)
    if dtype.itemsize == 1:
        return np.asarray(np.clip(nearest, -largest, largest))
    return np.asarray(np.where(np.abs(nearest) > largest, np.copysign(np.inf, nearest), nearest))


class Expected(NamedTuple):
    """An output before its rounding."""

    values: Values
    margin: Values | None = None
    """How far each may be off before that rounding. None is not at all."""

    def mismatches(self, got: Values) -> NDArray[np.bool_]:
        """NaN in one part of a complex value stands for NaN in both."""
        if self.margin is not None and got.dtype.kind == "c":
            real, imaginary = (Expected(part, self.margin) for part in (self.values.real, self.values.imag))
            wrong = real.mismatches(got.real) | imaginary.mismatches(got.imag)
            return np.asarray(wrong & ~(np.isnan(got) & np.isnan(self.values)))
        found = wide(got)
        if self.margin is None:
            low = rounded(self.values, got.dtype)
            right = found == low
        else:
            margin = np.where(np.isfinite(self.values), self.margin, 0)
            low = rounded(self.values - margin, got.dtype)
            right = (low <= found) & (found <= rounded(self.values + margin, got.dtype))
        return np.asarray(~(right | (np.isnan(found) & np.isnan(low))))

    def fault(self, got: Values, label: str) -> str | None:
        if got.shape != self.values.shape:
            return f"{label} has shape {got.shape}, not {self.values.shape}"
        if not (wrong := self.mismatches(got)).any():
            return None
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        return (
            f"{len(places):,} of {got.size:,} elements of {label} are wrong, "
            f"within {places.min(0).tolist()} to {places.max(0).tolist()}: "
            f"{list(first)} is {wide(got)[first]}, not {wide(rounded(self.values, got.dtype))[first]}"
        )
