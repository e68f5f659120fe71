"""gm.Gathered: A or B, along M, N or K, with indices that repeat and some that are out of range."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.case import Array
from gemmery.cli.fuzz.expected import Values, wide
from gemmery.cli.fuzz.families.base import FEW_MEMBERS, Family
from gemmery.cli.fuzz.recipes import Operand, Recipe, Scope
from gemmery.cli.fuzz.reference import dense
from gemmery.problem.operands import Gathered

_AXES = (-2, None), (-1, None), (None, -2), (-2, None), (None, -1), (-1, -2), (-2, -1)
"""Which axis of A, and of B, has an index."""


@dense.register
def _gathered(operand: Gathered) -> Values:
    rows, index = np.moveaxis(wide(operand.values), operand.axis, 0), operand.index
    with_zeros = np.concatenate([rows, np.zeros((1, rows.shape[1]))])
    return np.moveaxis(with_zeros[np.where((index >= 0) & (index < len(rows)), index, -1)], 0, operand.axis)


class Gather(Family):
    name, share, owns = "gather", 2, frozenset(["index"])

    def scope(self, scope: Scope) -> Scope:
        self._axes, self._index_type = self.in_turn(_AXES), self.random.choice(("i32", "i64"))
        scope = scope.without("batched", *["ragged rows"] * bool(self._axes[1]))
        return scope._replace(vectors=False).bounded(members=FEW_MEMBERS)

    def recipe(self, recipe: Recipe) -> Recipe:
        """Mostly with the gathered lines along memory, which is the fast way."""
        is_fast = self.random.random() < 0.75

        def bare(operand: Operand, axis: int | None) -> Operand:
            if axis is None:
                return operand
            storage = replace(operand.storage, column_major=(axis == -1) == is_fast)
            return replace(operand, storage=storage, function=None, scale=None)

        of_a, of_bs = self._axes
        return replace(recipe, a=bare(recipe.a, of_a), bs=tuple(bare(b, of_bs) for b in recipe.bs))

    def change_member(self, member: Member, builder: Builder) -> None:
        recipe, (of_a, of_bs) = builder.recipe, self._axes
        member.a = self._gathered(member.a, recipe.a, of_a, builder)
        member.bs = [self._gathered(*pair, of_bs, builder) for pair in zip(member.bs, recipe.bs, strict=True)]

    def _gathered(self, array: object, operand: Operand, axis: int | None, builder: Builder) -> object:
        if axis is None or not isinstance(array, Array):
            return array
        random, shape, count = self.random, list(array.shape), array.shape[axis]
        shape[axis] = lines = count % 16 + 16 * random.randint(0, count // 16 + 2)  # Aligned as the count is.
        values = replace(builder.array(operand.storage, tuple(shape), array.fill), nans=array.nans)
        beyond = random.choice((0, 0, 1, 1 + lines // 4))
        index = builder.indices(self._index_type, count, range(-beyond, max(1, lines + beyond)))
        return Gathered(values, replace(index, nans=2 * bool(beyond), seed=random.getrandbits(32)), axis=axis)
