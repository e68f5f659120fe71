"""Times a job's kernels on scratch buffers: the one that would run, or the cost model's best candidates."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.mainloops.registry import REFERENCE
from gemmery.kernels.target import Target
from gemmery.problem.job import Job
from gemmery.problem.problem import EMULATED
from gemmery.problem.validate import build_job
from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.compiler import compile_all
from gemmery.runtime.cuda.driver import Gpu
from gemmery.runtime.cuda.scratch import scratch_for
from gemmery.runtime.cuda.timing import MAX_SETS, Method, race
from gemmery.runtime.stand_ins import agree
from gemmery.selection.select import emit, select

CANDIDATES, FINALISTS = 24, 3
HEATS = Method(rounds=2, rest=0.005, lead_in=0, window=0.0005)
FINAL = Method(rounds=5, rest=0.015, lead_in=0, window=0.001)

Progress = Callable[[str, int, int], object]
"""Is told what is being done, how much of it is, and how much there is."""


class Outcome(NamedTuple):
    config: Config
    microseconds: float
    default: Config
    default_microseconds: float
    kept: Config
    """What the store must hold for the winner to run."""


def microseconds_of(job: Job, gpu: Gpu, config: Config | None, numbers: list[float]) -> float:
    kernel = CudaExecutable(gpu, emit(job, select(job, config, gpu.target, gpu.name)))
    with scratch_for(job, gpu, kernel.workspace_bytes, MAX_SETS) as scratch:
        scratch.fill(exact=False)
        with scratch.graph(kernel, numbers) as graph:
            return race({"": graph})[""]


def candidates(job: Job, asked: Config, target: Target) -> dict[Config, LaunchList]:
    """The default first."""
    if not (default := select(job, asked, target)):
        raise ShapeError("the result or K is empty, so there is no kernel to tune")
    chosen = default[0].config
    found = {chosen: emit(job, default)}
    for choice in itertools.islice(default[0].rivals(), CANDIDATES):
        config = replace(choice.config, scheduler=chosen.scheduler, sort_by_k=chosen.sort_by_k)
        if config not in found and (launches := launches_if_kept(job, config, asked, target)):
            found[config] = launches
    return found


def launches_if_kept(job: Job, config: Config, asked: Config, target: Target) -> LaunchList | None:
    """What a tuning result would run, which names no accumulator. None if one of the job's kernels refuses it."""
    try:
        return emit(job, select(job, replace(config, accumulator=asked.accumulator), target))
    except ConfigError:
        return None


def reference(job: Job, target: Target) -> LaunchList:
    """An emulated product is checked against the native one, with which it shares no kernel."""
    if job.problems[0].precision == EMULATED:
        native = job.signature._replace(precision=None)
        job = build_job(native, job.views(), len(job.members), tuple, own_transpose=job.own_transpose)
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
            if not agree(job, scratch.results(kernel, numbers), expected):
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
    # A job with several kernels may default to unlike ones, and no one Config gives those.
    is_reproduced = _sources(launches_if_kept(job, best, asked, gpu.target)) == _sources(lists[best])
    return Outcome(best, times[best], default, times[default], best if is_reproduced else asked)


def _sources(launches: LaunchList | None) -> list[str]:
    return [launch.source.text() for launch in launches or ()]
