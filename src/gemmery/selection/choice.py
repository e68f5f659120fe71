"""Ranks the candidates that obey a Config by their estimates, and takes the fastest of a short list."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gemmery.errors import ConfigError, ShapeError
from gemmery.kernels.config import Config
from gemmery.kernels.cost import Shape
from gemmery.kernels.emit import emit_product
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment
from gemmery.kernels.schedulers.cut import STREAM, parts_of
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.problem import MAX_EXTENT, Problem
from gemmery.selection.approaches import Approach, Approaches
from gemmery.selection.estimate import Table, table_of
from gemmery.selection.short_list import short_list


class Group(NamedTuple):
    """The members of a grouped product that share a kernel."""

    members: Sequence[tuple[int, Problem]]
    size: int
    """Of the whole group."""
    sample: Sequence[tuple[int, int, int, float]]
    """Sizes that stand for the members, each with its weight."""


@dataclass(frozen=True, eq=False)
class Choice:
    among: Approaches
    group: Group | None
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

    @cached_property
    def _own_config(self) -> Config:
        spec, asked = self.spec, self.approach.asked
        return replace(
            spec.config,
            band=asked.band or spec.band,
            prefetch=spec.prefetch(self.problem.m, asked.prefetch),
            split_k=self.split_k,
            **spec.scheduler.settle(spec, self.group.members if self.group else (), asked),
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
        steps = self.approach.steps
        assignment = Assignment(steps.emit_packs(launches, self.spec.target.arch), self._own_config, steps.promote_from)
        if self.group:
            assignment = assignment._replace(members=self.group.members, group_size=self.group.size)
        emit_product(self.spec, assignment, launches)


def choose(among: Approaches, group: Group | None = None) -> Choice:
    first, found = among.found[0], None
    problem = first.steps.problem
    if not (group or problem.product.cuts_rows or problem.product.cuts_k) and problem.matrices == 1:
        coarse = 1 << max(0, problem.k.bit_length() - 4)  # The list changes slowly with K, which may vary too.
        outlines = tuple(each.outline for each in among.found)
        listed = short_list(outlines, problem.m if first.swapped else problem.n, problem.k // coarse * coarse)
        found = next(_ranked(among, group, listed), None)
    if found := found or next(_ranked(among, group), None):
        return found
    if first.asked.split_k not in (None, 1):
        raise ConfigError(f"split_k={first.asked.split_k!r} can share out {MAX_EXTENT:,} K steps at most")
    raise ShapeError(f"this product has more than {MAX_EXTENT:,} tiles, which is the limit: compute it in parts")


def _shape(approach: Approach, group: Group | None) -> Shape:
    problem = approach.steps.problem
    sizes = group.sample if group else problem.product.typical_sizes(problem.m, problem.n, problem.k, problem.matrices)
    return Shape(*np.array(sizes, np.float64).T.reshape(4, 1, 1, 1, -1))


def _ranked(among: Approaches, group: Group | None, listed: Sequence[Sequence[int]] = ()) -> Iterator[Choice]:
    """The fastest first. `listed` limits each approach to some of its kernels."""

    def of_approach(approach: Approach, indices: Sequence[int]) -> Iterator[Choice]:
        table, seen = table_of(approach.outline, _shape(approach, group), indices), set()
        cycles = table.cycles[..., 0]
        for row, column in zip(*np.unravel_index(cycles.argsort(axis=None, kind="stable"), cycles.shape), strict=True):
            index, parts = indices[row], int(table.parts_of_k[row, column, 0])
            if cycles[row, column] < np.inf and (index, parts) not in seen:
                seen.add((index, parts))
                split_k = approach.asked.split_k or ("stream" if parts == STREAM else parts)
                yield Choice(among, group, approach, index, split_k, float(cycles[row, column]))

    pairs = zip(among.found, listed or [range(len(each.candidates.specs)) for each in among.found], strict=True)
    return heapq.merge(*(of_approach(*pair) for pair in pairs if pair[1]), key=lambda choice: choice.cycles)
