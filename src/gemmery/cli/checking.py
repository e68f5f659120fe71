"""Checks the result of a described problem against plain NumPy in f64."""

from __future__ import annotations

from typing import Any

import numpy as np

import gemmery as gm
from gemmery.cli.description import Arguments, Description
from gemmery.problem.dtypes import dtype_of
from gemmery.problem.rounding import round_to

FUNCTION_ERROR = 2.0**-16
"""Of the largest result. It covers an epilogue's functions in f32, and the subnormal numbers of a quantised block."""


def is_right(description: Description, arguments: Arguments, result: Any) -> bool:
    """The arrays must hold small integers, and their scales powers of two."""
    (a, b, *cuts), keywords, own = arguments.operands, arguments.keywords, description.named_epilogue
    columns = [result, a, b, *keywords["args"], *[keywords["c"]] * own.has_c]
    for ours, x, ys, *more in zip(*columns, strict=True) if description.grouped else [columns]:
        sums = [_product(description, _dense(x), _dense(y), *cuts) for y in (ys if own.bs > 1 else [ys])]
        exact = own.on_host(*sums, *map(_dense, more))
        if description.symmetric:
            exact = np.tril(exact) + np.tril(exact, -1).mT
        if not _matches(ours, exact, own.is_exact):
            return False
    return True


def _dense(operand: Any) -> Any:
    if isinstance(operand, gm.Scaled) and np.iscomplexobj(operand.values):
        return _dense(operand.values) * operand.scale
    if isinstance(operand, gm.Scaled | gm.LowBit):
        return gm.dequantize(operand, "float64")
    if isinstance(operand, gm.Gathered):
        return np.take(_dense(operand.values), operand.index, operand.axis)
    return operand.astype(np.complex128 if np.iscomplexobj(operand) else np.float64)


def _product(description: Description, a: Any, b: Any, cuts: Any = None) -> Any:
    if cuts is None:
        return a @ b
    if description.ragged_rows:
        return np.concatenate([rows @ matrix for rows, matrix in zip(np.split(a, cuts[:-1]), b, strict=True)])
    multiple = description.multiple
    starts = cuts[:-1] if description.ragged_k else np.arange(1, cuts) * (len(b) // cuts // multiple * multiple)
    return np.stack([x @ y for x, y in zip(np.split(a, starts, axis=1), np.split(b, starts), strict=True)])


def _matches(result: Any, exact: Any, is_exact: bool) -> bool:
    is_scaled = isinstance(result, gm.Scaled)
    dtype = dtype_of((result.values if is_scaled else result).dtype, "the result")
    expected = exact if is_scaled or dtype.part or exact.dtype.kind == "i" else round_to(exact, dtype)
    if is_exact or result.shape != exact.shape:
        return np.array_equal(result, expected)
    # A value within the functions' error may round to either neighbour.
    slack = FUNCTION_ERROR * np.abs(exact).max(initial=0) + (dtype.numpy.kind == "i")
    return np.allclose(_dense(result), _dense(expected), rtol=dtype.epsilon, atol=slack)
