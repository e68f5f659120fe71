"""What each product must give, from NumPy alone. It shares no code with the back ends.

Sums are taken in f64, and are exact because the inputs are small integers. Epilogues then compute
in the documented type, so every result but an activation's must match exactly.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmery.cli.fuzz.case import Case
from gemmery.problem.operands import Mapped, Scaled

Values = NDArray[Any]
SCALE_BLOCK = 128
TOLERANCES = {"float32": 1e-5, "float64": 1e-13}
"""Of an activation, as a share of 1 + |result|, by the type in which it is computed."""


class Expected(NamedTuple):
    """An output before its rounding. An activation gives one of these, so it must be an epilogue's last step."""

    values: Values
    tolerance: float = 0.0

    def mismatches(self, got: Values) -> NDArray[np.bool_]:
        wide = _wide(got)
        if not self.tolerance:
            low = rounded(self.values, got.dtype)
            right = wide == low
        else:
            margin = self.tolerance * (1 + np.abs(self.values))
            low = rounded(self.values - margin, got.dtype)
            right = (low <= wide) & (wide <= rounded(self.values + margin, got.dtype))
        return np.asarray(~(right | (np.isnan(wide) & np.isnan(low))))


def rounded(values: Values, dtype: np.dtype[Any]) -> Values:
    """Finite values or NaN, rounded once to the nearest of `dtype`, ties to even."""
    if dtype.kind == "i":
        return np.asarray(np.rint(np.clip(np.nan_to_num(values), np.iinfo(dtype).min, np.iinfo(dtype).max)))
    if dtype.kind == "f" and dtype.itemsize >= 4:
        return values.astype(dtype)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    last_place = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    nearest, largest = np.ldexp(np.rint(np.ldexp(values, -last_place)), last_place), float(info.max)
    if dtype.itemsize == 1:
        return np.asarray(np.clip(nearest, -largest, largest))
    return np.asarray(np.where(np.abs(nearest) > largest, np.copysign(np.inf, nearest), nearest))


def _activation(function: Any) -> Any:
    return lambda x: Expected(function(_wide(x)), TOLERANCES[x.dtype.name])


def _erf(x: Values) -> Values:
    distinct, places = np.unique(np.clip(x, -7, 7), return_inverse=True)
    return np.array([math.erf(value) for value in distinct])[places].reshape(x.shape)


ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
}
OPS = SimpleNamespace(
    relu=lambda x: np.maximum(x, 0),
    abs=np.abs,
    minimum=np.minimum,
    maximum=np.maximum,
    clamp=np.clip,
    where=np.where,
    **{name: _activation(function) for name, function in ACTIVATIONS.items()},
)


def expected(case: Case) -> list[Expected]:
    """For a case that is realised with OPS: one for each array of `out`, in order."""
    product, (a, b, *more), keywords = case
    if product.__name__ != "grouped_matmul":
        return _outputs(a, b, _cuts(a, more, keywords), keywords)
    members = []
    for index, pair in enumerate(zip(a, b, strict=True)):
        own = {"args": [arg[index] if isinstance(arg, list) else arg for arg in keywords.get("args", ())]}
        own |= {"c": keywords["c"][index]} if "c" in keywords else {}
        members += _outputs(*pair, None, keywords | own)
    return members


def _cuts(a: Any, more: list[Any], keywords: dict[str, Any]) -> list[int] | None:
    """0, and then the end of each group or partition."""
    if not more:
        return None
    if not isinstance(more[0], int):
        return [0, *more[0].tolist()]
    k, count, multiple = a.shape[-1], more[0], keywords.get("multiple", 1)
    return [index * (k // count - k // count % multiple) for index in range(count)] + [k]


def _wide(array: Any) -> Values:
    return np.asarray(array).astype(np.float64)


def _operand(operand: Any) -> Values:
    if isinstance(operand, Mapped):
        return _wide(rounded(operand.function(_wide(operand.values)), operand.values.dtype))
    if not isinstance(operand, Scaled):
        return _wide(operand)
    scale = _wide(operand.scale)
    for axis in (-2, -1) if scale.ndim else ():
        if scale.shape[axis] not in (1, operand.shape[axis]):
            scale = scale.take(np.arange(operand.shape[axis]) // SCALE_BLOCK, axis)
    return _wide(operand.values) * scale


def _sums(a: Values, b: Values, cuts: list[int] | None) -> Values:
    if cuts is None:
        return np.asarray(a @ b)
    spans = list(map(slice, cuts, cuts[1:]))
    sums = np.zeros((len(a), b.shape[-1]) if b.ndim == 3 else (len(spans), len(a), b.shape[-1]))
    for group, span in enumerate(spans):
        if b.ndim == 3:
            sums[span] = a[span] @ b[group]
        else:
            sums[group] = a[:, span] @ b[span]
    return sums


def _outputs(a: Any, b: Any, cuts: list[int] | None, keywords: dict[str, Any]) -> list[Expected]:
    bs = b if isinstance(b, tuple) else (b,)
    compute = np.float64 if getattr(a, "values", a).dtype in (np.float64, np.int8) else np.float32
    row_cuts = cuts if len(bs[0].shape) == 3 else None

    def by_element(arg: Any) -> Values:
        """In ragged rows, an argument may have a row for each group."""
        wide = _wide(arg)
        if row_cuts is None or wide.ndim < 3:
            return wide
        rows = np.repeat(wide[:, 0], np.diff(row_cuts), axis=0)
        return np.pad(rows, [(0, a.shape[0] - len(rows)), (0, 0)])

    alpha, beta, left = keywords.get("alpha", 1), keywords.get("beta", "c" in keywords), _operand(a)
    sums = [_sums(left, _operand(each), cuts) for each in bs]
    sums = [alpha * each if alpha else np.zeros_like(each) for each in sums]
    if beta:
        sums[0] = sums[0] + beta * by_element(keywords["c"])
    inputs = [each.astype(compute) for each in (*sums, *map(by_element, keywords.get("args", ())))]
    results = keywords["epilogue"](*inputs) if "epilogue" in keywords else tuple(inputs)
    outputs = []
    for result in results if type(results) is tuple else [results]:
        values, tolerance = result if isinstance(result, Expected) else (result, 0.0)
        outputs.append(Expected(_wide(np.broadcast_to(values, sums[0].shape)), tolerance))
        if row_cuts:
            outputs[-1].values[row_cuts[-1] :] = 0
    return outputs
