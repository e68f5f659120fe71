"""The registry of mainloops."""

from gemmery.kernels.config import MAINLOOP_NAMES, Config
from gemmery.kernels.mainloops.base import Mainloop
from gemmery.kernels.mainloops.mixed.mainloop import Mixed
from gemmery.kernels.mainloops.multistage.mma import Mma
from gemmery.kernels.mainloops.multistage.simt import Simt
from gemmery.kernels.mainloops.wgmma.mainloop import Wgmma
from gemmery.problem.problem import Problem

MAINLOOPS: dict[str, Mainloop] = {each.name: each for each in (Wgmma(), Mma(), Simt(), Mixed())}
MAINLOOP_NAMES += MAINLOOPS
REFERENCE = Config(mainloop=Simt.name)
"""It shares no multiply instruction with the others, so the tuner checks them against it."""


def mainloops_for(problem: Problem, config: Config) -> list[Mainloop]:
    """In order of preference."""
    if config.mainloop:
        return [MAINLOOPS[config.mainloop]]
    if config.instruction:
        return [each for each in MAINLOOPS.values() if each.owns(config.instruction)]
    return sorted(MAINLOOPS.values(), key=lambda each: each.rank(problem))
