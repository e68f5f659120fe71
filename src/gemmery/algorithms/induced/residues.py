"""f64 and complex types by exact int8 products of residues (the second Ozaki scheme).

residues.cuh rounds the scaled operands to integers, and takes their residues. One batch of int8 products, with
modular.cuh as its epilogue, gives the residues of the product, and combine.cuh the product itself.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from gemmery.algorithms.induced import moduli
from gemmery.algorithms.induced.complex_by_real import with_paired_sink
from gemmery.algorithms.induced.guard import Scaling, distinct_operands, factors_of, unscaled
from gemmery.algorithms.induced.panels import panels, sliced
from gemmery.algorithms.induced.recipe import Recipe
from gemmery.algorithms.induced.runs import FOLDER, Reader, elements_of, reading_launch, sector_lanes
from gemmery.algorithms.induced.workspace import Slot, bytes_of, plane_bytes, planes_like
from gemmery.expr.program import INPUT, Op, Program, Recorder, register
from gemmery.kernels.epilogue.base import Epilogue
from gemmery.kernels.epilogue.sinks import sink_of
from gemmery.kernels.functions import Functions
from gemmery.kernels.launch import Launch
from gemmery.kernels.parameters import grid_struct, grid_values, problem_struct, problem_values
from gemmery.kernels.schedulers.rectangular import helper_definitions
from gemmery.kernels.schedulers.upload import upload
from gemmery.kernels.schema import Packed, Struct
from gemmery.kernels.source import Source, structs
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.arithmetic import ceil_div, round_up
from gemmery.problem.dtypes import F64, I8, I32, DType, error_factor
from gemmery.problem.problem import MODULAR, Operand, Problem
from gemmery.problem.products.dense import Dense
from gemmery.problem.view import WORKSPACE, View

MAX_K, PANEL_K = 1 << 16, 1 << 14
"""Of one product, so that its sums fit 31 bits, and of one in a panel, so that the panel can be wide. Each further one
adds to the residues of the last."""
GRAIN = 16
"""Planes are padded to this along every axis, for TMA."""
CUT_RUN, COMBINED_RUN, THREADS = 8, 4, 128


def _op(arity: int, cuda: str) -> str:
    def numpy(value: Any, modulus: Any, _: Any, last: Any = 0) -> Any:
        return (value + last % 256) % modulus

    return register(Op("residue", arity, cuda, numpy, None, headers=(f"{FOLDER}/modular.cuh",), stored_as="LowByte"))


_RESIDUE, _ADDED_RESIDUE = _op(3, "residue_of(x, y, z)"), _op(4, "residue_of(x + (w & 255), y, z)")


def _program(products: int, adds: bool) -> Program:
    """Its arguments are the modulus, its reciprocal, and then any residues so far."""
    record, results = Recorder(), []
    for index in range(products):
        inputs = index, products, products + 1, *[products + 2 + index] * adds
        results.append(record.apply(_ADDED_RESIDUE if adds else _RESIDUE, [record.leaf(INPUT, i) for i in inputs]))
    return record.program(results)


@lru_cache(maxsize=256)
def _combining_source(epilogue: Epilogue, element: DType, batch_rank: int) -> Source:
    functions, arrays = Functions(), len(epilogue.outs) + len(epilogue.args)
    provided = {
        **helper_definitions(THREADS, batch_rank, (1, COMBINED_RUN, 1)),
        **structs(Operands={"BS": epilogue.bs, "Accumulator": element.part or element}),
        **epilogue.provided(functions),
        "Functions": functions.ops(),
        "Own": moduli.combining_tables(element),
    }
    params = Struct(
        "Params",
        problem=problem_struct(batch_rank, epilogue.bs, arrays),
        grid=grid_struct(batch_rank),
        plane_stride="i64",
        numbers=(epilogue.types.numbers.cuda, epilogue.numbers),
    )
    return Source.assemble("gemmery_combine", f"{FOLDER}/combine.cuh", params, provided)


def _span(k: int, longest: int) -> int:
    return round_up(ceil_div(k, ceil_div(k, longest)), GRAIN)


class Residues:
    def __init__(self, problem: Problem) -> None:
        self.element, self.parts = problem.element, 1 + bool(problem.element.part)
        self.moduli = [p for p in moduli.MODULI[self.element] for _ in range(self.parts)]
        """Of each plane."""
        self.span = _span(problem.k, MAX_K)
        if problem.outs[0].inner_axis == -2 and problem.product.swaps and len(problem.bs) == self.parts:
            problem = problem.swapped()
        self.problem = problem

    def scalings(self) -> tuple[Scaling, Scaling]:
        """By Cauchy and Schwarz, no sum then reaches half the moduli's product. Rounding adds to a row's norm."""
        rounding = math.sqrt(self.parts) / 2
        norm = math.sqrt(moduli.product_of(self.element) / 2) * (1 - 2**-7) - rounding * math.sqrt(self.problem.k)
        floor = 5 * rounding / min(1, error_factor(self.element, self.problem.k))
        own = Scaling(floor, 400 if self.problem.compute is F64 else 48, norm=norm)
        return own, own

    def _planes(self, source: View, rows: int, k: int) -> View:
        return planes_like(source, len(self.moduli), I8, round_up(rows, GRAIN), round_up(k, GRAIN))

    def _layouts(self, panel: Problem) -> list[View]:
        """Of A, of each B, and of each product."""
        operands = distinct_operands(panel)
        result = View.packed(WORKSPACE, I8, (*panel.batch, panel.m, panel.n))
        results = [self._planes(result, panel.m, panel.n)] * (len(operands) - 1)
        return [self._planes(x.view, x.view.shape[-2], self.span) for x in operands] + results

    def _bytes(self, panel: Problem) -> int:
        return sum(map(bytes_of, self._layouts(panel)))

    def _cut(self, recipe: Recipe[Any], panel: Problem, operand: Operand, factor: View, planes: View) -> None:
        reader = Reader("residues", CUT_RUN, sector_lanes(operand.view), moduli.cutting_tables(self.element))
        more = {"rows": planes.shape[-2], "width": planes.shape[-1], "plane_stride": plane_bytes(planes)}
        launch = reading_launch(reader, panel, operand, planes.at(0, 0), factor, more)
        recipe.run(launch, elements_of(operand.view) * operand.view.dtype.size + bytes_of(planes))

    def _multiply(
        self, recipe: Recipe[Any], panel: Problem, cut: list[View], results: list[View], table: int, is_first: bool
    ) -> None:
        shape, adds = results[0].shape, panel.k > self.span
        strides = (2, *[0] * (len(shape) - 1))
        args = [View(WORKSPACE, I32, shape, strides, 0, table + column * I32.size) for column in (0, 1)]
        is_symmetric = panel.product.is_symmetric
        problem = Problem(
            product=replace(panel.product, sink="mirror") if is_symmetric else Dense(),
            a=Operand(cut[0]),
            bs=tuple(map(Operand, cut[1:])),
            outs=tuple(results),
            args=(*args, *results * adds),
            program=_program(len(results), adds),
            numbers=panel.numbers,
            precision=MODULAR,
            unread_args=frozenset(range(2, 2 + len(results) * (adds and is_first))),
        )
        recipe.multiply(problem)

    def _combine(self, recipe: Recipe[Any], panel: Problem, results: list[View]) -> None:
        panel = with_paired_sink(panel)
        epilogue = Epilogue.of(panel, sink_of(panel.product), has_tensor_maps=False)
        source = _combining_source(epilogue, self.element, len(panel.batch))
        bs = [Operand(planes.at(0, 0)) for planes in results for _ in range(self.parts)]
        values = problem_values(panel.with_arrays(Operand(panel.a.view), bs, panel.outs, panel.args)) | {"n": panel.n}
        # In a band of several rows, a warp's mirrored stores fill sectors too.
        band = 4 if panel.product.is_symmetric else 1
        grid = grid_values(panel.m, ceil_div(panel.n, COMBINED_RUN), band, panel.batch)
        params = source.params.pack({"problem": values, "grid": grid, "plane_stride": plane_bytes(results[0])})
        traffic = sum(map(bytes_of, results)) + sum(elements_of(out) * out.dtype.size for out in panel.outs)
        recipe.run(Launch(source, params, ceil_div(grid["tiles"], THREADS), THREADS), traffic)

    def emit(self, recipe: Recipe[Any], factors: list[View], native: KernelSpec) -> None:
        """Reduced and quantised results go through the workspace, as those of split tiles do."""
        problem, count = unscaled(self.problem, factors), len(factors)
        rows = np.array([(p, round(2**32 / p)) for p in self.moduli], np.int32)
        table, slots = upload(Packed(bytearray(rows)), recipe.launches).offset, list[Slot]()
        with sink_of(problem.product).for_split_tiles().around(native, problem, recipe.launches) as stored:
            stored = stored if stored.product.is_symmetric else replace(stored, product=Dense())
            if self._bytes(stored) > recipe.room:
                self.span = min(self.span, _span(problem.k, PANEL_K))
            for panel in panels(stored, self._bytes, recipe.room):
                layouts = self._layouts(panel)
                slots = slots or list(map(recipe.slot, layouts))
                views = [slot.place(planes) for slot, planes in zip(slots, layouts, strict=True)]
                for start in range(0, panel.k, self.span):
                    for operand, factor, slot, planes in zip(
                        distinct_operands(panel), factors_of(panel), slots, views, strict=False
                    ):
                        if slot.takes(own := sliced(operand, -1, start, min(self.span, panel.k - start))):
                            self._cut(recipe, panel, own, factor, planes)
                    self._multiply(recipe, panel, views[:count], views[count:], table, start == 0)
                self._combine(recipe, panel, views[count:])
