"""`gemmery accuracy`: the errors of emulated products and of cuBLAS, on data of growing spread."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

import gemmery as gm
from gemmery.cli.benchmark.run import has_peers
from gemmery.cli.output import JsonOption, console, print_json, print_table
from gemmery.cli.plot import check_can_plot, new_figure, save_figure
from gemmery.errors import DeviceError
from gemmery.problem.dtypes import C64, C128, F32, F64, DType, error_factor
from gemmery.runtime.cuda.driver import gpu

TYPES = F32, F64, C64, C128
SPREADS = (0.0, 0.5, 1.0, 2.0, 3.0, 4.0)
SAMPLE = 48
"""So many rows and so many columns of a result are compared with the reference."""
PEER, DEFAULT, EMULATED = "cuBLAS", "default", "emulated"
_COLOURS = {PEER: "#59636e", DEFAULT: "#d55e00", EMULATED: "#0072b2"}


class Row(NamedTuple):
    dtype: str
    spread: float
    bound: float
    worst: dict[str, float]
    """The largest error of an element, over its |A|·|B|."""
    norm: dict[str, float]
    """The norm of the error over that of the result."""
    ran_natively: bool
    """Whether the emulated result has the default's bits."""


def _matrix(random: np.random.Generator, size: int, dtype: DType, spread: float) -> Any:
    """Each part is (u - 1/2)·exp(spread·z), for a uniform u and a normal z."""
    shape = size, size * (1 + bool(dtype.part))
    parts = (random.random(shape) - 0.5) * np.exp(spread * random.standard_normal(shape, np.float32))
    return parts.astype((dtype.part or dtype).numpy).view(dtype.numpy)


def rows_of(size: int, device: str) -> Iterator[Row]:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    random, step = np.random.default_rng(0), max(1, size // SAMPLE)
    for dtype in TYPES:
        wide = np.clongdouble if dtype.part else np.longdouble
        for spread in SPREADS:
            a, b = (_matrix(random, size, dtype, spread) for _ in "ab")
            rows, columns = a[::step].astype(wide), np.asfortranarray(b[:, ::step], wide)
            exact, scale = rows @ columns, np.abs(rows) @ np.abs(columns)
            x, y = torch.from_numpy(a).to(device), torch.from_numpy(b).to(device)
            found = {PEER: x @ y, DEFAULT: gm.matmul(x, y), EMULATED: gm.matmul(x, y, precision=EMULATED)}
            errors = {name: np.abs(each[::step, ::step].cpu().numpy() - exact) for name, each in found.items()}
            worst = {name: float((error / scale).max()) for name, error in errors.items()}
            norm = {name: float(np.linalg.norm(error) / np.linalg.norm(exact)) for name, error in errors.items()}
            bound = error_factor(dtype, size)
            yield Row(dtype.name, spread, bound, worst, norm, torch.equal(found[DEFAULT], found[EMULATED]))


def draw(rows: list[Row], title: str, path: Path) -> None:
    figure = new_figure(9, 3)
    figure.suptitle(title)
    panels = figure.subplots(1, len(TYPES))
    for axes, dtype in zip(panels, TYPES, strict=True):
        own = [row for row in rows if row.dtype == dtype.name]
        for name, colour in _COLOURS.items():
            axes.semilogy([row.spread for row in own], [row.worst[name] for row in own], ".-", color=colour, label=name)
        axes.axhline(own[0].bound, color="black", linestyle="--", linewidth=1, label="bound")
        axes.set(title=dtype.name, xlabel="spread")
    panels[0].set_ylabel("worst error over |A|·|B|")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, path, 200)


def print_rows(rows: list[Row]) -> None:
    cells = [
        (
            row.dtype,
            f"{row.spread:g}",
            *(f"{errors[name]:.1e}" for errors in (row.worst, row.norm) for name in (PEER, EMULATED)),
            f"{row.bound:.1e}",
            "native" if row.ran_natively else EMULATED,
        )
        for row in rows
    ]
    print_table(("type", "spread", f"worst: {PEER}", "ours", f"norm: {PEER}", "ours", "bound", "ran"), cells)


def accuracy(
    size: Annotated[int, typer.Option(min=1, max=16384, help="M, N and K.")] = 4096,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the worst errors.")] = None,
    json: JsonOption = False,
) -> None:
    """Compare the errors of precision="emulated" with cuBLAS's, on data of growing spread."""
    if plot:
        check_can_plot(plot)
    device = gpu(0).name
    if not has_peers():
        raise DeviceError("accuracy needs a CUDA build of PyTorch: install one")
    if np.finfo(np.longdouble).nmant <= np.finfo(np.float64).nmant:
        raise DeviceError("accuracy needs a long double that is wider than float64, as on Linux")
    rows, title = list(rows_of(size, "cuda")), f"{size}x{size}x{size} on {device}"
    if json:
        print_json({"device": device, "size": size, "rows": [row._asdict() for row in rows]})
    else:
        console.print(title)
        print_rows(rows)
    if plot:
        draw(rows, title, plot)
    if any(row.worst[EMULATED] > row.bound for row in rows):
        raise typer.Exit(1)
