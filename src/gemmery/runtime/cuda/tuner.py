"""Times a job's kernels on scratch buffers: the one that would run, or the cost model's best candidates."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.mainloops.registry import REFERENCE
from gemmery.kernels.target import Target
from gemmery.problem.job import Job
from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.compiler import compile_all
from gemmery.runtime.cuda.driver import Gpu
from gemmery.runtime.cuda.scratch import scratch_for
from gemmery.runtime.cuda.timing import MAX_SETS, Method, race
from gemmery.selection.select import emit, select

CANDIDATES, FINALISTS = 24, 3
HEATS = Method(rounds=2, rest=0.005, lead_in=0, window=0.0005)
FINAL = Method(rounds=5, rest=0.015, lead_in=0, window=0.001)
INEXACT_TOLERANCE = 0.02
"""Of the largest result. A reduction, or a function of the operands, makes sums inexact, and their order then shows."""

Progress = Callable[[str, int, int], object]
"""Is told what is being done, how much of it is, and how much there is."""


class Outcome(NamedTuple):
    config: Config
    microseconds: float
    default: Config
    default_microseconds: float


def microseconds_of(job: Job, gpu: Gpu, config: Config | None, numbers: list[float]) -> float:
    kernel = CudaExecutable(gpu, emit(job, select(job, config, gpu.target, gpu.name)))
    with scratch_for(job, gpu, kernel.workspace_bytes, MAX_SETS) as scratch:
        scratch.fill(exact=False)
        with scratch.graph(kernel, numbers) as graph:
            return race({"": graph})[""]


def candidates(job: Job, asked: Config, target: Target, count: int = CANDIDATES) -> dict[Config, LaunchList]:
    """The default first."""
    if not (default := select(job, asked, target)):
        raise ShapeError("the result or K is empty, so there is no kernel to tune")
    chosen = default[0].config
    found = {chosen: emit(job, default)}
    for choice in itertools.islice(default[0].rivals(), count):
        config = replace(choice.config, scheduler=chosen.scheduler, sort_by_k=chosen.sort_by_k)
        if config not in found:
            with contextlib.suppress(ConfigError):  # Another class of a group's members may refuse it.
                found[config] = emit(job, select(job, config, target))
    return found


def reference(job: Job, target: Target) -> LaunchList:
    return emit(job, select(job, REFERENCE, target))


def search(job: Job, asked: Config, numbers: list[float], gpu: Gpu, progress: Progress = lambda *_: None) -> Outcome:
    """Every candidate must first agree with the reference."""
    lists = candidates(job, asked, gpu.target)
    everything = [reference(job, gpu.target), *lists.values()]
    sources = (launch.source for launches in everything for launch in launches)
    compile_all(sources, gpu.target, lambda done, total: progress("Compiling", done, total))
    kernels = {config: CudaExecutable(gpu, launches) for config, launches in lists.items()}
    workspace = max(launches.workspace_bytes for launches in everything)
    with scratch_for(job, gpu, workspace) as scratch, contextlib.ExitStack() as held:
        scratch.fill(exact=True)
        expected = scratch.results(CudaExecutable(gpu, everything[0]), numbers)
        for done, (config, kernel) in enumerate(kernels.items()):
            progress("Verifying", done, len(kernels))
            if not _agree(job, scratch.results(kernel, numbers), expected):
                raise DeviceError(f"{config} gave a wrong result, so nothing was kept: please report this")
        scratch.fill(exact=False)
        graphs = {}
        times: dict[Config, float] = {}
        for done, (config, kernel) in enumerate(kernels.items()):
            progress("Timing", done, len(kernels))
            graphs[config] = held.enter_context(scratch.graph(kernel, numbers))
            times |= race({config: graphs[config]}, HEATS)
        default = next(iter(kernels))
        finalists = default, *sorted(times, key=times.__getitem__)[:FINALISTS]
        times = race({config: graphs[config] for config in finalists}, FINAL)
    best = min(times, key=times.__getitem__)
    return Outcome(best, times[best], default, times[default])


def _agree(job: Job, results: list[NDArray[np.uint8]], expected: list[NDArray[np.uint8]]) -> bool:
    tolerance = INEXACT_TOLERANCE * (job.signature.reduces or any(each.function for each in job.signature.operands))
    for view, pair in zip(job.views()[-job.outputs :], zip(results, expected, strict=True), strict=True):
        if not np.array_equal(*pair):
            ours, theirs = (raw.view((view.dtype.part or view.dtype).numpy).astype(np.float64) for raw in pair)
            largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
            if not np.allclose(ours, theirs, rtol=0, atol=tolerance * largest, equal_nan=True):
                return False
    return True
