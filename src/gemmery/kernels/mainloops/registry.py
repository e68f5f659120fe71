"""The registry of mainloops."""

from collections.abc import Iterator
from functools import cache

from gemmery.kernels.config import MAINLOOP_NAMES, Config
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.mainloops.wgmma.mainloop import Wgmma
from gemmery.lazy import LazyTable
from gemmery.problem.problem import Problem

MAINLOOPS = LazyTable[type[Mainloop]](
    __package__, {"wgmma": Wgmma, "mma": "multistage.mma:Mma", "simt": "multistage.simt:Simt"}
)
MAINLOOP_NAMES += MAINLOOPS
REFERENCE = Config(mainloop="simt")
"""It shares no multiply instruction with the others, so the tuner checks them against it."""


@cache
def _named(name: str) -> Mainloop:
    return MAINLOOPS[name]()


def mainloops_for(problem: Problem, config: Config) -> Iterator[Mainloop]:
    """In order of preference. No rank is below 0, so one of that rank comes before the rest are imported."""
    if config.mainloop:
        yield _named(config.mainloop)
    elif config.instruction:
        yield from (each for each in map(_named, MAINLOOPS) if each.owns(config.instruction))
    else:
        yield from (each for each in map(_named, MAINLOOPS) if each.rank(problem) == 0)
        ranked = sorted(map(_named, MAINLOOPS), key=lambda each: each.rank(problem))
        yield from (each for each in ranked if each.rank(problem) != 0)
