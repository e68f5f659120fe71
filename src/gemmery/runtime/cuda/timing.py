"""Times work on a GPU. An H100 reaches its power cap within milliseconds, so the method matters.

Each contender is a CUDA graph that walks through more operands than the L2 cache holds. A burst is
timed on a rested card, and a sustained run on a hot one.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.driver import check, gpu
from gemmery.runtime.cuda.pool import STREAM

WORKING_SET_BYTES = 150e6
MAX_SETS = 2000
Name = TypeVar("Name")


class Method(NamedTuple):
    rounds: int
    rest: float
    lead_in: float
    window: float
    """All in seconds. The lead-in is one replay at least."""


BURST = Method(rounds=7, rest=0.03, lead_in=0, window=0.002)
SUSTAINED = Method(rounds=9, rest=0, lead_in=0.25, window=0.25)


class Contender(Protocol):
    def measure(self, method: Method) -> float:
        """One round's seconds for a call."""


@dataclass
class Replay:
    """Work that is enqueued again and again on `stream`, and that holds so many `calls`."""

    replay: Callable[[], object]
    calls: int
    stream: int
    gpu_index: int = 0
    _seconds: float = 0.0

    def _time(self, lead_in: int, replays: int) -> float:
        with gpu(self.gpu_index).current() as cuda:
            start, stop = (check(cuda.cuEventCreate(0), "to make an event") for _ in range(2))
            for count, event in ((lead_in, start), (replays, stop)):
                for _ in range(count):
                    self.replay()
                check(cuda.cuEventRecord(event, self.stream), "to record an event")
            check(cuda.cuEventSynchronize(stop), "while running a kernel")
            milliseconds = check(cuda.cuEventElapsedTime(start, stop), "to read the time")
            for event in (start, stop):
                cuda.cuEventDestroy(event)
        return float(milliseconds) / 1e3 / replays

    def measure(self, method: Method) -> float:
        self._seconds = self._seconds or self._time(1, 1)
        time.sleep(method.rest)
        return (
            self._time(*(max(1, round(span / self._seconds)) for span in (method.lead_in, method.window))) / self.calls
        )


def race(contenders: Mapping[Name, Contender], method: Method = BURST) -> dict[Name, float]:
    """Each contender's median microseconds, over rounds in shuffled order."""
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(method.rounds):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(contenders[name].measure(method))
    return {name: 1e6 * statistics.median(rounds) for name, rounds in times.items()}


def sets_for(bytes_per_call: int) -> int:
    return min(MAX_SETS, math.ceil(WORKING_SET_BYTES / max(1, bytes_per_call)))


@contextmanager
def graph_of(executable: CudaExecutable, sets: Sequence[list[int]], numbers: list[float]) -> Iterator[Replay]:
    """One call for each set of addresses."""
    with executable.gpu.current() as cuda:
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cuda.cuStreamBeginCapture(STREAM, mode), "to start a capture")
        try:
            for addresses in sets:
                executable.run(addresses, numbers, STREAM)
        finally:
            graph = check(cuda.cuStreamEndCapture(STREAM), "to end a capture")
        built = check(cuda.cuGraphInstantiate(graph, 0), "to build a graph")
        try:
            yield Replay(
                lambda: check(cuda.cuGraphLaunch(built, STREAM), "to launch a graph"),
                len(sets),
                STREAM,
                executable.gpu.index,
            )
        finally:
            cuda.cuGraphExecDestroy(built)
            cuda.cuGraphDestroy(graph)
