"""Split-K across a cluster, in one launch and with no workspace: see in_cluster.cuh."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.schedulers.base import Assignment, Scheduler, Work
from gemmery.kernels.schedulers.cut import Cut
from gemmery.kernels.spec import KernelSpec
from gemmery.problem.arithmetic import round_up

COUNTS = (2, 3, 4, 6, 8)
"""Of parts, that are worth an estimate."""
CROWDING = 1.17
"""Clusters of more than two blocks leave multiprocessors idle: 40 clusters of three took two waves on an H200."""
BARRIER_BYTES = 8


def _landing_bytes(teams: Any, team_bytes: Any, parts: Any) -> Any:
    return -(-teams // parts) * parts * team_bytes


class InCluster(Scheduler):
    """It goes before another scheduler among a class's bases."""

    splits_in_cluster = True
    wrapper = "schedulers/in_cluster.cuh"

    def cuts(self, kernels: Features, tiles: Any, steps: Any, wanted: int | None) -> tuple[Any, Any]:
        parts = np.reshape(COUNTS if wanted is None else wanted, (1, -1, 1, 1)) + 0 * tiles
        fits = _landing_bytes(kernels.teams, kernels.team_bytes, parts) <= kernels.landing_room
        return parts, fits & ((steps >= parts) | (wanted is not None))

    def cut(self, tiles: Any, steps: Any, clusters: Any, parts: Any) -> Cut:
        """No tile leaves partial sums."""
        return Cut(0 * parts, steps, 0 * parts, steps, parts)

    def seen_by_blocks(self, kernels: Features, shape: Shape, cut: Cut) -> Shape:
        k = np.ceil(np.ceil(shape.k / kernels.k) / cut.run_spans) * kernels.k
        crowding = np.where(cut.run_spans > 2, CROWDING, 1)
        return Shape(shape.m, shape.n, k, shape.copies * cut.run_spans * crowding)

    def terms(self, kernels: Features, situation: Situation, cut: Cut, constants: Constants) -> Terms:
        own, waves = constants.exchange, np.ceil(situation.items / kernels.clusters)
        size = _landing_bytes(kernels.teams, kernels.team_bytes, cut.run_spans)
        exchange = waves * (own.latency + own.part * cut.run_spans + size / own.rate)
        return super().terms(kernels, situation, cut, constants) | {"exchange": exchange}

    def work(self, spec: KernelSpec, assignment: Assignment, launches: LaunchList) -> Work:
        parts, exchange = assignment.config.split_k, spec.exchange
        assert isinstance(parts, int)
        needed = _landing_bytes(exchange.teams, exchange.team_bytes, parts)
        barrier = round_up(max(spec.shared_bytes, needed), BARRIER_BYTES)
        work = super().work(spec, assignment, launches)  # type: ignore[safe-super]
        values = work.values | {"exchange_barrier": barrier}
        return Work(values, work.items, None, work.then, parts, barrier + BARRIER_BYTES)


@cache
def in_cluster(kind: type[Scheduler]) -> type[Scheduler]:
    members = {"fields": {**kind.fields, "exchange_barrier": "u32"}, "options": kind.options | {"split_k"}}
    return type(f"{kind.__name__}InCluster", (InCluster, kind), members)
