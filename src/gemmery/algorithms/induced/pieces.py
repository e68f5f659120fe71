"""f32 by three 16-bit products, whose sums are promoted to true f32: see pieces.cuh.

Two f32 operands are each cut in two f16 pieces, and the product of the two small ones is left out. Beside a 16-bit
operand, which is read as it lies, the other is cut in three pieces of that type, and nothing is left out.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gemmery.algorithms.induced.guard import Scaling, factors_of, unscaled
from gemmery.algorithms.induced.panels import panels
from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.runs import Reader, elements_of, reading_launch, sector_lanes
from gemmery.algorithms.induced.workspace import Slot, bytes_of
from gemmery.kernels.operands.pack import packed_like
from gemmery.kernels.source import define_struct
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.arithmetic import round_up
from gemmery.problem.dtypes import BF16, F16, HALVES, DType, error_factor
from gemmery.problem.problem import PROMOTED, SMALL_FIRST, Operand, Problem
from gemmery.problem.view import View

PLANES, RUN, PLANE_GRAIN = 3, 8, 64
OF_A, OF_B, EXACT = (1, 0, 0), (0, 1, 0), (0, 1, 2)
"""The piece in each plane. 0 is the largest."""
EXPONENT, RANGE = 14, 80


def _is_narrow(operand: Operand) -> bool:
    return operand.view.dtype in HALVES and not operand.gather


class Pieces:
    def __init__(self, problem: Problem) -> None:
        a, b = problem.a, problem.bs[0]
        if len(problem.bs) == 1 and problem.product.swaps and _is_narrow(b) and not _is_narrow(a):
            problem = problem.swapped()
        self.problem, self.is_exact = problem, len(problem.bs) == 1 and _is_narrow(problem.a)
        self.piece: DType = problem.a.view.dtype if self.is_exact else F16

    def scalings(self) -> tuple[Scaling, Scaling]:
        if self.piece is BF16:  # No product of two floors comes near underflow.
            return Scaling(2.0**-70, RANGE), Scaling(2.0**-40, RANGE, exponent=EXPONENT)
        cut = Scaling(
            max(2.0**-10, 2.0**-20 / error_factor(self.problem.element, self.problem.k)), RANGE, exponent=EXPONENT
        )
        return Scaling(2.0**-14, RANGE) if self.is_exact else cut, cut

    def _layouts(self, panel: Problem) -> list[View]:
        """An A that is read as it lies may still have to be packed, for its alignment."""
        k = PLANES * round_up(panel.k, PLANE_GRAIN)
        widths = [panel.k if self.is_exact else k] + [k] * len(panel.bs)
        return [
            packed_like(x.view, self.piece, x.view.shape[-2], own, -1)
            for x, own in zip(panel.operands, widths, strict=True)
        ]

    def _cut(self, recipe: Recipe[Any], panel: Problem, index: int, planes: View) -> None:
        operand, width = panel.operands[index], planes.shape[-1] // PLANES
        pieces = EXACT if self.is_exact else OF_B if index else OF_A
        own = {"Piece": self.piece, "PIECES": sum(piece << 4 * plane for plane, piece in enumerate(pieces))}
        reader = Reader("pieces", RUN, sector_lanes(operand.view), define_struct("Own", own))  # type: ignore[arg-type]
        more = {"width": width, "plane_stride": width * self.piece.size}
        launch = reading_launch(reader, panel, operand, planes, factors_of(panel)[index], more)
        recipe.run(launch, elements_of(operand.view) * operand.view.dtype.size + bytes_of(planes))

    def emit(self, recipe: Recipe[Any], factors: list[View], native: KernelSpec) -> None:
        problem = unscaled(self.problem, factors, PLANES if self.is_exact else 1)
        slots: dict[int, Slot] = {}
        for panel in panels(problem, lambda own: sum(map(bytes_of, self._layouts(own))), recipe.room):
            layouts = dict(list(enumerate(self._layouts(panel)))[self.is_exact :])
            slots = slots or {index: recipe.slot(planes) for index, planes in layouts.items()}
            cut = [slots[index].place(planes) for index, planes in layouts.items()]
            for (index, slot), planes in zip(slots.items(), cut, strict=True):
                if slot.takes(panel.operands[index]):
                    self._cut(recipe, panel, index, planes)
            a, *bs = map(Operand, cut)
            if self.is_exact:
                width = cut[0].shape[-1] // PLANES
                a, bs = panel.a, [Operand(cut[0].sliced(-1, plane * width, panel.k)) for plane in range(PLANES)]
            product = panel.with_arrays(a, bs, panel.outs, panel.args)
            recipe.multiply(replace(product, precision=PROMOTED if self.is_exact else SMALL_FIRST))
