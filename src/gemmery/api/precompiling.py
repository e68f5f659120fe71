"""`gm.precompile`: plans one product at many values of M, and compiles what they need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from gemmery.api.products import call_of, grouped_matmul
from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.interop import describe
from gemmery.kernels.config import Config
from gemmery.kernels.source import Source
from gemmery.kernels.target import Target
from gemmery.problem.arithmetic import ceil_div, whole_number
from gemmery.problem.job import Job
from gemmery.problem.problem import MAX_EXTENT, SCALE_BLOCK
from gemmery.problem.shapes import output_reductions
from gemmery.problem.signature import Places
from gemmery.problem.validate import build_member
from gemmery.problem.view import View
from gemmery.runtime.cuda import compiler
from gemmery.runtime.cuda.driver import Gpu, gpu
from gemmery.runtime.request import validate
from gemmery.selection.select import emit, select

MAX_ROWS = 1 << 18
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
    args and out have M rows. In a symmetric product, N varies with it.
    The kernels are for the arrays' GPU, or for one that need not be here:
    `arch`, with `sms` multiprocessors.
    """
    if product is grouped_matmul:
        raise ConfigError(
            "precompile takes one of gm.matmul, gm.ragged_matmul, gm.partitioned_matmul, not 'grouped_matmul'"
        )
    call, counts = call_of("precompile", product, operands, keywords), row_counts(rows)
    request = describe(call, "precompile")
    example, backend = validate(request), request.backend()
    example = backend.admit(example, call.config) if backend.target else example
    if backend.target and not backend.gpu and arch is None and sms is None:
        from gemmery.runtime.emulator.compiler import entry_of

        return len(set(map(entry_of, sources_over(example, counts, call.config, backend.target))))
    where = destination(arch, sms, backend.gpu)
    return compiler.compile_all(sources_over(example, counts, call.config, where), target_of(where))


def sources_over(example: Job, rows: Iterable[int], config: Config | None, where: Gpu | Target) -> set[Source]:
    """Every M is planned, so nothing is assumed of how kernels are chosen."""
    squares = [True] if example.signature.symmetric else [False, True] if example.own_transpose else [False]
    return sources_of((_with_rows(example, m, square) for m in rows for square in squares), config, where)


def sources_of(jobs: Iterable[Job], config: Config | None, where: Gpu | Target) -> set[Source]:
    """A real GPU may have tuning results, and an architecture stands for several cards."""
    targets, name = (where.variants, None) if isinstance(where, Target) else ([where.target], where.name)
    found: set[Source] = set()
    for job in jobs:
        plans = [select(job, config, target, name) for target in targets]
        if not job.problems[0].is_induced:  # There a choice describes only the first of several products.
            plans = list({tuple([(x.config, x.problem.product) for x in plan]): plan for plan in plans}.values())
        found.update(launch.source for choices in plans for launch in emit(job, choices))
    return found


def row_counts(rows: Iterable[int]) -> list[int]:
    if not isinstance(rows, Iterable) or isinstance(rows, str | bytes):
        raise ShapeError(f"rows must list the values of M, as range(1, 8193) does, not be {rows!r}")
    given = list(itertools.islice(rows, MAX_ROWS + 1))
    if not 0 < len(given) <= MAX_ROWS:
        raise ShapeError(f"rows must hold 1 to {MAX_ROWS:,} values of M, but has {'more' if given else 'none'}")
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


def _with_rows(example: Job, m: int, square: bool) -> Job:
    """With `square`, N varies too."""
    signature, views, places = example.signature, list(example.members[0].views), Places.of(example.signature)
    a, b = (views[place] for place in places.operands[:2])
    index = places.indices[0] if signature.operands[0].gathered == -2 else None
    a = a if index is None else a.resized(-2, views[index].shape[0])
    if a.shape[-2:-1] < (2,):
        raise ShapeError(
            f"a has shape {a.shape}: give an example with at least 2 rows, "
            "so that arrays with M rows can be told from those that broadcast"
        )
    varying: list[tuple[int | None, int]]
    varying, rows = (
        [(places.operands[0], -2) if index is None else (index, -1), (places.scales[0], -2)],
        -1 - (len(b.shape) > 1),
    )
    varying += [(place, rows) for place in places.of_result]
    for place, reduction in zip(places.outs, output_reductions(signature), strict=True):
        varying += [(place, -1 if reduction else rows)] * (not reduction or rows not in reduction.axes)
    if square:
        if signature.is_coded:
            raise ConfigError("N varies with M in a symmetric product, and a 4-bit b fixes it: use gm.plan for that M")
        by_index = signature.operands[1].gathered == -1
        bs = (places.indices if by_index else places.operands)[1:]
        of_columns = *bs, *places.scales[1:], *places.of_result, *places.outs
        varying += [(place, -1) for place in of_columns]
    for at, axis in varying:
        if at is not None and len((view := views[at]).shape) >= -axis and view.shape[axis] > 1:
            extent = m if view.shape[axis] == a.shape[-2] else ceil_div(m, SCALE_BLOCK)
            views[at] = _resized(view, axis % len(view.shape), extent)
    if signature.quantizes:  # Their shapes have rules of their own.
        del views[places.inputs :]
    own_transpose = square and example.own_transpose
    return Job(signature, [build_member(signature, tuple(views), own_transpose)], own_transpose)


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
