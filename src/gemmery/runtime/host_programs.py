"""Evaluates a traced element-wise program in NumPy, each step in the type that a kernel gives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gemmery.expr.program import INPUT, OPS, Program
from gemmery.problem.epilogue_types import EpilogueTypes


def widened(array: Any, dtype: np.dtype[Any]) -> Any:
    """Converts without repeating what is broadcast."""
    if array.dtype == dtype:
        return array
    if 0 not in array.strides:
        return array.astype(dtype)
    once = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return np.broadcast_to(once.astype(dtype), array.shape)


@lru_cache(maxsize=1024)
def evaluator(program: Program, types: EpilogueTypes) -> Callable[[Sequence[Any], list[float]], list[Any]]:
    """From the inputs and the numbers to the results."""
    steps = [
        (what, operands, OPS[what].numpy if what in OPS else None, taken.numpy, stored.numpy)
        for (what, operands), taken, stored in zip(program.steps, types.operands, types.values, strict=True)
    ]

    def evaluate(inputs: Sequence[Any], numbers: list[float]) -> list[Any]:
        values: list[Any] = []
        for what, operands, function, taken, stored in steps:
            if function:
                found = function(*[widened(values[each], taken) for each in operands])
            else:
                found = (inputs if what == INPUT else numbers)[operands[0]]
            values.append(widened(np.asarray(found), stored))
        return [widened(values[result], types.results.numpy) for result in program.results]

    return evaluate
