"""The type in which each step of a Program computes.

Steps compute in the product's epilogue type, which is usually f32. Only the steps that a wide value reaches are
wider, so a comparison of int64 ids is exact and the activation after it still runs in f32.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from gemmery.expr.operators import JOIN
from gemmery.expr.program import INPUT, INTEGER, NUMBER, OPS, Program


class Value(Enum):
    """What a step holds. Each is named by the C++ type that stores it."""

    FLOAT = "float"
    DOUBLE = "double"
    INT64 = "i64"
    SMALL = "small"
    """A whole number that any float holds: a bool, an int8, or a comparison's result."""
    NUMBER = "number"
    WHOLE_NUMBER = "whole number"
    """Python's numbers take the type of the values that they meet, as in NumPy."""


class StepType(NamedTuple):
    operands: Value
    """FLOAT, DOUBLE or INT64: what the op's operands are converted to."""
    result: Value
    """Likewise, what its result is stored as."""


_NUMBERS = {Value.NUMBER, Value.WHOLE_NUMBER}
_WHOLE = {Value.INT64, Value.SMALL, Value.WHOLE_NUMBER}


def step_types(program: Program, inputs: Sequence[Value], default: Value) -> list[StepType]:
    """`default` is FLOAT or DOUBLE. Numbers are stored as doubles."""
    held: list[Value] = []
    types = []
    stored = {Value.FLOAT: default, Value.SMALL: default} | dict.fromkeys(_NUMBERS, Value.DOUBLE)
    for what, operands in program.steps:
        if what == INPUT:
            computed = result = inputs[operands[0]]
        elif what in (NUMBER, INTEGER):
            computed = result = Value.NUMBER if what == NUMBER else Value.WHOLE_NUMBER
        else:
            computed = _promoted(what, {held[operand] for operand in operands})
            result = Value.SMALL if OPS[what].logical and computed not in _NUMBERS else computed
        held.append(result)
        types.append(StepType(stored.get(computed, computed), stored.get(result, result)))
    return types


def _promoted(op: str, operands: set[Value]) -> Value:
    if op == JOIN or (Value.INT64 in operands and operands <= _WHOLE and OPS[op].integer):
        return Value.INT64
    if operands <= _NUMBERS:
        return Value.NUMBER
    return Value.DOUBLE if operands & {Value.DOUBLE, Value.INT64} else Value.FLOAT
