"""An element-wise function as a short, hashable list of steps. It holds no number and no array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Op:
    """An element-wise operation in both its forms."""

    name: str
    arity: int
    cuda: str
    """An expression in x, y, z and w, all of the floating type T."""
    numpy: Callable[..., Any]


Step = tuple[Literal["input", "number"] | Op, tuple[int, ...]]
"""The nth input, the nth run-time number, or an op on the results of earlier steps."""


class Program(NamedTuple):
    """An epilogue's inputs are its sums, then its arrays. An operand's function has one input."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def run(
        self,
        input_at: Callable[[int], Value],
        number_at: Callable[[int], Value],
        apply: Callable[[Op, Sequence[Value]], Value],
    ) -> list[Value]:
        values: list[Value] = []
        for what, operands in self.steps:
            if isinstance(what, Op):
                values.append(apply(what, [values[operand] for operand in operands]))
            else:
                values.append((input_at if what == "input" else number_at)(operands[0]))
        return [values[result] for result in self.results]


class Recorder:
    """Builds a Program. Each method gives the number of its step, and a repeated step is recorded once."""

    def __init__(self) -> None:
        self._steps: dict[Step, int] = {}

    def _record(self, step: Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def input(self, index: int) -> int:
        return self._record(("input", (index,)))

    def number(self, index: int) -> int:
        return self._record(("number", (index,)))

    def apply(self, op: Op, operands: Sequence[int]) -> int:
        return self._record((op, tuple(operands)))

    def program(self, results: Sequence[int]) -> Program:
        return Program(tuple(self._steps), tuple(results))
