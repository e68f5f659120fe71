"""`gm.precompile`: plans one product at many values of M, and compiles what they need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from gemmery.api import binder_of
from gemmery.arithmetic import ceil_div, whole_number
from gemmery.backends.cuda import compiler
from gemmery.backends.cuda.backend import schedule_of
from gemmery.backends.cuda.driver import Gpu, gpu
from gemmery.backends.emulator import compiler as host_compiler
from gemmery.backends.emulator.backend import EmulatorBackend
from gemmery.codegen.lower import lower
from gemmery.codegen.source import Source
from gemmery.devices import host_backend
from gemmery.dispatch import gpu_job_of
from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.frameworks.base import IndirectError
from gemmery.planning.config import Config
from gemmery.planning.target import Target
from gemmery.problem.build import Job, build_member
from gemmery.problem.problem import MAX_EXTENT, SCALE_BLOCK
from gemmery.problem.view import View

MOST_ROWS = 1 << 18
"""How many values of M one call takes. Each is planned, which takes about a millisecond."""


def precompile(
    product: Callable[..., Any],
    *operands: Any,
    rows: Iterable[int],
    arch: str | None = None,
    sms: int | None = None,
    **keywords: Any,
) -> int:
    """Compiles what `product(*operands, **keywords)` needs for each M in `rows`, and gives the number of kernels.

    The arrays are examples, and are never read. M varies in A and its scale, and in whichever of c,
    args and out have M rows. The kernels are for the arrays' GPU, or for one that need not be here:
    `arch`, with `sms` multiprocessors.
    """
    bind = binder_of(product, "precompile", takes_groups=False)
    counts, call = row_counts(rows), bind(*operands, **keywords)
    try:
        example, device = gpu_job_of(call)
    except IndirectError as error:
        raise ConfigError(
            "precompile takes plain arrays as examples: use NumPy's, or PyTorch's under torch.no_grad()"
        ) from error
    config, backend = call.config or Config(), host_backend.get()
    if not device and isinstance(backend, EmulatorBackend) and arch is None and sms is None:
        return len(set(map(host_compiler.entry_of, sources_over(example, counts, config, backend.target))))
    where = destination(arch, sms, device)
    return compiler.compile_all(sources_over(example, counts, config, where), target_of(where))


def sources_over(example: Job, rows: Iterable[int], config: Config, where: Gpu | Target) -> set[Source]:
    """Every M is planned, so nothing is assumed of how the planner chooses. A real GPU may have tuning results."""
    jobs = (_with_rows(example, m) for m in rows)
    schedules = (
        lower(job, config, where) if isinstance(where, Target) else schedule_of(job, config, where) for job in jobs
    )
    return {launch.source for schedule in schedules for launch in schedule.launches}


def row_counts(rows: Iterable[int]) -> list[int]:
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise ShapeError(f"rows must list the values of M, as range(1, 8193) does, not be {rows!r}")
    given = list(itertools.islice(rows, MOST_ROWS + 1))
    if not 0 < len(given) <= MOST_ROWS:
        raise ShapeError(f"rows must hold 1 to {MOST_ROWS:,} values of M, but has {'more' if given else 'none'}")
    counts = sorted({whole_number("each of rows", m, 0, ShapeError) for m in given})
    if counts[-1] > MAX_EXTENT:
        raise ShapeError(f"rows holds {counts[-1]:,}, and M may be {MAX_EXTENT:,} at most")
    return counts


def destination(arch: str | None, sms: int | None, device: Gpu | None = None) -> Gpu | Target:
    """Raises if NVRTC is missing, so that no time goes into planning first."""
    if arch is None and sms is not None:
        raise ConfigError("sms describes the GPU that arch names: give arch too")
    compiler.version()
    try:
        return device or gpu(0) if arch is None else Target.named(arch, sms)
    except DeviceError as error:
        raise DeviceError(f"{error}. To compile for a GPU that is not here, give its arch, such as sm_90") from error


def target_of(where: Gpu | Target) -> Target:
    return where if isinstance(where, Target) else where.target


def _with_rows(example: Job, m: int) -> Job:
    form = example.form
    named = dict(zip(form.roles(), example.members[0].views, strict=True))
    if named["a"].shape[-2:-1] < (2,):
        raise ShapeError(
            f"a has shape {named['a'].shape}: give an example with at least 2 rows, "
            "so that arrays with M rows can be told from those that broadcast"
        )
    given = named["a"].shape[-2]
    result_axis = -1 if len(named.get("b", named.get("b[0]", named["a"])).shape) == 1 else -2
    views = []
    for role, view in named.items():
        of_result = role == "c" or role.startswith("out") or role.endswith("of args")
        axis = result_axis if of_result else -2
        rows = view.shape[axis] if len(view.shape) >= -axis else 1
        if rows > 1 and (of_result or role in ("a", "the scale of a")):
            view = _resized(view, axis % len(view.shape), m if rows == given else ceil_div(m, SCALE_BLOCK))
        views.append(view)
    return Job(form, [build_member(form, tuple(views))])


def _resized(view: View, axis: int, extent: int) -> View:
    """What was packed stays packed. A slice of a larger array keeps its strides, as long as it fits them."""
    shape, strides = (*view.shape[:axis], extent, *view.shape[axis + 1 :]), list(view.strides)
    step = abs(strides[axis])
    old_reach, new_reach = step * view.shape[axis], step * extent
    for outer in sorted(range(len(shape)), key=lambda other: abs(view.strides[other])):
        old = abs(view.strides[outer])
        if 0 < step < old:
            new = new_reach if old == old_reach else max(old, new_reach)
            strides[outer] = new if strides[outer] > 0 else -new
            old_reach, new_reach = old * shape[outer], new * shape[outer]
    return View.of(view.buffer, view.dtype, shape, tuple(strides), view.misalignment)
