"""An epilogue's backward pass: what the forward pass saves for it, and the programs that then give its gradients.

The derivative must see the accumulators unrounded. So the forward pass saves either them, in their own type, or
the partial derivatives, in the operands' 16 bits, whichever is smaller.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gemmery.expr.derivative import Rule, pullback, replay, times
from gemmery.expr.operators import MULTIPLY
from gemmery.expr.program import INPUT, OPS, Program
from gemmery.expr.recording import Recording
from gemmery.ops import BOUNDED


class Differentiated(NamedTuple):
    """A program, and what is asked of its derivative."""

    program: Program
    accumulators: int
    needed: tuple[bool, ...]
    """For each input, the accumulators first: whether it needs a gradient."""
    rules: tuple[Rule, ...]
    numbers: int
    """How many the program and the rules use."""
    saves_partials: bool = False
    complex_inputs: tuple[int, ...] = ()


class Derived(NamedTuple):
    program: Program
    constants: tuple[float, ...]
    """Its numbers are those of the differentiated program, and then these."""


class _Derivation(Recording):
    """Refers to the differentiated program's numbers where they are, and keeps each new one once."""

    def __init__(self, of: Differentiated) -> None:
        self._of, self._all = of, [0.0] * of.numbers
        super().__init__(self._all)
        self._constants: dict[tuple[str, str], int] = {}

    def new_number(self, kind: str, value: Any) -> int:
        if (key := (kind, repr(value))) not in self._constants:
            self._constants[key] = super().new_number(kind, value)
        return self._constants[key]

    def value(self, what: str, index: int) -> Any:
        return self.stand_in(self.leaf(what, index))

    def inputs(self, first: int, count: int) -> list[Any]:
        return [self.value(INPUT, index) for index in range(first, first + count)]

    def pullback(self, gradients: Sequence[Any]) -> list[Any]:
        of = self._of
        found = pullback(of.program, self.value, self.inputs(0, len(of.needed)), gradients, of.rules, of.complex_inputs)
        return [each if needed else None for each, needed in zip(found, self._of.needed, strict=True)]

    def jacobian(self) -> list[list[Any]]:
        """By result, then by input."""
        results = range(len(self._of.program.results))
        return [self.pullback([1 if other == result else None for other in results]) for result in results]

    def cut(self) -> list[int]:
        """The steps that the forward pass saves."""
        of = self._of
        if of.saves_partials:
            steps = [self.step_of(partial) for row in self.jacobian() for partial in row if partial is not None]
            varies = self.program([]).reached_from(range(of.accumulators))
            return [step for step in dict.fromkeys(steps) if varies[step]]
        found = self.pullback(self.inputs(len(of.needed), len(of.program.results)))
        used = self.program([self.step_of(each) for each in found if each is not None]).pruned().inputs
        return [self.leaf(INPUT, index) for index in range(of.accumulators) if index in used]

    def derived(self, program: Program) -> Derived:
        return Derived(program.pruned(), tuple(self._all[self._of.numbers :]))


@lru_cache(maxsize=1024)
def forward_program(of: Differentiated) -> Derived:
    """Its results are the program's, and then what is saved."""
    derivation = _Derivation(of)
    values = replay(of.program, derivation, derivation.inputs(0, len(of.needed)), derivation.value)
    results = [*(values[result].step for result in of.program.results), *derivation.cut()]
    return derivation.derived(derivation.program(results))


def saved_count(of: Differentiated) -> int:
    return len(forward_program(of).program.results) - len(of.program.results)


@lru_cache(maxsize=1024)
def backward_program(of: Differentiated, used: tuple[bool, ...]) -> tuple[Derived, tuple[int, ...]]:
    """Gives the gradients from those of the `used` results, and says of which inputs they are.

    Its inputs are numbered on from the program's: the gradient of each result, and then what was saved.
    """
    derivation, inputs = _Derivation(of), len(of.needed)
    cut = derivation.cut()
    given = [each if flag else None for each, flag in zip(derivation.inputs(inputs, len(used)), used, strict=True)]
    if of.saves_partials:
        selects, found = any(OPS[op].selects for op, _ in of.program.steps if op in OPS), []
        for column in zip(*derivation.jacobian(), strict=True):
            pairs = zip(given, column, strict=True)
            terms = [
                times(derivation, g, partial, selects) for g, partial in pairs if not (g is None or partial is None)
            ]
            found.append(sum(terms[1:], terms[0]) if terms else None)
    else:
        found = derivation.pullback(given)
    reached = tuple(index for index, each in enumerate(found) if each is not None)
    results = tuple(derivation.step_of(found[index]) for index in reached)
    steps = list(derivation.program([]).steps)
    for index, step in enumerate(cut, inputs + len(used)):
        steps[step] = INPUT, (index,)
    return derivation.derived(Program(tuple(steps), results)), reached


@lru_cache(maxsize=1024)
def with_least_saved(of: Differentiated, narrow_range: bool) -> Differentiated:
    """For 16-bit operands. With f16's `narrow_range`, partials are saved only where they cannot underflow."""
    partials = of._replace(saves_partials=True)
    # The accumulators take 32 bits each.
    fewer = (
        (not narrow_range or _keeps_scale(of)) and saved_count(of) > 0 and saved_count(partials) < 2 * saved_count(of)
    )
    return partials if fewer else of


def _keeps_scale(of: Differentiated) -> bool:
    varies = of.program.reached_from(range(of.accumulators))
    return all(
        what in BOUNDED or (what == MULTIPLY and all(varies[operand] for operand in operands))
        for (what, operands), reached in zip(of.program.steps, varies, strict=True)
        if reached and what in OPS
    )
