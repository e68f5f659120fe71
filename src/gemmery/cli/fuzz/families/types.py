"""Complex types, and unequal floats that are promoted."""

from __future__ import annotations

import itertools
from dataclasses import replace

from gemmery.cli.fuzz.calls import Builder
from gemmery.cli.fuzz.case import Case, Function
from gemmery.cli.fuzz.epilogues import TIMES, Grammar
from gemmery.cli.fuzz.families.base import FEW_MEMBERS, Family
from gemmery.cli.fuzz.recipes import Operand, Recipe, Scope, output_storage
from gemmery.problem.dtypes import BF16, C64, C128, COMPLEX, F16, F32, F64, DType

CONJUGATE = Function("lambda x: ops.conj(x)")
_GRAMMAR = Grammar(
    maps=("-x", "x + 1"),
    unary=("ops.conj({})", "-({})", "({}) * 0.5", "{} + 1", "({}) * 1j", "{} + (1 - 2j)"),
    binary=("{0} + {1}", "{0} - {1}", TIMES, "ops.where(ops.real({1}) > 0, {0}, {1})"),
    small="ops.clamp(ops.real({}), -3, 3)",
    inexact=(),
)
_REAL_PARTS = "ops.real({})", "ops.imag(({}) * (1 + 1j))"
"""Both see a NaN in the real part. NumPy spreads that to the imaginary part where a kernel need not."""
_UNITS = 1j, 1 - 1j, -1 + 0j


def with_types(scope: Scope, a: DType, b: DType, is_complex: bool = False) -> Scope:
    scope = scope._replace(types=(a, b))
    if not (is_complex or a.part or b.part):
        return scope
    return scope._replace(grammar=_GRAMMAR, value_types=COMPLEX, block_scales=False).bounded(members=FEW_MEMBERS)


class Complex(Family):
    """Real operands are among them, whose result is complex through alpha."""

    name, share, owns = "complex", 2, frozenset(["types"])
    _TYPES = ((C64, C64), (C128, C128)) * 2 + ((C64, F32), (F64, C128), (BF16, BF16), (C128, C64), (F16, C64))

    def scope(self, scope: Scope) -> Scope:
        a, b = self.in_turn(self._TYPES)
        self._factors = [name for name in ("alpha", "beta") if self.random.random() < 0.5 or not (a.part or b.part)]
        return with_types(scope, a, b, is_complex=True)

    def recipe(self, recipe: Recipe) -> Recipe:
        random, (first, *others) = self.random, recipe.epilogue.results

        def conjugated(operand: Operand, is_wanted: bool) -> Operand:
            return replace(operand, function=CONJUGATE) if is_wanted and not operand.scale else operand

        of_a, of_bs = (random.random() < 0.35 and not is_vector for is_vector in recipe.vectors)
        recipe = replace(recipe, a=conjugated(recipe.a, of_a), bs=tuple(conjugated(b, of_bs) for b in recipe.bs))
        if random.random() < 0.8:
            return recipe
        epilogue = recipe.epilogue._replace(results=(random.choice(_REAL_PARTS).format(first), *others))
        out = output_storage(random, random.choice((F32, F64, BF16)), recipe.tidy)
        return replace(recipe, epilogue=epilogue, outs=(out, *recipe.outs[1:]))

    def case(self, case: Case, builder: Builder) -> Case:
        given = [name for name in self._factors if name in case.keywords]
        return case.with_keywords(**{name: case.keywords[name] * self.random.choice(_UNITS) for name in given})


class Promoted(Family):
    name, share, owns = "promoted", 1, frozenset(["types", "b"])
    _TYPES = tuple(itertools.permutations((F32, BF16, F16, F64), 2))

    def scope(self, scope: Scope) -> Scope:
        return with_types(scope, *self.in_turn(self._TYPES))
