"""A call's whole way: bind, validate, select, emit, load, launch. A repeated call skips to the launch."""

from __future__ import annotations

from typing import Any

from gemmery.kernels import cache
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.problem.job import Job
from gemmery.runtime import resizing
from gemmery.runtime.arrays import ArrayLibrary
from gemmery.runtime.backend import Backend
from gemmery.runtime.call import Call
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import MEMO, Memo
from gemmery.runtime.request import Request, request_of, validate
from gemmery.selection.choice import Choice
from gemmery.selection.select import emit, select


def prepare(request: Request) -> Launcher:
    """From a bound call to what launches it. Every refusal comes from here, before anything is written."""
    job, backend = validate(request), request.backend()
    choices, launches = _plan(job, request.config, backend)
    return Launcher(request, job, job.members[0].outs, choices, launches, backend.load(job, launches))


def _plan(job: Job, config: Config | None, backend: Backend) -> tuple[list[Choice], LaunchList]:
    admitted, target, gpu = backend.admit(job, config), backend.target, backend.gpu
    choices = select(admitted, config, target, gpu.name if gpu else None) if target else []
    return choices, emit(admitted, choices) if target else LaunchList()


def foresee(request: Request) -> Job:
    """Starts on the kernels of a call that is yet to come."""
    job, backend = validate(request), request.backend()
    backend.foresee(_plan(job, request.config, backend)[1])
    return job


def look_up(library: ArrayLibrary, call: Call, memo: Memo = MEMO) -> tuple[Launcher, list[Any], list[int]]:
    """The call's launcher, its arrays and their addresses."""
    request, arrays, addresses = request_of(library, call)
    launcher = memo.get(request)
    if launcher is None:
        memo.remember(launcher := resizing.prepare(request, memo.families, prepare))
    else:
        cache.reuses[0] += launcher.kernels
    return launcher, arrays, addresses


def run(library: ArrayLibrary, call: Call) -> list[Any]:
    return launch(call, *look_up(library, call))


def launch(call: Call, launcher: Launcher, arrays: list[Any], addresses: list[int]) -> list[Any]:
    """Where an output overlaps an input, the product goes to fresh memory first."""
    if call.outs is None or not launcher.overlaps.clobber_inputs(addresses):
        return launcher.run(call, arrays[0], addresses)
    out_dtypes = tuple(view.dtype for view in launcher.outs)
    aside = call._replace(signature=call.signature._replace(out_dtypes=out_dtypes), outs=None)
    for out, result in zip(call.outs, run(launcher.library, aside), strict=True):
        launcher.library.assign(out, result)
    return call.outs
