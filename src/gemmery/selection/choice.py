"""Ranks the candidates that obey a Config by their estimates, and takes the fastest of a short list."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmery.errors import ConfigError, ShapeError
from gemmery.kernels.config import Config
from gemmery.kernels.cost import Shape
from gemmery.kernels.emit import emit_product
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment
from gemmery.kernels.schedulers.cut import STREAM, parts_of
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.group import Columns
from gemmery.problem.problem import MAX_EXTENT, Problem
from gemmery.selection.approaches import Approach, Approaches
from gemmery.selection.estimate import Table, table_of
from gemmery.selection.lookup import fastest


class Shared(NamedTuple):
    """The members of a grouped product that share a kernel."""

    columns: Columns
    sample: Sequence[tuple[int, int, int, float]]
    """Sizes that stand for the members, each with its weight."""


@dataclass(eq=False)
class Choice:
    among: Approaches
    group: Shared | None
    approach: Approach
    index: int
    """Among the approach's candidates."""
    split_k: int | str
    cycles: float

    @property
    def spec(self) -> KernelSpec:
        return self.approach.candidates.specs[self.index]

    @property
    def problem(self) -> Problem:
        """As the mainloop sees it."""
        return self.approach.steps.problem

    @property
    def shape(self) -> Shape:
        return _shape(self.approach, self.group)

    @property
    def _own_config(self) -> Config:
        spec, asked = self.spec, self.approach.asked
        settled = spec.scheduler.settle(spec, self.group.columns if self.group else None, asked)
        settled |= {"combiner": "cluster"} if spec.scheduler.splits_in_cluster else {}
        prefetch = spec.prefetch(self.problem.m, asked.prefetch)
        return _config(
            spec, band=asked.band or spec.band_for(self.problem.m), prefetch=prefetch, split_k=self.split_k, **settled
        )

    @property
    def config(self) -> Config:
        """With every field that applies, in the caller's orientation."""
        return self._own_config.transposed() if self.approach.swapped else self._own_config

    def table(self) -> Table:
        """Its estimate alone, with all the terms."""
        return table_of(self.approach.outline._replace(parts_of_k=parts_of(self.split_k)), self.shape, [self.index])

    def rivals(self) -> Iterator[Choice]:
        """All the candidates that it was chosen from, itself too, the fastest first."""
        return _ranked(self.among, self.group)

    def emit(self, launches: LaunchList) -> None:
        steps, spec = self.approach.steps, self.spec
        problem, columns = steps.emit_packs(launches, spec.target.arch), self.group.columns if self.group else None
        with spec.epilogue.sink.around(spec, problem, launches) as problem:
            emit_product(spec, Assignment(problem, self._own_config, steps.promote_from, columns), launches)


@lru_cache(maxsize=4096)
def _config(spec: KernelSpec, **fields: Any) -> Config:
    return replace(spec.config, **fields)


def _choice(
    among: Approaches, group: Shared | None, approach: Approach, index: int, parts: int, cycles: float
) -> Choice:
    split_k = approach.asked.split_k or ("stream" if parts == STREAM else parts)
    return Choice(among, group, approach, index, split_k, cycles)


def choose(among: Approaches, group: Shared | None = None) -> Choice:
    first, problem = among.found[0], among.found[0].steps.problem
    if not group:
        sides = (problem.n, problem.m) if first.swapped else (problem.m, problem.n)
        pick = fastest(
            tuple([each.outline for each in among.found]), problem.product, *sides, problem.k, problem.matrices
        )
        if pick.cycles < np.inf:
            return _choice(among, None, among.found[pick.approach], pick.kernel, pick.parts_of_k, pick.cycles)
    if found := next(_ranked(among, group), None):
        return found
    if first.asked.combiner == "cluster":
        raise ConfigError(f"the parts of {first.asked} do not fit in shared memory: use a smaller tile, or fewer parts")
    if first.asked.split_k not in (None, 1):
        raise ConfigError(f"split_k={first.asked.split_k!r} can share out {MAX_EXTENT:,} K steps at most")
    raise ShapeError(f"this product has more than {MAX_EXTENT:,} tiles, which is the limit: compute it in parts")


def for_rows(among: Approaches, m: int, n: int, k: int) -> Choice | None:
    """What `choose` would give for a like problem of one matrix with `m` rows. Its approaches must pack nothing."""
    pick = fastest(tuple([each.outline for each in among.found]), among.found[0].steps.problem.product, m, n, k, 1)
    steps, asked, outline = among.found[pick.approach]
    approach = Approach(steps.on(steps.problem.resized(-1 if outline.swapped else -2, m)), asked, outline)
    found = _choice(Approaches((approach,), {}), None, approach, pick.kernel, pick.parts_of_k, pick.cycles)
    return found if pick.cycles < np.inf else None


def _shape(approach: Approach, group: Shared | None) -> Shape:
    problem = approach.steps.problem
    sizes = group.sample if group else problem.product.typical_sizes(problem.m, problem.n, problem.k, problem.matrices)
    return Shape.of(sizes)


def _ranked(among: Approaches, group: Shared | None) -> Iterator[Choice]:
    """The fastest first."""

    def of_approach(approach: Approach) -> Iterator[Choice]:
        table, seen = table_of(approach.outline, _shape(approach, group)), set()
        cycles = table.cycles[..., 0]
        for row, column in zip(*np.unravel_index(cycles.argsort(axis=None, kind="stable"), cycles.shape), strict=True):
            index, parts = int(row), int(table.parts_of_k[row, column, 0])
            if cycles[row, column] < np.inf and (index, parts) not in seen:
                seen.add((index, parts))
                yield _choice(among, group, approach, index, parts, float(cycles[row, column]))

    return heapq.merge(*map(of_approach, among.found), key=lambda choice: choice.cycles)
