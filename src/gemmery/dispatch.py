"""Runs a call. The first with a given Form and layouts is planned and compiled, and the rest look it up."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from gemmery import frameworks
from gemmery.arithmetic import round_up
from gemmery.backends import cache
from gemmery.backends.base import Backend
from gemmery.backends.cuda.backend import CudaBackend
from gemmery.backends.cuda.driver import Gpu, gpu
from gemmery.backends.cuda.staging import StagingBackend, compacted
from gemmery.call import Call
from gemmery.devices import host_backend
from gemmery.errors import DeviceError, DTypeError, ShapeError
from gemmery.frameworks.base import Allocator, Framework, Layout, Piece
from gemmery.problem.build import Job, build_job
from gemmery.problem.dtypes import ALL_TYPES, I8, OPERAND_TYPES, dtype_of
from gemmery.problem.form import Form
from gemmery.problem.geometry import check_ends
from gemmery.problem.overlap import Overlaps
from gemmery.problem.problem import Problem
from gemmery.problem.view import View, packed_strides

REMEMBERED_ARRAYS = 16384
"""Prepared calls are forgotten, the oldest first, once they describe more arrays than this."""
_CUT_ALIGNMENT = 128


@lru_cache(maxsize=16384)
def _views(form: Form, framework: Framework, layouts: tuple[Layout, ...]) -> tuple[View, ...]:
    views = []
    for buffer, (role, layout) in enumerate(zip(form.roles(), layouts, strict=False)):
        element = dtype_of(layout.dtype, role, OPERAND_TYPES if role in ("a", "b") else ALL_TYPES)
        shape, strides, misalignment = layout.shape, layout.strides, layout.misalignment
        unit = element.size if framework.strides_in_bytes else 1
        if 0 not in shape and (
            misalignment % element.size or any(s % unit for s, n in zip(strides, shape, strict=True) if n > 1)
        ):
            raise ShapeError(f"{role} is not aligned to its own elements: pass a copy")
        views.append(View.of(buffer, element, shape, tuple(stride // unit for stride in strides), misalignment))
    return tuple(views)


def _job(call: Call, framework: Framework, layouts: Sequence[Layout]) -> Job:
    return build_job(
        call.form, call.members, lambda index: _views(call.form, framework, tuple(layouts[index :: call.members]))
    )


def job_of(call: Call) -> Job:
    """Validates a call, and plans nothing."""
    framework = frameworks.framework_of(call.inputs[0])
    return _job(call, framework, framework.inspect(call.inputs + (call.outs or []), len(call.inputs))[0])


def gpu_job_of(call: Call) -> tuple[Job, Gpu | None]:
    """The job as its kernels would see it, and their GPU, or None where they would not run on one."""
    framework = frameworks.framework_of(call.inputs[0])
    layouts = framework.inspect(call.inputs + (call.outs or []), len(call.inputs))[0]
    job, index, backend = _job(call, framework, layouts), _gpu_index(framework, layouts), host_backend.get()
    if index is not None:
        return job, gpu(index)
    return (compacted(job), backend.gpu) if isinstance(backend, StagingBackend) else (job, None)


def _gpu_index(framework: Framework, layouts: Sequence[Layout]) -> int | None:
    devices = {layout.device for layout in layouts}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise DeviceError(f"the arrays are on different devices ({names}): move them to one")
    return framework.gpu_index(devices.pop())


class Prepared:
    """Everything about a call but its addresses and numbers. It holds no array."""

    def __init__(self, call: Call, framework: Framework, layouts: Sequence[Layout]) -> None:
        self.framework, self.layouts, self.job = framework, layouts, _job(call, framework, layouts)
        self.gpu_index = _gpu_index(framework, layouts)
        backend: Backend = host_backend.get() if self.gpu_index is None else CudaBackend(gpu(self.gpu_index))
        self.executable = backend.prepare(self.job, call.config)
        self.kernels = len(self.executable.schedule.launches) if self.executable.schedule else 0
        self.weight = len(layouts)
        problem = self.job.members[0].problem
        self._ragged_on_host = (
            problem if isinstance(problem, Problem) and problem.ends and self.gpu_index is None else None
        )
        self.results = (
            [] if self.job.grouped else [framework.allocator(out.shape, out.dtype) for out in self.job.members[0].outs]
        )
        workspace = self.executable.workspace_bytes
        self._workspace = framework.allocator((workspace,), I8) if workspace else None

    @cached_property
    def overlaps(self) -> Overlaps:
        views, count = self.job.views(), len(self.job.members)
        twins = [
            (i + count * source, i + count * target)
            for i, member in enumerate(self.job.members)
            for source, target in member.twins()
        ]
        return Overlaps(views, len(views) - self.job.outputs, twins)

    @cached_property
    def _cuts(self) -> list[tuple[Allocator, list[Piece], list[int]]]:
        """A group's results are cut from one allocation for each output. The last list has their byte offsets."""
        cuts = []
        for column in zip(*(member.outs for member in self.job.members), strict=True):
            dtype, size, pieces = column[0].dtype, 0, []
            for view in column:
                pieces.append((view.shape, packed_strides(view.shape), size))
                size += round_up(math.prod(view.shape), _CUT_ALIGNMENT // dtype.size)
            cuts.append(
                (self.framework.allocator((size,), dtype), pieces, [offset * dtype.size for _, _, offset in pieces])
            )
        return cuts

    def run(self, call: Call, arrays: list[Any], addresses: list[int]) -> list[Any]:
        framework, like, outs = self.framework, arrays[0], call.outs
        if self._ragged_on_host:
            check_ends(self._ragged_on_host, addresses)
        if outs is not None:
            if self.overlaps.clobber_inputs(addresses):
                return self._run_aside(call, outs)
        elif self.results:
            outs = []
            for allocate in self.results:
                out, address = allocate(like)
                outs.append(out)
                addresses.append(address)
        else:
            outs = []
            for allocate, pieces, offsets in self._cuts:
                flat, address = allocate(like)
                outs += framework.cut(flat, pieces)
                addresses += [address + offset for offset in offsets]
        self.launch(like, addresses, call.numbers)
        if call.outs is not None:
            framework.written(outs)
        return outs

    def launch(self, like: Any, addresses: list[int], numbers: list[float]) -> None:
        # The allocator reuses the workspace only for later work on this stream.
        _workspace, address = self._workspace(like) if self._workspace else (None, 0)
        addresses.append(address)
        self.executable.run(addresses, numbers, 0 if self.gpu_index is None else self.framework.stream(self.gpu_index))

    def _run_aside(self, call: Call, outs: list[Any]) -> list[Any]:
        """Where an output overlaps an input, computes into fresh memory and then copies."""
        out_dtypes = tuple(view.dtype for view in self.job.members[0].outs)
        aside = call._replace(form=call.form._replace(out_dtypes=out_dtypes), outs=None)
        for out, result in zip(outs, results_of(aside), strict=True):
            self.framework.assign(out, result)
        return outs


class Remembered(dict[Any, Prepared]):
    def __init__(self) -> None:
        self._weight, self._lock = 0, threading.Lock()
        self.shortcuts: dict[Any, tuple[Callable[..., Any], ...]] = {}

    def remember(self, key: Any, prepared: Prepared) -> None:
        with self._lock:
            # One large group may exceed the limit by itself, and must not push out the few that alternate with it.
            while self._weight > max(REMEMBERED_ARRAYS, 4 * prepared.weight) and self:
                self._weight -= self.pop(next(iter(self))).weight
            if self.setdefault(key, prepared) is prepared:
                self._weight += prepared.weight

    def forget(self) -> None:
        with self._lock:
            self.clear()
            self.shortcuts.clear()
            self._weight = 0


remembered = Remembered()


def key_of(call: Call, framework: Framework, layouts: Sequence[Layout]) -> tuple[Any, ...]:
    return call.form, call.config, host_backend.get(), framework, *layouts


def look_up(call: Call, table: Remembered = remembered) -> tuple[Prepared, list[Any], list[int]]:
    """The prepared call, its arrays and their addresses."""
    inputs = call.inputs
    arrays = inputs if call.outs is None else inputs + call.outs
    framework = frameworks.by_type.get(type(inputs[0])) or frameworks.framework_of(inputs[0])
    layouts, addresses = framework.inspect(arrays, len(inputs))
    key = key_of(call, framework, layouts)
    try:
        prepared = table.get(key)
    except TypeError as error:
        raise DTypeError(f"out_dtype, precision and batch_invariant each take one plain value: {error}") from None
    if prepared is None:
        prepared = Prepared(call, framework, layouts)
        table.remember(key, prepared)
    else:
        cache.reuses[0] += prepared.kernels
    return prepared, arrays, addresses


def results_of(call: Call) -> list[Any]:
    prepared, arrays, addresses = look_up(call)
    return prepared.run(call, arrays, addresses)


def shaped(call: Call, outs: list[Any]) -> Any:
    """The results as the caller expects them."""
    if call.form.product != "grouped_matmul":
        return tuple(outs) if call.several else outs[0]
    return [tuple(outs[index :: call.members]) for index in range(call.members)] if call.several else outs
