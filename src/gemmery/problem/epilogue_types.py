"""The types in which a problem's epilogue computes."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from gemmery.expr.program import INTEGER, NUMBER, OPS, Program
from gemmery.expr.step_types import Value, step_types
from gemmery.problem.dtypes import BOOL, F32, F64, I8, I32, I64, DType

_HELD_AS = {F64: Value.DOUBLE, I64: Value.INT64, I32: Value.INT64, I8: Value.SMALL, BOOL: Value.SMALL}
_STORED_AS = {Value.FLOAT: F32, Value.DOUBLE: F64, Value.INT64: I64}


class EpilogueTypes(NamedTuple):
    inputs: tuple[DType, ...]
    """What the accumulators, and then the arguments, are converted to."""
    operands: tuple[DType, ...]
    values: tuple[DType, ...]
    """For each step: what its operands are converted to, and what it is stored as."""
    numbers: DType
    results: DType


@lru_cache(maxsize=1024)
def epilogue_types(
    program: Program, compute: DType, accumulators: int, args: tuple[DType, ...], outs: tuple[DType, ...]
) -> EpilogueTypes:
    """`compute` follows the operands. An output that holds more than f32 does makes every step f64."""
    if compute is I32:
        steps = (I32,) * len(program.steps)
        return EpilogueTypes((I32,) * (accumulators + len(args)), steps, steps, F32, I32)
    default = F64 if {F64, I32} & set(outs) else compute
    inputs = [*[Value.FLOAT] * accumulators, *(_HELD_AS.get(dtype, Value.FLOAT) for dtype in args)]
    types = step_types(program, inputs, _HELD_AS.get(default, Value.FLOAT))
    operands, values = (tuple(map(_STORED_AS.__getitem__, column)) for column in zip(*types, strict=True))
    of_ops = {dtype for dtype, (what, _) in zip(operands, program.steps, strict=True) if what in OPS}
    of_results = {values[step] for step in program.results if program.steps[step][0] not in (NUMBER, INTEGER)}
    return EpilogueTypes(
        tuple(default if each in (Value.FLOAT, Value.SMALL) else _STORED_AS[each] for each in inputs),
        operands,
        values,
        F32 if of_ops | {default} == {F32} else F64,
        F32 if of_results | {default} == {F32} else F64,
    )
