"""The NumPy form of gm.reduce."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmery.expr.reductions import Reduction
from gemmery.problem.rounding import round_to
from gemmery.problem.view import View

_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_IDENTITIES = {"sum": 0, "max": -np.inf, "min": np.inf, "logsumexp": -np.inf, "argmax": -1, "argmin": -1}


def _fold(kind: str, values: Any, axis: int) -> Any:
    """It keeps the axis, with one entry."""
    if kind in _UFUNCS:
        return _UFUNCS[kind].reduce(values, axis, keepdims=True, initial=_IDENTITIES[kind])
    if kind == "logsumexp":
        maximum = _fold("max", values, axis)
        shift = np.where(np.isfinite(maximum), maximum, 0)
        return np.log(_fold("sum", np.exp(values - shift), axis)) + shift
    return getattr(np, kind)(values, axis, keepdims=True)


class HostFold:
    """Of one output, over one matrix, batch or group of rows that starts at `origin`. It takes panels of rows."""

    def __init__(self, reduction: Reduction, out: View, address: int, batch: Any, origin: int) -> None:
        self._reduction, self._dtype, self._origin = reduction, out.dtype, origin
        for axis in reduction.axes:
            out = out.resized(axis, 1)
        self._out = out.as_numpy(address)[batch]
        self._values: list[Any] = []
        self._indices: list[Any] = []

    def take(self, panel: Any, rows: slice) -> None:
        kind, axes = self._reduction
        if -1 in axes:
            panel = _fold(kind, panel, -1)
        if axes == (-1,):
            self._write(self._out[..., rows, :], panel)
            return
        found = _fold(kind, panel, -2)
        if self._reduction.gives_index:
            self._indices.append(found + rows.start - self._origin)
            found = np.take_along_axis(panel, found, -2)
        self._values.append(found)

    def finish(self) -> None:
        kind, axes = self._reduction
        if -2 in axes:
            found: Any = _fold(kind, np.concatenate(self._values, -2), -2) if self._values else _IDENTITIES[kind]
            if self._indices:
                found = np.take_along_axis(np.concatenate(self._indices, -2), found, -2)
            self._write(self._out, found)

    def _write(self, out: Any, found: Any) -> None:
        out[...] = found if self._reduction.gives_index else round_to(np.asarray(found, np.float64), self._dtype)
