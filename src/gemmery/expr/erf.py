"""The error function on NumPy arrays, which NumPy lacks: a short Taylor series about the nearest of many nodes."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

NODES_PER_UNIT = 256
LIMIT = 6
"""Beyond this, erf rounds to 1 in f64."""
TERMS = {4: 3, 8: 7}
"""By the size of the type."""
CHUNK = 16384
"""So many elements at a time, so that the intermediate arrays stay in the cache."""


@cache
def _coefficients(dtype: np.dtype[Any]) -> list[NDArray[Any]]:
    """For each power of the distance, counted in nodes. The derivatives are Hermite polynomials times a Gaussian."""
    x = np.arange(LIMIT * NODES_PER_UNIT + 1) / NODES_PER_UNIT
    rows, before, derivative = (
        [np.array([math.erf(each) for each in x])],
        0 * x,
        2 / math.sqrt(math.pi) * np.exp(-x * x),
    )
    for order in range(1, TERMS[dtype.itemsize] + 1):
        rows.append(derivative / math.factorial(order) / NODES_PER_UNIT**order)
        before, derivative = derivative, -2 * x * derivative - 2 * (order - 1) * before
    return [row.astype(dtype) for row in rows]


def erf(x: Any) -> NDArray[Any]:
    values = np.asarray(x, np.result_type(x, np.float32))
    flat, (*lower, highest) = values.reshape(-1), _coefficients(values.dtype)
    result = np.empty_like(flat)
    with np.errstate(invalid="ignore"):  # NaN takes any node, and stays NaN through its distance.
        for start in range(0, flat.size, CHUNK):
            part = flat[start : start + CHUNK]
            distance = np.minimum(np.abs(part), LIMIT) * NODES_PER_UNIT
            nearest = np.rint(distance)
            distance -= nearest
            nodes = nearest.astype(np.intp)
            total = highest.take(nodes, mode="clip")
            for row in reversed(lower):
                total *= distance
                total += row.take(nodes, mode="clip")
            np.copysign(total, part, out=result[start : start + CHUNK])
    return result.reshape(values.shape)
