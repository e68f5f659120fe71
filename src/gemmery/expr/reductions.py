"""Reductions, as the last steps of a Program. Each passes its value on, and marks that result for the reducing sink."""

from __future__ import annotations

from typing import NamedTuple

from gemmery.errors import ConfigError
from gemmery.expr.program import OPS, Op, Program, register

KINDS = ("sum", "max", "min", "logsumexp", "argmax", "argmin")
"""In the order of `Kind` in kernels/epilogue/fold.cuh."""
AXES: tuple[tuple[int, ...], ...] = ((-1,), (-2,), (-2, -1))


class Reduction(NamedTuple):
    kind: str
    axes: tuple[int, ...]

    @property
    def gives_index(self) -> bool:
        return self.kind in ("argmax", "argmin")


KEYS = {
    (kind, axes): register(Op(f"reduce.{kind}{list(axes)}", 1, "x", lambda x: x, None))
    for kind in KINDS
    for axes in AXES
}
_BY_KEY = {key: Reduction(*reduction) for reduction, key in KEYS.items()}


def reductions_of(program: Program) -> list[Reduction | None]:
    """For each result."""
    return [_BY_KEY.get(program.steps[result][0]) for result in program.results]


def check_last(program: Program) -> None:
    for what, operands in program.steps:
        if what in OPS and any(program.steps[operand][0] in _BY_KEY for operand in operands):
            raise ConfigError(
                "a reduced value cannot be used in further arithmetic, since it is known only once every tile is done: "
                "return it, and compute with it after the call, or pass it in the args of a second call"
            )


def unreduced(program: Program) -> Program:
    """With the values that its reductions take as its results."""
    steps = program.steps
    return Program(steps, tuple(steps[i][1][0] if steps[i][0] in _BY_KEY else i for i in program.results)).pruned()
