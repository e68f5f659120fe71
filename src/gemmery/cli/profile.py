"""`gemmery profile`."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import gemmery as gm
from gemmery.api.tuning import on_gpu
from gemmery.cli import problems
from gemmery.cli.checking import is_right
from gemmery.cli.description import Description, empty, with_description
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table, progress_console
from gemmery.cli.problems import Size
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.cuda.tuner import microseconds_of
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.stand_ins import fill


@problems.with_config_options
@with_description
def profile(
    shapes: problems.ShapesArgument,
    description: Description,
    layout: problems.LayoutsOption = "tn",
    device: Annotated[
        str, typer.Option(help="cuda, cpu or emulator. auto takes the GPU if there is one, else the CPU.")
    ] = "auto",
    arch: Annotated[str | None, typer.Option(help="What the emulator stands for, such as sm_80.")] = None,
    verify: Annotated[bool, typer.Option(help="Check the result on small integers, where it must be exact.")] = True,
    time: Annotated[bool, typer.Option(help="Time it on normal random data.")] = True,
    json: JsonOption = False,
    config: gm.Config | None = None,
) -> None:
    """Verify and time products. The exit status is 0 only if every one ran and passed."""
    sizes, layouts = problems.parse_sizes(shapes), problems.parse_layouts(layout)
    device, where = _device(device.strip().lower(), arch)
    rows = []
    with gm.device(device, arch=arch):
        for members, order in description.problems(sizes, layouts):
            row: dict[str, Any] = {"problem": " ".join(map(str, members)), "layout": order}
            row["dtype"] = description.types[0].name
            row |= dict.fromkeys(("kernel", "config", "microseconds", "tflops", "gigabytes_per_second", "error"))
            try:
                row |= _run(description, members, order, config, verify, device if time else None)
            except (gm.GemmError, MemoryError) as error:
                row |= {
                    "verdict": "error",
                    "error": "out of host memory: " * isinstance(error, MemoryError) + str(error),
                }
                progress_console.print(f"error: {row['problem']} {order}: {row['error']}", soft_wrap=True)
            rows.append(row)
    if json:
        print_json({"device": where, "problems": rows})
    else:
        console.print(f"{description} on {where}", soft_wrap=True)
        print_table(("problem", "layout", "kernel", "µs", "TFLOP/s", "GB/s", "verdict"), _cells(rows))
    if any(row["verdict"] in ("error", "FAIL") for row in rows):
        raise typer.Exit(1)


def _device(name: str, arch: str | None) -> tuple[str, str]:
    """The device, and how to describe it."""
    if name == "auto":
        try:
            return _device("emulator" if arch else "cuda", arch)
        except gm.DeviceError as error:
            return "cpu", f"the CPU, because {error}"
    if name == "cuda":
        return name, gpu(0).name
    if name == "cpu":
        return name, "the CPU"
    if name == "emulator":
        return name, f"the emulator, as {arch or 'sm_90'} (not timed)"
    raise gm.DeviceError(
        f"--device must be auto, cuda, cpu or emulator, not {name!r} (CUDA_VISIBLE_DEVICES chooses among GPUs)"
    )


def _run(
    description: Description,
    sizes: list[Size],
    layout: str,
    config: gm.Config | None,
    verify: bool,
    timed_on: str | None,
) -> dict[str, Any]:
    arguments = description.arguments(sizes, layout, config, empty)
    plan = gm.plan(arguments.product, *arguments.operands, **arguments.keywords)
    call, job = arguments.call(), arguments.job()
    addresses = [array.ctypes.data for array in call.inputs]
    fill(job, addresses, exact=True)
    result = arguments.run()
    no_kernel = "none" if host_backend.get().target else "NumPy's BLAS"
    row: dict[str, Any] = {
        "kernel": problems.config_summary(plan.config) if plan.config else no_kernel,
        "config": plan.config and plan.config.given(),
        "verdict": "unverified",
    }
    if verify:
        with gm.device("cpu"):
            row["verdict"] = "pass" if is_right(description, arguments, result) else "FAIL"
    if timed_on in ("cuda", "cpu") and all(map(all, sizes)):
        if timed_on == "cuda":
            microseconds = microseconds_of(*on_gpu(call), call.config, call.numbers)
        else:
            fill(job, addresses, exact=False)
            microseconds = 1e6 * statistics.median(timeit.repeat(arguments.run, number=1, repeat=3))
        inputs = dict(zip(addresses, call.inputs, strict=True))  # A matrix and its transpose count once.
        outputs = sum(view.extent()[1] for view in job.views()[-job.outputs :])
        row |= {
            "microseconds": microseconds,
            "tflops": description.flops(sizes) / microseconds / 1e6,
            "gigabytes_per_second": (sum(array.nbytes for array in inputs.values()) + outputs) / microseconds / 1e3,
        }
    return row


def _cells(rows: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    for row in rows:
        figures = figure(row["microseconds"]), figure(row["tflops"], 2), figure(row["gigabytes_per_second"])
        yield row["problem"], row["layout"], row["kernel"] or "-", *figures, row["verdict"]
