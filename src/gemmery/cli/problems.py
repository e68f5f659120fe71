"""Shapes, layouts and configurations as people type them on the command line."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from gemmery.errors import ConfigError, ShapeError
from gemmery.kernels.config import Config
from gemmery.problem.problem import MAX_EXTENT

Command = Callable[..., None]
Decorator = Callable[[Command], Command]
LAYOUTS = ("nn", "nt", "tn", "tt")

ShapesArgument = Annotated[list[str], typer.Argument(help="One or more of MxNxK.", show_default=False)]
LayoutOption = Annotated[str, typer.Option(help="Of A, then B: n is column-major and t row-major.")]
LayoutsOption = Annotated[str, typer.Option(help="Of A, then B (n is column-major and t row-major), or all.")]


class Size(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k


def numbers_in(text: str) -> list[int] | None:
    parts = re.split(r"\s*[x×*,]\s*|\s+", text.strip().strip("()[]").strip().lower())
    return [int(part) for part in parts] if all(re.fullmatch(r"\d{1,18}", part) for part in parts) else None


def _shapes(words: list[str], length: int, wanted: str) -> list[list[int]]:
    """Each word is a shape, unless a shell has split one at its spaces."""
    shapes = [numbers_in(word) or [] for word in words]
    if wrong := [word for word, shape in zip(words, shapes, strict=True) if len(shape) != length]:
        shapes = [numbers_in(" ".join(words)) or []]
        if len(shapes[0]) != length:
            raise ShapeError(f"{wanted}, not {wrong[0]!r}")
    if max(map(max, shapes)) > MAX_EXTENT:
        raise ShapeError(f"M, N and K may be {MAX_EXTENT:,} at most")
    return shapes


def parse_sizes(words: list[str]) -> list[Size]:
    return [
        Size(*shape) for shape in _shapes(words, 3, "a shape is three whole numbers, MxNxK, such as 4096x4096x4096")
    ]


def parse_weights(words: list[str]) -> list[list[int]]:
    return _shapes(words, 2, "a weight's shape is two whole numbers, NxK, such as 6144x4096 (M goes in --rows)")


def parse_rows(text: str) -> Iterator[int]:
    """Numbers and inclusive ranges. Lazy, so that a huge range costs nothing to refuse."""
    joined = re.sub(r"\s*(?:\.{2,3}=?|[-–—…:]|to)\s*", "-", text.strip().strip("[]").lower())
    if re.search(r"\d,0\d|-\d{1,3},\d{3}$", joined):
        raise ShapeError(
            f"--rows {text!r} is ambiguous: leave out commas between thousands, and put a space after others"
        )
    ranges = []
    for part in re.split(r"[,\s]+", joined.strip(", ")):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.replace("_", ""))
        if not match:
            raise ShapeError(f"--rows takes whole numbers and ranges, such as 1-8192 or 1,2,4,8-64, not {text!r}")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ShapeError(f"the range {part} in --rows runs backwards: write {last}-{first}")
        ranges.append(range(first, last + 1))
    return itertools.chain(*ranges)


def parse_layouts(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(LAYOUTS)
    if not names or not set(names) <= set(LAYOUTS):
        raise ConfigError(f"the layout must be all, or among {', '.join(LAYOUTS)}, not {text!r}")
    return names


_CONFIG_OPTIONS: dict[str, tuple[type, str]] = {
    "mainloop": (str, "wgmma, mma, simt, mixed or streaming."),
    "tile": (str, "One block's MxNxK."),
    "warps": (str, "Math warps along MxNxK."),
    "instruction": (str, "The instruction's MxNxK."),
    "stages": (int, "K steps held in shared memory."),
    "cluster": (str, "Blocks along MxN."),
    "pingpong": (bool, "Two warpgroups take tiles in turn."),
    "accumulator": (str, "The type of the accumulators."),
    "band": (int, "The height of a band of tiles."),
    "prefetch": (int, "K steps of B to ask for early."),
    "split_k": (str, "A count, or stream."),
    "combiner": (str, "Where the parts of K are added: workspace or cluster."),
    "scheduler": (str, "device or host, for a group."),
    "sort_by_k": (bool, "Visit a group by descending K."),
}


def _config_value(name: str, given: Any) -> Any:
    numbers = numbers_in(given) if isinstance(given, str) else None
    return given if numbers is None else numbers[0] if name == "split_k" and len(numbers) == 1 else tuple(numbers)


def _config_of(**given: Any) -> Config | None:
    config = Config(**{name: _config_value(name, value) for name, value in given.items()})
    return config if config.given() else None


def with_options(name: str, options: Sequence[inspect.Parameter], build: Callable[..., Any]) -> Decorator:
    """Turns a command's parameter `name` into several options, from which `build` makes its value."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != name]
        parameters = [*own, *(option.replace(kind=option.KEYWORD_ONLY) for option in options)]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            value = build(**{option.name: given.pop(option.name) for option in options})
            command(**given, **{name: value})

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


with_config_options = with_options(
    "config",
    [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text, rich_help_panel="Config")],
        )
        for name, (kind, text) in _CONFIG_OPTIONS.items()
    ],
    _config_of,
)


def config_summary(config: Config) -> str:
    assert config.tile and config.warps
    words = [f"{config.mainloop} {Size(*config.tile)}"]
    words += [f"warps {Size(*config.warps)}"] * (config.cluster is None)  # With clusters, the tile tells.
    words += [f"cluster {config.cluster[0]}x{config.cluster[1]}"] if config.cluster and config.cluster != (1, 1) else []
    words += ["pingpong"] * bool(config.pingpong) + [f"split {config.split_k}"] * (config.split_k != 1)
    words += ["in a cluster"] * (config.combiner == "cluster")
    return ", ".join(words)
