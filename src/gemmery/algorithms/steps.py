"""What an algorithm makes of a problem."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

from gemmery.kernels.cost import Constants, Shape, Terms, total
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.operands.loads import Operands
from gemmery.kernels.operands.pack import Pack
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.problem.dtypes import F64, DType
from gemmery.problem.problem import Problem


class Placement(NamedTuple):
    """How a problem's arrays lie, as far as that costs time. It has no sizes, so that it can key the short lists."""

    a_packing: Any
    b_packing: Any
    """The bytes that packing reads and writes for each element of A, and of the Bs side by side."""
    a_alignment: Any
    b_alignment: Any
    """Of the distance between lines, in bytes, up to one cache line."""

    def terms(self, shape: Shape, constants: Constants) -> Terms:
        own, sides = constants.packing, ((shape.m, self.a_packing), (shape.n, self.b_packing))
        each = (
            own.launch * (size > 0) + total(shape.copies * rows * shape.k) * size / own.rate for rows, size in sides
        )
        return {"packing": sum(each)}


class Steps(NamedTuple):
    """Some packs, and then a product."""

    problem: Problem
    """As the mainloop sees it."""
    elements: tuple[DType, DType]
    """In which A and B are multiplied."""
    promoted: bool = False
    tf32: bool = False
    packs: tuple[Pack | None, ...] = ()
    """None at all, or an entry for A and for each B."""
    small_sixths: int = 0
    """How much of K comes first with products so small that they need no promotion."""

    @property
    def promote_from(self) -> int:
        return self.problem.k * self.small_sixths // 6

    def on(self, problem: Problem) -> Steps:
        """For a like problem of other sizes, where there are no packs."""
        return Steps(problem, self.elements, self.promoted, self.tf32, (), self.small_sixths)

    def after(self, packs: list[Pack | None]) -> Steps:
        pairs = zip(self.problem.operands, packs, strict=True)
        a, *bs = (each._replace(view=pack.target, function=None, coded=None) if pack else each for each, pack in pairs)
        return self._replace(problem=replace(self.problem, a=a, bs=tuple(bs)), packs=tuple(packs))

    @property
    def operands(self) -> Operands:
        operands = Operands.of(self.problem, self.elements, self.promoted, self.tf32)
        return replace(operands, accumulator=F64) if self.elements[0] is F64 else operands

    @property
    def placement(self) -> Placement:
        a, *bs = (pack.traffic if pack else 0 for pack in self.packs or (None,))
        views = self.problem.a.view, self.problem.bs[0].view
        pitches = (view.strides[-3 - view.inner_axis] * view.dtype.size for view in views)
        return Placement(a, sum(bs), *(math.gcd(BANK_ROW, pitch) for pitch in pitches))

    def emit_packs(self, launches: LaunchList, arch: int) -> Problem:
        """Gives the product's problem, with each packed operand at its place in the workspace."""
        problem, operands = self.problem, list(self.problem.operands)
        if not (self.packs and problem.reads_operands and problem.k):
            return problem
        for index, pack in enumerate(self.packs):
            if pack:
                view = pack.target._replace(offset=launches.reserve(pack.bytes).offset)
                launches.append(replace(pack, target=view).launch(problem, arch))
                operands[index] = operands[index]._replace(view=view)
        return replace(problem, a=operands[0], bs=tuple(operands[1:]))
