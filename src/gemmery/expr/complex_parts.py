"""Rewrites a Program on complex values as one on their real and imaginary parts. No kernel has a complex step."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from gemmery.errors import ConfigError
from gemmery.expr import operators as op
from gemmery.expr.program import EACH_PART, INPUT, OPS, SELECTS_PARTS, Op, Program, Recorder, register

Parts = tuple[int, ...]
"""The step of a real value, or the two steps of a complex one."""
_MODULUS = register(Op("modulus", 2, "hypot(x, y)", np.hypot, None))
_GIVE_REAL = (op.ABSOLUTE, op.REAL, op.IMAGINARY)
_SCALING = (op.MULTIPLY, op.DIVIDE, op.GATE)
"""With a real second operand these act on each part, so that an infinite part does not spoil the other."""


def complex_steps(program: Program, inputs: Container[int]) -> list[bool]:
    """For each step, whether its value is complex, where these inputs are."""

    def of_op(what: str, operands: Sequence[bool]) -> bool:
        if what in _GIVE_REAL or OPS[what].logical:
            return False
        return what == op.COMPLEX or any(operands[OPS[what].on_complex == SELECTS_PARTS :])

    return program.values(lambda what, index: what == INPUT and index in inputs, of_op)


def _joined(real: Any, imaginary: Any) -> Any:
    real, imaginary = np.broadcast_arrays(real, imaginary)
    value = real.astype(np.result_type(real, np.complex64))
    value.imag = imaginary
    return value


@cache
def _part_of(what: str, part: int) -> str:
    """The op that gives one part of another's result, from both parts of each operand."""
    own = OPS[what]

    def numpy(*parts: Any) -> Any:
        return (np.real, np.imag)[part](own.numpy(*map(_joined, parts[::2], parts[1::2])))

    cuda = f"{own.on_complex}<T>({', '.join(('{x, y}', '{z, w}')[: own.arity])}).{('real', 'imag')[part]}"
    return register(Op(f"{own.name}.{part}", 2 * own.arity, cuda, numpy, None, headers=("complex.cuh",)))


class _Splitter(Recorder):
    def both(self, value: Parts) -> Parts:
        return value if len(value) == 2 else (*value, self.apply(op.IMAGINARY, value))

    def split(self, what: str, operands: Sequence[Parts]) -> Parts:
        x, rule = operands[0], OPS[what].on_complex
        if all(len(each) == 1 for each in operands):
            flat = tuple(each[0] for each in operands)
            return flat if what == op.COMPLEX else (self.apply(what, flat),)
        if what in _GIVE_REAL:
            return (self.apply(_MODULUS, x) if what == op.ABSOLUTE else x[what == op.IMAGINARY],)
        if what == op.CONJUGATE:
            return x[0], self.apply(op.NEGATE, x[1:])
        if what in (op.EQUAL, op.UNEQUAL):
            return (self.apply(op.AND if what == op.EQUAL else op.OR, self.each_part(what, operands)),)
        if rule is None:
            raise ConfigError(
                f"{OPS[what].name!r} has no meaning for complex values: "
                "apply it to gm.ops.abs, gm.ops.real or gm.ops.imag of the value"
            )
        if rule == EACH_PART:
            return self.each_part(what, operands)
        if rule == SELECTS_PARTS:
            condition = x if len(x) == 1 else (self.apply(op.OR, x),)
            if all(len(each) == 1 for each in operands[1:]):
                return self.split(what, [condition, *operands[1:]])
            return self.each_part(what, [condition * 2, *operands[1:]])
        if what == op.MULTIPLY and len(x) == 1:
            operands = operands[::-1]
        if what in _SCALING and len(operands[1]) == 1:
            return self.each_part(what, [operands[0], operands[1] * 2])
        parts = [part for each in operands for part in self.both(each)]
        return self.apply(_part_of(what, 0), parts), self.apply(_part_of(what, 1), parts)

    def each_part(self, what: str, operands: Sequence[Parts]) -> Parts:
        return tuple(self.apply(what, parts) for parts in zip(*map(self.both, operands), strict=True))


@lru_cache(maxsize=1024)
def in_parts(
    program: Program, inputs: tuple[bool, ...], results: tuple[bool, ...], conjugated: frozenset[int] = frozenset()
) -> Program:
    """`inputs` and `results` say which are complex, and so become two. A complex value needs a complex result.

    The `conjugated` inputs are given as their conjugates.
    """
    splitter = _Splitter()

    def leaf(what: str, index: int) -> Parts:
        if what != INPUT:
            return (splitter.leaf(what, index),)
        first = index + sum(inputs[:index])
        parts = tuple(splitter.leaf(INPUT, first + part) for part in range(1 + inputs[index]))
        return splitter.split(op.CONJUGATE, [parts]) if index in conjugated else parts

    values = zip(program.run(leaf, splitter.split), results, strict=True)
    steps = [step for value, is_complex in values for step in (splitter.both(value) if is_complex else value)]
    return splitter.program(steps).pruned()
