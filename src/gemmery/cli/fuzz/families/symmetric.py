"""Results of which one triangle is computed: promised, seen in the call, or Hermitian."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import Array, Case, Transposed
from gemmery.cli.fuzz.epilogues import Epilogue
from gemmery.cli.fuzz.families.base import Family
from gemmery.cli.fuzz.families.types import CONJUGATE, with_types
from gemmery.cli.fuzz.planning import Planned
from gemmery.cli.fuzz.recipes import Recipe, Scope, Storage
from gemmery.problem.dtypes import C64, C128
from gemmery.problem.operands import Mapped, Scaled


def _transposed(operand: Any) -> Any:
    match operand:
        case Scaled():
            return Scaled(_transposed(operand.values), _transposed(operand.scale))
        case Mapped():
            return Mapped(_transposed(operand.values), operand.function)
    return Transposed(operand) if isinstance(operand, Array) and operand.shape else operand


def _uniform(argument: Storage | None) -> Storage | None:
    """With one value for each matrix."""
    return argument and replace(argument, broadcast=(True, True, *argument.broadcast[2:]))


class Symmetric(Family):
    """A promise is made of any operands, so that a result which takes from the upper triangle shows."""

    name, share, owns = "symmetric", 2, frozenset(["b", "index", "ending"])

    @property
    def is_promised(self) -> bool:
        return self.in_turn((True, False))

    def scope(self, scope: Scope) -> Scope:
        scope = scope.without("ragged rows")._replace(vectors=False, batch_invariant=False).bounded(square=True)
        if self.is_promised:
            return scope
        # The planner computes a whole product unless its tiles take several rounds.
        return scope.without("grouped")._replace(several_bs=False).bounded(sms=scope.bounds.sms or 3)

    def recipe(self, recipe: Recipe) -> Recipe:
        if self.is_promised:
            return recipe
        arguments = {"c": _uniform(recipe.c), "args": tuple(map(_uniform, recipe.args))}
        return replace(recipe, bs=(recipe.a,), in_place=False, **arguments)  # type: ignore[arg-type]

    def change_member(self, member: Member, builder: Builder) -> None:
        if not self.is_promised:
            member.bs = [_transposed(member.a)]

    def case(self, case: Case, builder: Builder) -> Case:
        return case.with_keywords(symmetric=True) if self.is_promised else case

    def accepts(self, planned: Planned) -> bool:
        return all(choice.problem.product.is_symmetric for choice in planned.choices)


class Hermitian(Symmetric):
    name, share, owns = "hermitian", 1, Symmetric.owns | {"types"}
    is_promised = False

    def scope(self, scope: Scope) -> Scope:
        dtype = self.in_turn((C64, C128))
        return super().scope(with_types(scope, dtype, dtype)).bounded(sms=None)

    def recipe(self, recipe: Recipe) -> Recipe:
        self._conjugates_a, sums = self.random.random() < 0.5, recipe.epilogue.parameters[:1]
        a, epilogue = replace(recipe.a, function=None, scale=None), Epilogue(sums, sums)
        return super().recipe(replace(recipe, a=a, c=None, args=(), epilogue=epilogue, outs=recipe.outs[:1]))

    def change_member(self, member: Member, builder: Builder) -> None:
        a, b = member.a, Transposed(member.a)
        member.a, member.bs = (Mapped(a, CONJUGATE), [b]) if self._conjugates_a else (a, [Mapped(b, CONJUGATE)])  # type: ignore[arg-type]
