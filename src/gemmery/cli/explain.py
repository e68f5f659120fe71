"""`gemmery explain`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import gemmery as gm
from gemmery.backends.cuda import compiler
from gemmery.backends.cuda.driver import gpu
from gemmery.cli import problems
from gemmery.cli.output import console, figure, print_table
from gemmery.cli.plot import plot_kernel
from gemmery.codegen.launch import Launch, Schedule
from gemmery.codegen.lower import lower
from gemmery.planning.cost import CYCLES_PER_MICROSECOND
from gemmery.planning.multistage import MultistageKernel
from gemmery.planning.select import Choice
from gemmery.planning.target import Target
from gemmery.planning.wgmma import WgmmaKernel
from gemmery.problem.build import Job, build_member
from gemmery.problem.dtypes import OPERAND_TYPES, dtype_of
from gemmery.problem.form import Form, OperandForm
from gemmery.problem.view import View

RIVALS = 5


@problems.with_config_options
def explain(
    shape: Annotated[list[str], typer.Argument(help="MxNxK.", show_default=False)],
    dtype: problems.DTypeOption = "bf16",
    out_dtype: problems.OutDTypeOption = None,
    layout: problems.LayoutOption = "tn",
    precision: problems.PrecisionOption = None,
    batch: problems.BatchOption = 1,
    arch: Annotated[
        str | None, typer.Option(help="Plan for this GPU, such as sm_80. The default is the one here, or else sm_90.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print only the kernel's source.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the thread map and the tile order.")] = None,
    config: gm.Config | None = None,
) -> None:
    """Show which kernel a product gets, why, and what it needs."""
    (size, *more_sizes), (order, *more_layouts) = problems.parse_sizes(shape), problems.parse_layouts(layout)
    if more_sizes or more_layouts:
        raise gm.ConfigError("explain takes one shape and one layout")
    element, (m, n, k), target = dtype_of(dtype, "--dtype", OPERAND_TYPES), size, _target(arch)
    views = tuple(
        View.packed(index, element, (batch, rows, columns))
        if letter == "t"
        else View.packed(index, element, (batch, columns, rows)).transposed
        for index, (rows, columns, letter) in enumerate(((m, k, order[0]), (k, n, order[1])))
    )
    form = Form("matmul", (OperandForm(), OperandForm()), out_dtypes=(out_dtype,), precision=precision)
    schedule = lower(Job(form, [build_member(form, views)]), config or gm.Config(), target)
    if not schedule.products:
        raise gm.ShapeError(f"the result of {size} is empty, so no kernel runs")
    choice, launch = schedule.products[0]
    if plot:
        plot_kernel(choice, plot)
    if source:
        typer.echo(launch.source.text())
        return
    console.print(f"{size} {element} {order} on {target.name} with {target.sms} multiprocessors\n")
    print_table(("", ""), _facts(choice, launch, schedule))
    console.print()
    _print_reasons(choice, list(choice.rivals(config or gm.Config())))


def _print_reasons(choice: Choice, ranked: list[Choice]) -> None:
    others = [rival for rival in ranked if rival.config != choice.config]
    shown = sorted([choice, *others[: RIVALS - 1]], key=lambda each: each.cycles)
    rows = [
        (
            problems.config_summary(each.config) + " (chosen)" * (each is choice),
            figure(each.cycles / CYCLES_PER_MICROSECOND),
        )
        for each in shown
    ]
    print_table(
        (f"why: lowest estimates of {len(ranked)} candidates", "µs at an H100's rates with any packing and reduction"),
        rows,
    )
    if shown[0] is not choice:
        console.print("The faster ones are not among the twelve kernels that serve every M. gemmery tune tries them.")


def _target(arch: str | None) -> Target:
    try:
        return gpu(0).target if arch is None else Target.named(arch)
    except gm.DeviceError:
        return Target.named("sm_90")


def _registers(launch: Launch, target: Target) -> str:
    try:
        _, log = compiler.compile_text(launch.source.text(), target, "--ptxas-options=-v")
    except gm.DeviceError as error:
        return f"unknown: {str(error).splitlines()[0]}"
    report = re.search(r"(\d+) bytes spill stores.*Used (\d+) registers", log, re.DOTALL)
    return f"{report[2]} a thread at launch, {report[1]} bytes spilled" if report else "not reported by NVRTC"


def _facts(choice: Choice, launch: Launch, schedule: Schedule) -> Iterator[tuple[str, str]]:
    kernel, problem = choice.kernel, choice.setting.staged.problem
    tiles = kernel.tiles(problem.m, problem.n) * problem.matrices
    yield "kernel", str(choice.config)
    for mainloop, reason in choice.setting.refusals.items():
        yield f"not {mainloop}", reason
    yield "launches", ", ".join(each.source.name for each in schedule.launches)
    yield "tiles", f"{tiles * kernel.cluster_size:,}, in {tiles / kernel.resident_clusters:.2f} waves"
    yield "blocks", f"{launch.blocks:,} of {launch.threads} threads, {kernel.resident_blocks} to a multiprocessor"
    yield "shared memory", f"{kernel.shared_bytes:,} of {kernel.target.shared_bytes:,} bytes"
    yield "registers", _registers(launch, kernel.target)
    yield "workspace", f"{schedule.workspace_bytes:,} bytes"
    if isinstance(kernel, MultistageKernel):
        thread_map = kernel.thread_map
        yield (
            "thread map",
            f"a warp's access is {thread_map.access_rows} rows of {thread_map.access_width} "
            f"x {thread_map.elements_per_access} elements",
        )
        for name in ("shape", "count", "iterations", "delta"):
            yield f"  {name}", str(getattr(thread_map, name))
    elif isinstance(kernel, WgmmaKernel):
        by = "the copy engine" if kernel.tma_stores else "masked stores"
        yield "thread map", f"wgmma's own: each warp stages 16 x {kernel.piece} pieces of its fragments for {by}"
