"""The maximum that a call may ask for. These checks come before any planning or allocating, on every back end.

The table in docs/api.md lists them, with the two of expr/recording.py.
"""

import math
from collections.abc import Sequence

from gemmery.errors import ConfigError, ShapeError
from gemmery.problem.problem import MAX_BATCH_RANK, MAX_EXTENT, Problem
from gemmery.problem.signature import Signature

MAX_BS = 8
"""They share one tile's width."""
MAX_ARRAYS = 64
"""Of args, and of outputs. Each takes room among a kernel's 32,764 bytes of parameters."""
MAX_BATCH_AXES = 32
"""numpy.broadcast_shapes takes no more."""
MAX_LAUNCHES = 1024
"""Batch axes that cannot be merged into MAX_BATCH_RANK are a loop of launches."""
MAX_INT8_K = (2**31 - 1) // 128**2
"""So that no int32 sum can overflow."""


def check_counts(signature: Signature) -> None:
    for what, count, limit in (
        ("Bs", len(signature.operands) - 1, MAX_BS),
        ("arrays in args", signature.args, MAX_ARRAYS),
        ("outputs", len(signature.out_dtypes), MAX_ARRAYS),
    ):
        if count > limit:
            raise ConfigError(f"this call has {count:,} {what}, and the limit is {limit}: make several calls")


def check_extents(batch: Sequence[int], m: int, n: int, k: int) -> None:
    for name, extent in (("M", m), ("N", n), ("K", k), ("the number of matrices", math.prod(batch))):
        if extent > MAX_EXTENT:
            raise ShapeError(f"{name} is {extent:,}, and the limit is {MAX_EXTENT:,}: compute the product in parts")


def check_launches(problem: Problem) -> None:
    if len(problem.batch) <= MAX_BATCH_RANK or problem.matrices <= MAX_LAUNCHES or problem.is_empty:
        return
    part = next(problem.simplified())
    launches = problem.matrices * problem.m // (part.matrices * part.m)
    if launches > MAX_LAUNCHES:
        raise ShapeError(
            f"the batch axes {problem.batch} are broadcast or strided so that they take {launches:,} launches, "
            f"and the limit is {MAX_LAUNCHES:,}: pass contiguous arrays with the full batch shape"
        )
