"""Times work on a GPU. An H100 reaches its power cap within milliseconds, so the method matters.

Each contender is a CUDA graph that walks through more operands than the L2 cache holds. A burst is
timed on a rested card, and a sustained run on a hot one.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gemmery.backends.cuda.driver import api, check, gpu
from gemmery.backends.cuda.pool import STREAM, pool_of
from gemmery.backends.cuda.staging import StagedExecutable
from gemmery.call import Call
from gemmery.dispatch import look_up

WORKING_SET_BYTES = 150e6
MAX_SETS = 2000


class Method(NamedTuple):
    rounds: int
    rest: float
    lead_in: float
    window: float
    """All in seconds. The lead-in is one replay at least."""


BURST = Method(rounds=7, rest=0.03, lead_in=0, window=0.002)
SUSTAINED = Method(rounds=3, rest=0, lead_in=0.25, window=0.25)


class Contender(Protocol):
    def measure(self, method: Method) -> float:
        """One round's seconds for a call."""


@dataclass
class Replay:
    """Work that is enqueued again and again on `stream`, and that holds so many `calls`."""

    replay: Callable[[], object]
    calls: int
    stream: int
    _seconds: float = 0.0

    def _time(self, lead_in: int, replays: int) -> float:
        with gpu(0).current() as cuda:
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


def race(contenders: Mapping[str, Contender], method: Method = BURST) -> dict[str, float]:
    """Each contender's median microseconds, over rounds in shuffled order."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    for _ in range(method.rounds):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(contenders[name].measure(method))
    return {name: 1e6 * statistics.median(rounds) for name, rounds in times.items()}


def sets_for(bytes_per_call: int) -> int:
    return min(MAX_SETS, math.ceil(WORKING_SET_BYTES / max(1, bytes_per_call)))


@contextmanager
def resident_graph(call: Call) -> Iterator[Replay]:
    """A graph of a call on host arrays, under gm.device("cuda"), with copies of them kept on the GPU."""
    prepared, _, addresses = look_up(call)
    staged = prepared.executable
    assert isinstance(staged, StagedExecutable)
    size = sum(math.prod(view.shape) * view.dtype.size for view in prepared.job.views())
    with pool_of(gpu(0)).lease() as allocate:
        cuda, sets = api(), [staged.upload(addresses, allocate) for _ in range(sets_for(size))]
        check(
            cuda.cuStreamBeginCapture(STREAM, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED),
            "to start a capture",
        )
        try:
            for on_gpu in sets:
                staged.on_gpu.run(on_gpu, call.numbers, STREAM)
        finally:
            graph = check(cuda.cuStreamEndCapture(STREAM), "to end a capture")
        executable = check(cuda.cuGraphInstantiate(graph, 0), "to build a graph")
        try:
            yield Replay(lambda: check(cuda.cuGraphLaunch(executable, STREAM), "to launch a graph"), len(sets), STREAM)
        finally:
            cuda.cuGraphExecDestroy(executable)
            cuda.cuGraphDestroy(graph)
