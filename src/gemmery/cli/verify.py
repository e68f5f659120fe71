"""`gemmery verify`."""

from __future__ import annotations

import math
import time
from typing import Annotated

import typer

from gemmery.cli.fuzz.campaign import Outcome, families_for, run_recipes, share_out
from gemmery.cli.fuzz.families.registry import FAMILIES, named
from gemmery.cli.fuzz.machine import Device
from gemmery.cli.output import JsonOption, print_json, progress_bar
from gemmery.errors import ConfigError, DeviceError
from gemmery.kernels.config import MAINLOOP_NAMES, Config
from gemmery.runtime.cuda import compiler
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.emulator import compiler as host_compiler

MAX_CASES, MAX_KERNELS = 10**9, 10**5
USUAL_JOBS = 16
"""At most, by default. Each has a context of its own in the GPU's memory."""
PRINTED_CALLS = 10


def verify(
    cases: Annotated[int, typer.Option(min=1, max=MAX_CASES, help="How many random calls to check.")] = 2000,
    seed: Annotated[int, typer.Option(help="The same seed and options give the same cases.")] = 0,
    kernels: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_KERNELS, help="How many kernels share the cases. By default 300 for 20,000."),
    ] = None,
    family: Annotated[
        list[str] | None,
        typer.Option(help=f"Check only these, repeated or with commas between them: {', '.join(FAMILIES)}."),
    ] = None,
    mainloop: Annotated[str | None, typer.Option(help=f"Check only one of {', '.join(MAINLOOP_NAMES)}.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cuda, emulator or cpu. The default is cuda, or with --arch the emulator.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="The GPU to plan for without one, such as sm_80.")] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=256, help=f"Processes. By default one for each core, up to {USUAL_JOBS}."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Check random products against NumPy. The exit status is 0 only if every one is right."""
    started, asked, mainloop = time.monotonic(), named(family or ()), Config(mainloop=mainloop).mainloop
    machine, where = _device(device, arch)
    families = families_for(asked, machine, mainloop)
    recipes = min(cases, kernels or max(len(families), round(300 * math.sqrt(cases / 20_000))))
    tasks = share_out(cases, recipes, seed, machine, families, mainloop)
    outcomes: list[Outcome] = []
    with progress_bar() as progress:
        bar = progress.add_task("Verifying", total=cases)
        for outcome in run_recipes(tasks, min(recipes, jobs or min(USUAL_JOBS, compiler.usable_cores()))):
            outcomes.append(outcome)
            progress.advance(bar, outcome.task.cases)
            if outcome.failure and not json:
                shown = sum(bool(each.failure) for each in outcomes) <= PRINTED_CALLS
                fault = outcome.failure.fault.replace("\n", "\n# ")
                print(f"# FAIL in {outcome.failure.family}: {fault}\n{outcome.failure.call * shown}", flush=True)

    failures = sorted(outcome.failure for outcome in outcomes if outcome.failure)
    products = {digest for outcome in outcomes for digest in outcome.products}
    helpers = {digest for outcome in outcomes for digest in outcome.helpers}
    by_family = {name: sum(each.cases for each in outcomes if each.task.draw.family == name) for name in families}
    ran, lost = sum(by_family.values()), any(outcome.device_lost for outcome in outcomes)
    seconds = time.monotonic() - started
    if json:
        counts = {"cases": ran, "families": by_family, "kernels": len(products), "helper_kernels": len(helpers)}
        found = [failure._asdict() for failure in failures]
        print_json(
            {"device": where, "seed": seed, **counts, "seconds": seconds, "stopped_early": lost, "failures": found}
        )
    else:
        print(
            f"{ran:,} cases on {where}, seed {seed}: {f'{len(failures):,} FAILED' if failures else 'all passed'}\n"
            f"{', '.join(f'{name} {count:,}' for name, count in by_family.items() if count)}\n"
            f"{len(products):,} product kernels and {len(helpers):,} others, in {seconds:.0f} s"
            + "\nStopped early: a process cannot use its GPU after a kernel's fault"
            * lost
        )
    if failures or lost:
        raise typer.Exit(1)


def _device(name: str | None, arch: str | None) -> tuple[Device, str]:
    """The device, and how to describe it. Raises if it, or its compiler, is missing."""
    name = ("cuda" if arch is None else "emulator") if name is None else name.strip().lower()
    if name not in ("cuda", "emulator", "cpu"):
        raise DeviceError(f"--device must be cuda, emulator or cpu, not {name!r} (CUDA_VISIBLE_DEVICES chooses a GPU)")
    if name == "emulator":
        host_compiler.version()
    if name != "cuda":
        arch = f"sm_{Device(name, arch).target.arch}"
        return Device(name, arch), f"the emulator as {arch}" if name == "emulator" else f"NumPy, planned for {arch}"
    if arch is not None:
        raise ConfigError("--arch describes the emulator, and a GPU runs only its own kernels: leave one out")
    try:
        compiler.version()
        return Device(name), gpu(0).name
    except DeviceError as error:
        raise DeviceError(f"{error}. Without a GPU, use --device emulator") from error
