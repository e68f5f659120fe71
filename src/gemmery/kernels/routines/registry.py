"""The registry of routines."""

from importlib import import_module
from typing import Any

from gemmery.problem.routines import COLUMN_SUMS, COMBINE, GROUP_TILES, MAP_QUANTIZE, ROUTE, ROW_DOTS, SOFTMAX_GRADIENT

_MODULES = {
    COLUMN_SUMS: "column_sums",
    ROUTE: "route",
    COMBINE: "combine",
    ROW_DOTS: "row_dots",
    SOFTMAX_GRADIENT: "softmax_gradient",
    GROUP_TILES: "group_tiles",
    MAP_QUANTIZE: "map_quantize",
}


def forms_of(name: str) -> Any:
    """A module with `emit(launches, routine)` and `on_host(*inputs, *outputs)`, which is loaded at its first use.

    One that runs a program has `types_of(routine)` too, and `on_host` first takes the routine and an evaluator.
    """
    return import_module(f"{__package__}.{_MODULES[name]}")
