"""gm.reduce: up to three reductions of an epilogue's value, with or without the matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from gemmery.cli.fuzz.calls import Builder, Member
from gemmery.cli.fuzz.expected import Expected, Values
from gemmery.cli.fuzz.families.base import FEW_MEMBERS, Family
from gemmery.cli.fuzz.recipes import Recipe, Scope, output_storage, weighted
from gemmery.cli.fuzz.reference import Ending, Frame
from gemmery.problem.dtypes import BF16, COMPLEX, F16, F32, F64, I32, I64, DType

Axes = tuple[int, ...]
_OF_NOTHING = {"sum": 0, "argmax": -1, "logsumexp": -np.inf, "max": -np.inf, "argmin": -1, "min": np.inf}
"""Each reduction, with what it gives for an empty group."""
_REDUCTIONS = [
    (kind, axes)
    for axes in ((-1,), (-2,), (-2, -1))
    for kind in _OF_NOTHING
    if len(axes) == 1 or not kind.startswith("arg")
]


def _reduced(kind: str, values: Values, axes: Axes) -> Values:
    if any(not values.shape[axis] for axis in axes):
        return np.full(values.sum(axes).shape, _OF_NOTHING[kind], np.float64)
    if kind == "logsumexp":
        top = values.max(axes, keepdims=True)
        return np.asarray(np.log(np.exp(values - top).sum(axes)) + top.squeeze(axes))
    return np.asarray(getattr(values, kind)(axes if axes[1:] else axes[0]))


@dataclass
class _Reduction(Ending):
    kind: str
    x: Any
    axis: int | Axes = -1

    def expected(self, frame: Frame) -> list[Expected]:
        """A long sum may outgrow f32's integers."""
        whole = frame.whole(self.x)
        values = self._of(whole, frame)
        if self.kind == "sum":
            return [Expected(values, frame.tolerance * self._of(np.abs(whole), frame))]
        return [Expected(values, frame.tolerance * (1 + np.abs(values)) if self.kind == "logsumexp" else None)]

    def _of(self, whole: Values, frame: Frame) -> Values:
        axes, cuts = self.axis if isinstance(self.axis, tuple) else (self.axis,), frame.row_cuts
        if not (cuts and -2 in axes):
            return _reduced(self.kind, whole, axes)
        groups = [_reduced(self.kind, whole[rows], axes) for rows in map(slice, cuts, cuts[1:])]
        return np.array(groups).reshape(len(groups), *whole.shape[len(axes) :])


class Reduce(Family):
    name, share, owns = "reduce", 3, frozenset(["ending"])
    references: ClassVar = {"reduce": SimpleNamespace(**{kind: partial(_Reduction, kind) for kind in _OF_NOTHING})}

    def scope(self, scope: Scope) -> Scope:
        others = self.random.sample(_REDUCTIONS, weighted(self.random, {0: 2, 1: 2, 2: 1}))
        self._reductions = list(dict.fromkeys([self.in_turn(_REDUCTIONS), *others]))
        # As in NumPy, only sums are taken of an empty axis.
        needed = {axis for kind, axes in self._reductions if not kind.endswith(("sum", "sumexp")) for axis in axes}
        m, n, k = scope.bounds.min
        scope = scope.bounded(min=(max(m, -2 in needed), max(n, -1 in needed), k), members=FEW_MEMBERS)
        return scope.exact()._replace(vectors=False)

    def recipe(self, recipe: Recipe) -> Recipe:
        random, results, is_complex = self.random, recipe.epilogue.results, bool(recipe.outs[0].dtype.part)
        kept = len(results) * (random.random() < 0.4)
        reduced = [
            f"reduce.{kind}({f'ops.real({results[0]})' if is_complex and kind != 'sum' else results[0]}, axis={axes})"
            for kind, axes in self._reductions
        ]
        self._outs = [output_storage(random, self._type(kind, is_complex), recipe.tidy) for kind, _ in self._reductions]
        epilogue = recipe.epilogue._replace(results=(*results[:kept], *reduced))
        return replace(recipe, epilogue=epilogue, outs=recipe.outs[:kept], in_place=recipe.in_place and kept > 0)

    def _type(self, kind: str, is_complex: bool) -> DType:
        if kind.startswith("arg"):
            return weighted(self.random, {I64: 3, I32: 1})
        if is_complex and kind == "sum":
            return self.random.choice(COMPLEX)
        return weighted(self.random, {F32: 6, F64: 1, BF16: 1, F16: 1})

    def change_member(self, member: Member, builder: Builder) -> None:
        for storage, (_, axes) in zip(self._outs, self._reductions, strict=True):
            groups = member.batch if builder.recipe.product == "ragged rows" and -2 in axes else ()
            kept = [extent for axis, extent in enumerate(member.shape, -len(member.shape)) if axis not in axes]
            member.outs.append(builder.array(storage, (*groups, *kept), None))
