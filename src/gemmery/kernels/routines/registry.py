"""The registry of routines."""

from importlib import import_module
from typing import Any

from gemmery.problem.routines import COLUMN_SUMS, COMBINE, ROUTE, ROW_DOTS, SOFTMAX_GRADIENT

_MODULES = {
    COLUMN_SUMS: "column_sums",
    ROUTE: "route",
    COMBINE: "combine",
    ROW_DOTS: "row_dots",
    SOFTMAX_GRADIENT: "softmax_gradient",
}


def forms_of(name: str) -> Any:
    """A module with `emit(launches, routine)` and `on_host(*inputs, *outputs)`, which is loaded at its first use."""
    return import_module(f"{__package__}.{_MODULES[name]}")
