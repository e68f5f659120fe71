"""`gemmery bench`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemmery.cli.benchmark import chart, run
from gemmery.cli.benchmark.shapes import random_suite
from gemmery.cli.benchmark.suites import SUITES
from gemmery.cli.benchmark.workloads import Workload
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_bar
from gemmery.cli.plot import check_can_plot
from gemmery.errors import ConfigError, DeviceError
from gemmery.runtime.cuda.compiler import compile_all
from gemmery.runtime.cuda.driver import gpu

if TYPE_CHECKING:
    from gemmery.cli.benchmark.programs import Comparison

RANDOM, LAYERS, QUANTIZE, HOST, MODELS = "random", "layers", "quantize", "host", "models"
WIDE = ("complex", "emulated", "unsuited")
"""Those of benchmark/wide.py."""
NEED_PEERS = (LAYERS, QUANTIZE, *WIDE, HOST)
NAMES = (*SUITES, RANDOM, *NEED_PEERS, MODELS)


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(NAMES)}. All but {MODELS} by default.", show_default=False),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random suite's shapes.")] = 0,
    tune: Annotated[bool, typer.Option("--tune", help="Time the tuner's choice too. Nothing is kept.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the ratios and a roofline.")] = None,
    json: JsonOption = False,
) -> None:
    """Time the benchmark suites on the GPU, beside PyTorch's kernels if it is installed."""
    names = list(dict.fromkeys(" ".join(suites or []).lower().replace(",", " ").replace("_", "-").split()))
    for name in names:
        if name not in NAMES:
            raise ConfigError(f"there is no suite {name!r}: choose among {', '.join(NAMES)}")
    if plot:
        check_can_plot(plot)
    device, has_peers = gpu(0).name, run.has_peers()
    if not has_peers and (tune or {*NEED_PEERS, MODELS} & set(names)):
        raise DeviceError(
            f"--tune and the {', '.join(NEED_PEERS)} and {MODELS} suites need a CUDA build of PyTorch: install one"
        )
    if MODELS in names and not find_spec("transformers"):
        raise ConfigError(f"the {MODELS} suite needs transformers: pip install transformers")
    names = names or [*SUITES, RANDOM, *NEED_PEERS * has_peers]
    known: dict[str, list[Workload]] = {name: [] for name in (LAYERS, QUANTIZE, *WIDE)}
    known |= SUITES | {RANDOM: random_suite(seed)}
    host_costs, programs = {}, {}
    if HOST in names:
        from gemmery.cli.benchmark import host, interfaces

        host_costs, programs[HOST] = host.repeated_calls() | host.first_calls(), list(interfaces.everything())
    if MODELS in names:
        from gemmery.cli.benchmark import models

        programs[MODELS] = list(models.everything())
    results = _measure({name: known[name] for name in names if name in known}, has_peers, tune)

    summaries = {name: {**_summary(found), "cases": list(map(asdict, found))} for name, found in results.items()}
    report = {"device": device, "seed": seed, "suites": summaries, "host_microseconds": host_costs}
    report["programs"] = {name: list(map(asdict, found)) for name, found in programs.items()}
    if json:
        print_json(report)
    else:
        console.print(f"On {device}" + ", without peers: install a CUDA build of PyTorch to compare" * (not has_peers))
        for name, found in results.items():
            _print_suite(name, found)
        for name, comparisons in programs.items():
            print_programs(name, comparisons)
        if host_costs:
            print_table(("host time", "µs"), [(name, figure(cost)) for name, cost in host_costs.items()])
    if plot:
        chart.draw(report, plot)
    verdicts = [each.right for each in chain(*results.values())] + [each.right for each in chain(*programs.values())]
    if not all(verdicts):
        raise typer.Exit(1)


def _measure(suites: dict[str, list[Workload]], has_peers: bool, tunes: bool) -> dict[str, list[run.Result]]:
    work: list[tuple[str, Callable[[], run.Result]]] = []
    for name, workloads in suites.items():
        measure = partial(run.beside_peers, sustained=name == "large", tunes=tunes) if has_peers else run.alone
        work += [(name, partial(measure, workload)) for workload in workloads]
        if name == LAYERS:
            from gemmery.cli.benchmark import layers

            work += [(name, case) for case in layers.CASES]
        if name == QUANTIZE:
            from gemmery.cli.benchmark import quantizing

            work += [(name, case) for case in quantizing.CASES]
        if name in WIDE:
            from gemmery.cli.benchmark import wide

            work += [(name, partial(wide.measure, case)) for case in wide.CASES[name]]
    results: dict[str, list[run.Result]] = {name: [] for name in suites}
    with progress_bar() as progress:
        sources = run.sources_of((workload for workloads in suites.values() for workload in workloads), tunes)
        bar = progress.add_task("Compiling")
        compile_all(sources, gpu(0).target, lambda done, total: progress.update(bar, completed=done, total=total))
        for name, measure_one in progress.track(work, description="Timing"):
            results[name].append(measure_one())
    return results


def _summary(results: list[run.Result]) -> dict[str, Any]:
    """A suite with a wrong result has no mean."""
    ratios = [result.ratio for result in results if result.right and result.ratio]
    over_tuned = [result.over_tuned for result in results if result.over_tuned]
    complete = len(ratios) == len(results)
    return {
        "mean": statistics.geometric_mean(ratios) if complete else None,
        "worst": min(ratios) if complete else None,
        "over_tuned": statistics.fmean(over_tuned) if over_tuned else None,
    }


def print_programs(name: str, comparisons: list[Comparison]) -> None:
    rows = [
        (
            each.case,
            figure(each.microseconds),
            f"{each.peer} {figure(each.peer_microseconds)}",
            *(figure(ratio, 2) for ratio in (each.ratio, each.target, each.control)),
            " / ".join(figure(size / 2**30) for size in each.peak_bytes or ()),
            "pass" if each.right else "WRONG",
        )
        for each in comparisons
    ]
    print_table((name, "µs", "peer, µs", "ratio", "target", "control", "GiB, ours / peer", "verdict"), rows)


def _print_suite(name: str, results: list[run.Result]) -> None:
    summary = _summary(results)
    extras = {"sustained": "sustained_ratio", "its control": "sustained_control", "over tuned": "over_tuned"}
    extras = {heading: field for heading, field in extras.items() if getattr(results[0], field)}
    rows = [
        (
            result.case,
            figure(result.microseconds),
            figure(result.tflops),
            ", ".join(f"{peer} {figure(time)}" for peer, time in result.peers.items()),
            *(figure(getattr(result, field), 3) for field in ("ratio", "control", *extras.values())),
            "pass" if result.right else f"WRONG ({result.error:.1e})",
        )
        for result in results
    ]
    print_table((name, "µs", "TFLOP/s", "peers, µs", "ratio", "control", *extras, "verdict"), rows)
    if summary["mean"]:
        tuned = f", {summary['over_tuned']:.3f} of the tuned kernels' time" if summary["over_tuned"] else ""
        console.print(f"{name}: mean {summary['mean']:.3f}, worst {summary['worst']:.3f}{tuned}\n")
