"""Problems and configurations as people type them on the command line."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from gemmery.errors import ConfigError, ShapeError
from gemmery.planning.config import Config
from gemmery.plans import Plan
from gemmery.problem.problem import MAX_EXTENT

LAYOUTS = ("nn", "nt", "tn", "tt")

DTypeOption = Annotated[str, typer.Option(help="The type of A and B, such as f64, f32, f16, bf16, e4m3 or int8.")]
OutDTypeOption = Annotated[str | None, typer.Option(help="The type of the result.")]
LayoutOption = Annotated[str, typer.Option(help="Of A, then B: n is column-major and t row-major.")]
PrecisionOption = Annotated[str | None, typer.Option(help="tf32, bf16x6 or fast_accumulate.")]
BatchOption = Annotated[int, typer.Option(min=1, help="How many matrices.")]


class Size(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    @property
    def flops(self) -> float:
        return 2.0 * self.m * self.n * self.k


def _numbers(text: str) -> list[int] | None:
    parts = re.split(r"\s*[x×*,]\s*|\s+", text.strip().strip("()[]").strip().lower())
    return [int(part) for part in parts] if all(re.fullmatch(r"\d{1,18}", part) for part in parts) else None


def parse_sizes(words: list[str]) -> list[Size]:
    """Each word is a shape, unless a shell has split one at its spaces."""
    shapes = [_numbers(word) for word in words]
    if not all(shape and len(shape) == 3 for shape in shapes):
        joined = _numbers(" ".join(words))
        if not joined or len(joined) != 3:
            wrong = next(word for word, shape in zip(words, shapes, strict=True) if not shape or len(shape) != 3)
            raise ShapeError(f"a shape is three whole numbers, MxNxK, such as 4096x4096x4096, not {wrong!r}")
        shapes = [joined]
    sizes = [Size(*shape) for shape in shapes if shape]
    if max(map(max, sizes)) > MAX_EXTENT:
        raise ShapeError(f"M, N and K may be {MAX_EXTENT:,} at most")
    return sizes


def parse_layouts(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    if names == ["all"]:
        return list(LAYOUTS)
    if not names or not set(names) <= set(LAYOUTS):
        raise ConfigError(f"the layout must be all, or among {', '.join(LAYOUTS)}, not {text!r}")
    return names


_CONFIG_OPTIONS: dict[str, tuple[type, str]] = {
    "mainloop": (str, "wgmma, mma or simt."),
    "tile": (str, "One block's MxNxK."),
    "warps": (str, "Math warps along MxNxK."),
    "instruction": (str, "The instruction's MxNxK."),
    "stages": (int, "K steps held in shared memory."),
    "cluster": (str, "Blocks along MxN."),
    "pingpong": (bool, "Two warpgroups take tiles in turn."),
    "accumulator": (str, "The type of the sums."),
    "band": (int, "The height of a band of tiles."),
    "split_k": (str, "A count, or stream."),
    "scheduler": (str, "device or host, for a group."),
    "sort_by_k": (bool, "Visit a group by descending K."),
}


def _config_value(name: str, given: Any) -> Any:
    numbers = _numbers(given) if isinstance(given, str) else None
    return given if numbers is None else numbers[0] if name == "split_k" and len(numbers) == 1 else tuple(numbers)


def with_config_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turns a command's `config` parameter into an option for each of Config's fields."""
    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "config"]
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text, rich_help_panel="Config")],
        )
        for name, (kind, text) in _CONFIG_OPTIONS.items()
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        config = Config(**{name: _config_value(name, given.pop(name)) for name in _CONFIG_OPTIONS})
        command(**given, config=config if config.given() else None)

    run.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *options)}
    return run


def config_summary(config: Config) -> str:
    assert config.tile and config.warps
    words = [f"{config.mainloop} {Size(*config.tile)}"]
    words += [f"warps {Size(*config.warps)}"] * (config.mainloop != "wgmma")
    words += [f"cluster {config.cluster[0]}x{config.cluster[1]}"] if config.cluster and config.cluster != (1, 1) else []
    words += ["pingpong"] * bool(config.pingpong) + [f"split {config.split_k}"] * (config.split_k != 1)
    return ", ".join(words)


def kernel_summary(plan: Plan) -> str:
    return config_summary(plan.config) if plan.config else "none" if plan.schedule else "NumPy's BLAS"
