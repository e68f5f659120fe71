"""Times eager programs by the wall clock, the host included, beside their peers."""

from __future__ import annotations

import gc
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gemmery.cli.benchmark.run import CONTROL, OURS

ROUNDS, WARM_UP = 9, 5
"""Five calls are enough for every shortcut to be recorded."""


@dataclass
class Comparison:
    case: str
    microseconds: float
    peer: str
    peer_microseconds: float
    ratio: float
    control: float
    """The first peer's time over that of a second copy of it."""
    target: float
    right: bool
    peak_bytes: tuple[int, int] | None = None
    """Ours, and the peer's."""


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def compare(
    case: str, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]], calls: int, target: float, right: bool
) -> Comparison:
    """Medians of rounds in shuffled order, each of so many `calls`. The fastest peer counts."""
    first = next(iter(peers))
    runs = {OURS: ours, **peers, CONTROL: peers[first]}
    for run in [*runs.values()] * WARM_UP:
        run()
    gc.collect()
    rounds: dict[str, list[float]] = {name: [] for name in runs}
    for seed in range(ROUNDS):
        for name in random.Random(seed).sample(list(runs), len(runs)):
            _wait()
            start = time.perf_counter()
            for _ in range(calls):
                runs[name]()
            _wait()
            rounds[name].append((time.perf_counter() - start) / calls * 1e6)
    times = {name: statistics.median(found) for name, found in rounds.items()}
    best = min(peers, key=times.__getitem__)
    ratios = times[best] / times[OURS], times[first] / times[CONTROL]
    return Comparison(case, times[OURS], best, times[best], *ratios, target, right)


def peak_bytes(run: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    run()
    return int(torch.cuda.max_memory_allocated())
