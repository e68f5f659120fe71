"""What a family may change, in the order in which it is asked. By itself it changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, ClassVar, TypeVar

from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import Case
from gemmery.cli.fuzz.planning import Planned
from gemmery.cli.fuzz.recipes import Recipe, Scope
from gemmery.kernels.config import Config

Option = TypeVar("Option")
FEW_MEMBERS = 4
"""For a group whose members each have launches of their own."""


class Family:
    """An instance serves one recipe. Whatever a kernel's source depends on is drawn before the first case."""

    name: ClassVar[str] = "plain"
    share: ClassVar[int] = 9
    """Of the recipes."""
    owns: ClassVar[frozenset[str]] = frozenset(("types", "b", "index", "ending", "kernel"))
    """Two families can share a recipe if they own different things."""
    references: ClassVar[Mapping[str, Any]] = {}
    """The NumPy forms of the names that it uses in an epilogue."""
    forms: ClassVar[Mapping[Any, Any]] = {}
    """Likewise, of the functions that it calls in a product's place."""
    multiplies: ClassVar[bool] = True
    spare_helpers: ClassVar[int] = 1
    """How many kernels that pack, upload or reduce a recipe may add to those of its first case."""

    def __init__(self, random: Random, turn: int) -> None:
        """`turn` counts the family's recipes."""
        self.random, self.turn = random, turn

    def in_turn(self, options: Sequence[Option]) -> Option:
        """So that even a short run meets them all."""
        return options[self.turn % len(options)]

    def scope(self, scope: Scope) -> Scope:
        return scope

    def recipe(self, recipe: Recipe) -> Recipe:
        return recipe

    def wish(self, config: Config) -> Config:
        """The kernel is drawn among the candidates that obey it."""
        return config

    def change_member(self, member: Member, builder: Builder) -> None:
        pass

    def case(self, case: Case, builder: Builder) -> Case:
        return case

    def accepts(self, planned: Planned) -> bool:
        """False where the planner leaves the feature out."""
        return True
