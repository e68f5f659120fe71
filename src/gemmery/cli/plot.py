"""Makes and saves figures, and draws a kernel's: which thread stores each element, and the order of the tiles."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from gemmery.errors import ConfigError
from gemmery.kernels.schedulers.order import tile_order
from gemmery.selection.choice import Choice

MAX_TILES = 512
"""Along each side. A larger grid shows its corner."""
MAX_LABELS = 600


def new_figure(width: float, height: float) -> Any:
    """In inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError("--plot needs Matplotlib: pip install matplotlib") from error
    return Figure(figsize=(width, height), layout="constrained")


def check_can_plot(path: Path) -> None:
    """Raises now what `new_figure` or `save_figure` would after a long wait."""
    formats = new_figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ConfigError(f"cannot write {path}: its name must end in one of .{', .'.join(formats)}")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no directory {path.parent}")


def save_figure(figure: Any, path: Path, dpi: int) -> None:
    try:
        figure.savefig(path, dpi=dpi)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from error


def plot_kernel(choice: Choice, path: Path) -> None:
    problem, band = choice.problem, choice.config.band or 1
    down, across = (min(side, MAX_TILES) for side in choice.spec.grid(problem.m, problem.n))
    numbers = np.zeros((down, across), int)
    numbers[tuple(zip(*tile_order(down, across, band), strict=True))] = np.arange(down * across)

    figure = new_figure(13, 5.5)
    left, right = figure.subplots(1, 2)
    figure.colorbar(
        left.imshow(choice.spec.store.owners(), cmap="turbo", interpolation="nearest"), label="thread", shrink=0.8
    )
    left.set(title="Thread map of one tile", xlabel="column", ylabel="row")
    figure.colorbar(right.imshow(numbers, cmap="summer", aspect="auto"), label="place in the order", shrink=0.8)
    right.set(title=f"Order of the clusters' tiles, in bands of {band}", xlabel="tile along N", ylabel="tile along M")
    if numbers.size <= MAX_LABELS:
        for (m, n), number in np.ndenumerate(numbers):
            right.text(n, m, str(number), ha="center", va="center", fontsize=6)
    save_figure(figure, path, 130)
