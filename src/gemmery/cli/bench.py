"""`gemmery bench`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer
from rich.progress import track

from gemmery.backends.cuda.driver import gpu
from gemmery.cli.benchmark import run
from gemmery.cli.benchmark.workloads import SUITES
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_console
from gemmery.errors import ConfigError, DeviceError

LAYERS, HOST = "layers", "host"
NAMES = (*SUITES, LAYERS, HOST)


def bench(
    suites: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}. All by default.", show_default=False)
    ] = None,
    json: JsonOption = False,
) -> None:
    """Time the benchmark suites on the GPU, beside PyTorch's kernels if it is installed."""
    names = list(
        dict.fromkeys(
            name.replace("_", "-") for given in suites or [] for name in given.lower().replace(",", " ").split()
        )
    )
    for name in names:
        if name not in NAMES:
            raise ConfigError(f"there is no suite {name!r}: choose among {', '.join(NAMES)}")
    device, has_peers = gpu(0).name, run.has_peers()
    if not has_peers and {LAYERS, HOST} & set(names):
        raise DeviceError(f"the {LAYERS} and {HOST} suites run on PyTorch tensors: install a CUDA build of PyTorch")
    names = names or list(NAMES if has_peers else SUITES)
    results: dict[str, list[run.Result]] = {name: [] for name in names if name != HOST}
    work = [(name, measure) for name in results for measure in _measurements(name, has_peers)]
    for name, measure in track(work, "Timing", console=progress_console, transient=True):
        results[name].append(measure())
    host = run.host_costs() if HOST in names else {}

    if json:
        suites_json = {name: {**_summary(found), "cases": list(map(asdict, found))} for name, found in results.items()}
        print_json({"device": device, "suites": suites_json, "host_microseconds": host})
    else:
        console.print(
            f"On {device}" + ("" if has_peers else ", without peers: install a CUDA build of PyTorch to compare")
        )
        for name, found in results.items():
            _print_suite(name, found)
        if host:
            print_table(("host time", "µs"), [(name, figure(cost)) for name, cost in host.items()])
    if not all(result.right for found in results.values() for result in found):
        raise typer.Exit(1)


def _measurements(name: str, has_peers: bool) -> list[Callable[[], run.Result]]:
    if name == LAYERS:
        from gemmery.cli.benchmark import layers

        return [layers.gated_mlp, layers.experts]
    measure = partial(run.beside_peers, sustained=name == "large") if has_peers else run.alone
    return [partial(measure, workload) for workload in SUITES[name]]


def _summary(results: list[run.Result]) -> dict[str, Any]:
    """A suite with a wrong result has no mean."""
    ratios = [result.ratio for result in results if result.right and result.ratio]
    complete = len(ratios) == len(results)
    return {"mean": statistics.geometric_mean(ratios) if complete else None, "worst": min(ratios) if complete else None}


def _print_suite(name: str, results: list[run.Result]) -> None:
    rows = [
        (
            result.case,
            figure(result.microseconds),
            figure(result.tflops),
            ", ".join(f"{peer} {figure(time)}" for peer, time in result.peers.items()),
            *(figure(ratio, 3) for ratio in (result.ratio, result.control, result.sustained_ratio)),
            "pass" if result.right else f"WRONG ({result.error:.1e})",
        )
        for result in results
    ]
    print_table((name, "µs", "TFLOP/s", "peers, µs", "ratio", "control", "sustained", "verdict"), rows)
    summary = _summary(results)
    if summary["mean"]:
        console.print(f"{name}: mean {summary['mean']:.3f}, worst {summary['worst']:.3f}\n")
