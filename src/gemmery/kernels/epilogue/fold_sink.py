"""The sink of gm.reduce: see fold_sink.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gemmery.expr.reductions import KINDS, Reduction
from gemmery.kernels.cost import Constants, Features, Terms
from gemmery.kernels.epilogue.base import Access, Sink
from gemmery.kernels.epilogue.finish import Fold, Groups, emit_folding, scratch
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.source import Definitions
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS, WORKSPACE, View

if TYPE_CHECKING:
    from gemmery.kernels.spec import KernelSpec

STEPS_PER_FOLD = 6
"""What taking an element costs, in steps of the epilogue."""


@dataclass(frozen=True)
class Unfolded(Sink):
    """For split tiles, whose partial sums already fill a matrix. The values go to one more, which is then folded."""

    reductions: tuple[Reduction | None, ...]

    fills_workspace = True

    def access(self, problem: Problem, index: int) -> Access:
        return Access.of(self.stored(problem)[index], True)

    def stored(self, problem: Problem) -> list[View]:
        pairs, dtype = zip(problem.outs, self.reductions, strict=True), problem.epilogue_types.results
        return [View.packed(WORKSPACE, dtype, out.shape) if reduction else out for out, reduction in pairs]

    def entries(self, spec: KernelSpec, problem: Problem, reduction: Reduction, launches: LaunchList) -> View:
        """What the product's kernel leaves in the workspace."""
        return scratch(launches, problem.epilogue_types.results, problem.outs[0].shape)

    @contextmanager
    def around(self, spec: KernelSpec, problem: Problem, launches: LaunchList) -> Iterator[Problem]:
        pairs = list(zip(problem.outs, self.reductions, strict=True))
        left = [self.entries(spec, problem, reduction, launches) if reduction else out for out, reduction in pairs]
        yield problem.with_arrays(problem.a, problem.bs, left, problem.args)
        for (out, reduction), entries in zip(pairs, left, strict=True):
            if reduction:
                _finish(launches, problem, reduction, entries, out, spec.store.partial_rows)

    def without_product(self, problem: Problem, launches: LaunchList) -> None:
        for out, reduction in zip(problem.outs, self.reductions, strict=True):
            if reduction:
                nothing = View(WORKSPACE, problem.epilogue_types.results, out.shape, (0,) * len(out.shape))
                _finish(launches, problem, reduction, nothing, out, 1)


@dataclass(frozen=True)
class Folding(Unfolded):
    header, struct = "epilogue/fold_sink.cuh", "FoldSink"
    fills_workspace, orders_additions = False, True

    @property
    def pools_warps(self) -> bool:  # type: ignore[override]
        return any(each and -1 not in each.axes for each in self.reductions)

    def for_split_tiles(self) -> Sink:
        return Unfolded(self.reductions)

    def access(self, problem: Problem, index: int) -> Access:
        if not (reduction := self.reductions[index]):
            return Access.of(problem.outs[index], True)
        dtype = problem.epilogue_types.results
        return Access(dtype, True, WIDEST_ACCESS // dtype.size, stored=False, buffered=-1 not in reduction.axes)

    def stored(self, problem: Problem) -> list[View]:
        return [out for out, reduction in zip(problem.outs, self.reductions, strict=True) if not reduction]

    def constants(self, index: int | None) -> Definitions:
        if index is None:
            return {"FOLDS_COLUMNS": self.pools_warps}
        own = self.reductions[index]
        return {
            "KIND": KINDS.index(own.kind) if own else len(KINDS),
            "FOLDS_ROWS": own is not None and -1 in own.axes,
            "FOLDS_COLUMNS": own is not None and -1 not in own.axes,
        }

    def terms(self, kernels: Features, elements: Any, constants: Constants) -> Terms:
        return {"folding": elements * constants.epilogue.step * STEPS_PER_FOLD * sum(map(bool, self.reductions))}

    def entries(self, spec: KernelSpec, problem: Problem, reduction: Reduction, launches: LaunchList) -> View:
        """Groups of rows share one matrix."""
        state, ragged = Fold(reduction.kind, problem.epilogue_types.results).state, problem.product.cuts_rows
        batch = (1,) if ragged else problem.batch
        if -1 in reduction.axes:
            view = scratch(launches, state, (*batch, ceil_div(problem.n, spec.tile[1]), problem.m)).transposed
        else:
            bands = ceil_div(problem.m, spec.store.partial_rows) + ragged * problem.matrices
            view = scratch(launches, state, (*batch, bands, problem.n))
        return _for_each_group(view, problem) if ragged else view


def _for_each_group(view: View, problem: Problem) -> View:
    return view.laid_out((*problem.batch, *view.shape[-2:]), (0, *view.strides[1:]))


def _finish(launches: LaunchList, problem: Problem, reduction: Reduction, entries: View, out: View, band: int) -> None:
    """Both axes take two steps, the rows first."""
    fold, ragged = Fold(reduction.kind, problem.epilogue_types.results), problem.product.cuts_rows
    if -1 in reduction.axes:
        shared = entries._replace(shape=(1, *entries.shape[1:])) if ragged else entries
        by_row = out if reduction.axes == (-1,) else scratch(launches, fold.state, (*shared.shape[:-1], 1))
        emit_folding(launches, fold, shared, by_row)
        entries = _for_each_group(by_row, problem) if ragged else by_row
    if -2 in reduction.axes and not (problem.ends and problem.ends.shape == (0,)):
        groups = Groups(problem, *((1, 0) if -1 in reduction.axes else (band, 1))) if ragged else None
        emit_folding(launches, fold, entries.transposed, out.transposed, groups)
