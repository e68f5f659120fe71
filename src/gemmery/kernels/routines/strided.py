"""A matrix with any strides, as a routine's parameter."""

import math
from typing import Any

from gemmery.kernels.schema import Address, Struct
from gemmery.problem.view import View

STRIDED = Struct("Strided", address="u64", down="i64", across="i64")
"""The strides are in bytes."""


def strided_values(view: View) -> dict[str, Any]:
    down, across = (stride * view.dtype.size for stride in view.strides)
    return {"address": Address(view.buffer, view.offset), "down": down, "across": across}


def common_vector(*views: View) -> int:
    """How many adjacent elements of a row can move as one, in each of these matrices."""
    return math.gcd(*(math.gcd(view.vector(-1), view.shape[-1]) for view in views))
