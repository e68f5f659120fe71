"""The registry of mainloops."""

from collections.abc import Iterable, Iterator
from functools import cache

from gemmery.kernels.config import MAINLOOP_NAMES, Config
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.mainloops.mixed.mainloop import Mixed
from gemmery.kernels.mainloops.streaming.mainloop import Streaming
from gemmery.kernels.mainloops.wgmma.mainloop import Wgmma
from gemmery.lazy import LazyTable
from gemmery.problem.problem import Problem

MAINLOOPS = LazyTable[type[Mainloop]](
    __package__,
    {
        "wgmma": Wgmma,
        "mma": "multistage.mma:Mma",
        "simt": "multistage.simt:Simt",
        "mixed": Mixed,
        "streaming": Streaming,
    },
)
"""One that can have a rank of 0 or less, or complement another, is given as its class. The others give their places."""
MAINLOOP_NAMES += MAINLOOPS
REFERENCE = Config(mainloop="simt")
"""It shares no multiply instruction with the others, so the tuner checks them against it."""


@cache
def _named(name: str) -> Mainloop:
    return MAINLOOPS[name]()


def _ranked(names: Iterable[str], problem: Problem) -> list[Mainloop]:
    return sorted(map(_named, names), key=lambda each: each.rank(problem))


def mainloops_for(problem: Problem, config: Config) -> Iterator[Mainloop]:
    """In order of preference. Those of rank 0 or less come before the others are imported."""
    if config.mainloop:
        yield _named(config.mainloop)
    elif config.instruction:
        yield from (each for each in map(_named, MAINLOOPS) if each.owns(config.instruction))
    else:
        yield from (each for each in _ranked(MAINLOOPS.loaded(), problem) if each.rank(problem) <= 0)
        yield from (each for each in _ranked(MAINLOOPS, problem) if each.rank(problem) > 0)


def complements_of(problem: Problem, config: Config, after_packing: bool) -> list[Mainloop]:
    """Those that are worth an estimate beside the preferred one."""
    if config.mainloop or config.instruction:
        return []
    return [each for each in map(_named, MAINLOOPS.loaded()) if each.complements(problem, after_packing)]
