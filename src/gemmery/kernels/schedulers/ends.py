"""The parameters of ends.cuh."""

from typing import Any

from gemmery.kernels.schema import Address, Struct
from gemmery.problem.dtypes import I64
from gemmery.problem.problem import Problem

ENDS = Struct("Ends", address="u64", stride="i64", count="int", wide="int")
SEARCHING_WAVES = 2
"""Of blocks that search through groups. With a block for each item, each would search from the start."""


def ends_values(problem: Problem) -> dict[str, Any]:
    """Without an array of ends, only the count of groups."""
    if not (ends := problem.ends):
        return {"count": problem.matrices}
    stride = ends.strides[0] * ends.dtype.size
    return {"address": Address(ends.buffer), "stride": stride, "count": ends.shape[0], "wide": ends.dtype is I64}
