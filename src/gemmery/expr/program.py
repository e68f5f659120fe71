"""An element-wise function as a short list of steps. It is plain data, with no number and no array in it."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")
_new = tuple.__new__  # Quicker than a NamedTuple's own constructor, and this runs on every call.


@dataclass(frozen=True)
class Op:
    """An element-wise operation in all its forms."""

    name: str
    arity: int
    cuda: str
    """An expression in x, y, z and w, all of the floating type T."""
    numpy: Callable[..., Any]
    derivative: Callable[..., Any] | None
    """From traced values to the partial derivative, or a tuple of one for each. None in it stands for 0."""
    selects: bool = False
    """Whether a partial derivative of 0 blocks any gradient, even one that is infinite or NaN."""
    integer: str | None = None
    """The expression for int64 operands, if it has an exact one. Other ops take them as doubles."""
    logical: bool = False
    """Whether the result is 1 or 0."""
    headers: tuple[str, ...] = ()
    """Those that its expression needs."""
    stored_as: str = "{}"
    """The C++ type of an output that holds its result, from that output's own."""
    on_complex: str | None = None
    """What it does to complex values: EACH_PART, SELECTS_PARTS, or the name of a function in kernels/complex.cuh."""


EACH_PART, SELECTS_PARTS = "each part", "selects parts"


OPS: dict[str, Op] = {}
_namesakes: Counter[str] = Counter()
_registering = threading.Lock()


def register(op: Op) -> str:
    """Gives the key by which programs name the op. It is the same in every run of a program, and never reused."""
    name = f"{op.name}:{zlib.crc32(op.cuda.encode()):08x}"
    with _registering:
        _namesakes[name] += 1
        key = f"{name}:{_namesakes[name]}"
    OPS[key] = op
    return key


INPUT, NUMBER, INTEGER = "input", "number", "integer"

Step = tuple[str, tuple[int, ...]]
"""The nth INPUT, the nth run-time NUMBER or INTEGER, or an op's key and the earlier steps that it takes."""


class Program(NamedTuple):
    """An epilogue's inputs are its accumulators, then its arrays. An operand's function has one input."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def values(self, leaf: Callable[[str, int], Value], apply: Callable[[str, Sequence[Value]], Value]) -> list[Value]:
        """Of every step. `leaf` gives those of the inputs and the numbers."""
        values: list[Value] = []
        for what, operands in self.steps:
            values.append(apply(what, [values[each] for each in operands]) if what in OPS else leaf(what, operands[0]))
        return values

    def run(self, leaf: Callable[[str, int], Value], apply: Callable[[str, Sequence[Value]], Value]) -> list[Value]:
        values = self.values(leaf, apply)
        return [values[result] for result in self.results]

    def reached_from(self, inputs: Container[int]) -> list[bool]:
        """For each step, whether it depends on one of these inputs."""
        return self.values(lambda what, index: what == INPUT and index in inputs, lambda _, operands: any(operands))

    def pruned(self) -> Program:
        """Without the steps that no result needs."""
        needed = set(self.results)
        for index, (what, operands) in reversed(list(enumerate(self.steps))):
            needed.update(operands if index in needed and what in OPS else ())
        moved = {old: new for new, old in enumerate(sorted(needed))}
        steps = [self.steps[old] for old in moved]
        renumbered = tuple(
            (what, tuple(moved[i] for i in operands) if what in OPS else operands) for what, operands in steps
        )
        return Program(renumbered, tuple(moved[result] for result in self.results))

    @property
    def inputs(self) -> set[int]:
        return {operands[0] for what, operands in self.steps if what == INPUT}


class Recorder:
    """Builds a Program. Each method gives the number of its step, and a repeated step is recorded once."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}

    def apply(self, what: str, operands: Sequence[int]) -> int:
        return self._steps.setdefault((what, tuple(operands)), len(self._steps))

    def leaf(self, what: str, index: int) -> int:
        return self._steps.setdefault((what, (index,)), len(self._steps))

    def program(self, results: Sequence[int]) -> Program:
        return _new(Program, (tuple(self._steps), tuple(results)))
