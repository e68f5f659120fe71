"""Finds the kernels that a case would run, without compiling them or touching its data."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from typing import NamedTuple

from gemmery.cli.fuzz.arena import Arena
from gemmery.cli.fuzz.case import Case
from gemmery.kernels.config import Config
from gemmery.kernels.emit import source_of
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.source import Source
from gemmery.kernels.target import Target
from gemmery.problem.job import Job
from gemmery.runtime.hosts import NumPyBackend, running_on
from gemmery.selection.choice import Choice
from gemmery.selection.select import emit, select


class Planned(NamedTuple):
    choices: list[Choice]
    launches: LaunchList

    def digests(self) -> tuple[frozenset[str], frozenset[str]]:
        """Of the kernels that multiply, and of the others."""
        sources, names = {each.source for each in self.launches}, {source_of(each.spec).name for each in self.choices}
        products = frozenset(_digest(source) for source in sources if source.name in names)
        return products, frozenset(map(_digest, sources)) - products


@lru_cache(maxsize=256)
def _digest(source: Source) -> str:
    return hashlib.sha256(source.text().encode()).hexdigest()[:16]


class _Validated(Exception):  # noqa: N818
    pass


class _Stop(NumPyBackend):
    """Ends a call once it is validated. gm.quantize has no other way to give its job."""

    def admit(self, job: Job, config: Config | None) -> Job:
        raise _Validated(job)


_STOP = _Stop()


def plan(case: Case, target: Target) -> Planned:
    try:
        with running_on(_STOP):
            case.run(Arena(case).view)
    except _Validated as stopped:
        (job,) = stopped.args
    choices = select(job, case.keywords.get("config"), target)
    return Planned(choices, emit(job, choices))
