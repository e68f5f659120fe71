"""Prepares a product that differs from an earlier one only in the rows of A, as a layer's does for each new batch.

Such a call is valid because the earlier one was, and has the same approaches. So it takes a look-up in the tables of
selection/lookup.py, and new parameters for the kernel that they name.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery.kernels.launch import LaunchList
from gemmery.kernels.mainloops.base import THRESHOLDS
from gemmery.lazy import keep
from gemmery.problem.job import Job, Member
from gemmery.problem.problem import MAX_EXTENT
from gemmery.problem.signature import MATMUL, places_of
from gemmery.problem.view import View
from gemmery.runtime.backend import Backend
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.request import Request, validate
from gemmery.selection import store
from gemmery.selection.approaches import Approaches
from gemmery.selection.choice import for_rows

MAX_FAMILIES = 1024


class _Family(NamedTuple):
    among: Approaches
    outs: Sequence[View]
    backend: Backend
    tuning_results: str
    """Their directory. Any M may have one of its own."""


class _Unvalidated(Sequence[Member]):
    """A GPU's back end never asks for the members."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return validate(self._request).members[index]


def prepare(request: Request, families: dict[Any, _Family], anew: Callable[[Request], Launcher]) -> Launcher:
    """Gives what `anew` would, but may leave out the choices."""
    a = request.layouts[0]
    m, pitch = _rows(a.shape, a.strides)
    if request.signature.product != MATMUL or request.own_transpose or not (2 <= m <= MAX_EXTENT):
        return anew(request)
    of_a = a.dtype, len(a.shape), a.shape[-1], a.strides[-1], pitch, a.misalignment, a.device, bisect(THRESHOLDS, m)
    key = request.signature, request.config, request.library, request.host, request.layouts[1:], of_a
    family = families.get(key)
    if family and not (family.backend.gpu and store.may_hold(family.tuning_results, a.shape)):
        n = family.outs[0].shape[-1]
        if choice := for_rows(family.among, m, n, a.shape[-1]):
            choice.emit(launches := LaunchList())
            job, shape = Job(request.signature, _Unvalidated(request)), (*a.shape[:-1], n)
            outs = [View.packed(out.buffer, out.dtype, shape) for out in family.outs]
            return Launcher(request, job, outs, [], launches, family.backend.load(job, launches))
    launcher = anew(request)
    if not family and _is_resizable(launcher):
        family = _Family(launcher.choices[0].among, launcher.outs, request.backend(), str(store.store_directory()))
        keep(families, key, family, MAX_FAMILIES)
    return launcher


def _rows(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How many there are, and how far apart. Zeros unless all axes but the last walk memory as one."""
    count, pitch = 1, 0
    for axis in range(len(shape) - 2, -1, -1):
        if shape[axis] != 1:
            pitch = strides[axis] if count == 1 else pitch
            if strides[axis] != pitch * count:
                return 0, 0
            count *= shape[axis]
    return count, pitch


def _is_resizable(launcher: Launcher) -> bool:
    """Whether only A and the new results have M rows, and nothing that selection reads of them depends on M."""
    request, places = launcher.request, places_of(launcher.request.signature)
    if len(launcher.choices) != 1 or len(request.layouts) > places.inputs or request.signature.symmetric:
        return False
    problem, views = launcher.job.problems[0], launcher.job.members[0].views
    among, a, of_bs = launcher.choices[0].among, views[0], (*places.operands[1:], *places.scales[1:])
    return (
        a.strides[-1] == 1 < _rows(a.shape, a.strides)[1]
        and problem.n > 1
        and not problem.is_induced
        and all(len(views[place].shape) == 2 for place in places.operands[1:])
        and all(view.shape[:-1] in ((), (1,)) for view in views[1 : places.inputs] if view.buffer not in of_bs)
        and not (request.signature.gathers or request.signature.reduces or request.signature.quantizes)
        and not any(operand.scale for operand in problem.operands)
        and not any(approach.steps.packs for approach in among.found)
        and request.backend().admit(launcher.job, request.config) is launcher.job
    )
