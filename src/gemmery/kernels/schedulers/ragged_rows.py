"""Groups of rows, each with its own B."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms, total
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work, batch_work
from gemmery.kernels.schedulers.cut import Cut
from gemmery.kernels.schedulers.ends import ENDS, SEARCHING_WAVES, ends_values
from gemmery.kernels.spec import KernelSpec

FEW_ROWS = 2
"""With no more in any group, as in decoding, the count of tiles is nearly certain."""


class RaggedRows(Scheduler):
    name = "ragged_rows"
    fields: ClassVar[Mapping[str, Any]] = {"ends": ENDS}
    cuts_rows = True
    needs_whole_warps = True

    def estimated_grid(self, kernels: Features, shape: Shape) -> tuple[Any, Any]:
        """A group's size is a guess, so its last tile counts as half empty."""
        down = np.maximum(1, shape.m / (kernels.m * kernels.cluster_m) + 0.5)
        return down, super().estimated_grid(kernels, shape)[1]

    def terms(self, kernels: Features, situation: Situation, cut: Cut, constants: Constants) -> Terms:
        """A few rows stream their groups' Bs, which measured slower for each multiprocessor that a wave leaves out."""
        shape, waves = situation.shape, situation.items / kernels.clusters
        idle = (1 - waves / np.ceil(waves)) * (shape.m.max(axis=-1, keepdims=True) <= FEW_ROWS)
        weights = total(shape.copies * shape.n * shape.k) * kernels.b_size
        return {"idle multiprocessors": constants.ragged.idle * idle * weights / constants.call.memory_rate}

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        problem, as_one = assignment.problem, batch_work(spec, assignment, (1,))
        items = as_one.items + min(problem.matrices, problem.m - 1) * spec.tiles(1, problem.n)
        return Work(as_one.values | {"ends": ends_values(problem)}, items, SEARCHING_WAVES)
