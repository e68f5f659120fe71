"""`gemmery explain`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import gemmery as gm
from gemmery.cli import problems
from gemmery.cli.description import Description, with_description
from gemmery.cli.output import console, figure, print_table
from gemmery.cli.plot import plot_kernel
from gemmery.kernels.cost import Terms
from gemmery.kernels.emit import source_of
from gemmery.kernels.launch import Launch, LaunchList
from gemmery.kernels.target import Target
from gemmery.runtime.cuda import compiler
from gemmery.runtime.cuda.driver import gpu
from gemmery.selection.choice import Choice
from gemmery.selection.estimate import CYCLES_PER_MICROSECOND
from gemmery.selection.select import emit, select

RIVALS = 5


@problems.with_config_options
@with_description
def explain(
    shape: Annotated[list[str], typer.Argument(help="MxNxK, or several with --grouped.", show_default=False)],
    description: Description,
    layout: problems.LayoutOption = "tn",
    arch: Annotated[
        str | None, typer.Option(help="Plan for this GPU, such as sm_80. The default is the one here, or else sm_90.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print only the kernel's source.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the thread map and the tile order.")] = None,
    config: gm.Config | None = None,
) -> None:
    """Show which kernel a product gets, why, and what it needs."""
    (sizes, order), *others = description.problems(problems.parse_sizes(shape), problems.parse_layouts(layout))
    if others:
        raise gm.ConfigError("explain takes one shape and one layout, or several shapes with --grouped")
    job, target, name = description.arguments(sizes, order).job(), _target(arch), " ".join(map(str, sizes))
    if not (choices := select(job, config, target)):
        raise gm.ShapeError(f"the result or K of {name} is empty, so no mainloop runs")
    if plot:
        plot_kernel(choices[0], plot)
    if source:
        typer.echo(source_of(choices[0].spec).text())
        return
    console.print(f"{name} {description} {order} on {target.name} with {target.sms} multiprocessors\n")
    if len(choices) > 1 or job.problems[0].is_induced:
        console.print(_among_launches(choices))
    print_table(("", ""), _facts(choices[0], emit(job, choices)))
    console.print()
    _print_reasons(choices[0], list(choices[0].rivals()))


def _among_launches(choices: list[Choice]) -> str:
    total, own = figure(sum(each.cycles for each in choices) / CYCLES_PER_MICROSECOND), choices[0].problem
    if len(choices) > 1:
        return f"It has {len(choices):,} product kernels, estimated at {total} µs together. This is the first.\n"
    bs = f" with {len(own.bs)} Bs" * (len(own.bs) > 1)
    return f"It runs as real products. The first is {own.m}x{own.n}x{own.k} {own.element}{bs}.\n"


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
        (
            f"why: lowest estimates of {len(ranked)} candidates",
            "µs at a Hopper card's rates with any packing and reduction",
        ),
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


def _listed(terms: Terms, unit: float, digits: int) -> str:
    return ", ".join(
        f"{name} {figure(value, digits)}" for name, term in terms.items() if (value := np.max(term) / unit)
    )


def _facts(choice: Choice, launches: LaunchList) -> Iterator[tuple[str, str]]:
    spec, estimate = choice.spec, choice.table().estimate
    launch = next(each for each in launches if each.source.name == source_of(spec).name)
    sizes = zip(*map(np.ravel, choice.shape), strict=True)
    tiles = round(sum(spec.tiles(int(m), int(n)) * copies for m, n, _, copies in sizes))
    yield "kernel", str(choice.config)
    for mainloop, reason in choice.among.refusals.items():
        yield f"not {mainloop}", reason
    counts = Counter(each.source.name for each in launches)
    yield "launches", ", ".join(name + f" ({count:,} times)" * (count > 1) for name, count in counts.items())
    yield "tiles", f"{tiles * spec.cluster_size:,}, in {tiles / spec.resident_clusters:.2f} waves"
    yield "blocks", f"{launch.blocks:,} of {launch.threads} threads, {spec.resident_blocks} to a multiprocessor"
    yield "shared memory", f"{spec.shared_bytes:,} of {spec.target.shared_bytes:,} bytes"
    yield "registers", _registers(launch, spec.target)
    yield "workspace", f"{launches.workspace_bytes:,} bytes"
    yield from spec.store.facts()
    yield "estimate, µs", _listed(estimate.terms, CYCLES_PER_MICROSECOND, 1)
    yield "  the product's bounds", _listed(estimate.bounds, CYCLES_PER_MICROSECOND, 1)
    yield "  a K step's, in cycles", _listed(estimate.step_bounds, 1, 0)
