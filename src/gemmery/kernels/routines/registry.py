"""The registry of routines."""

from collections.abc import Callable
from typing import NamedTuple

from gemmery.kernels.launch import LaunchList
from gemmery.kernels.routines import column_sums, combine, route
from gemmery.problem.routines import COLUMN_SUMS, COMBINE, ROUTE, Routine


class Forms(NamedTuple):
    emit: Callable[[LaunchList, Routine], None]
    numpy: Callable[..., None]
    """Takes the inputs, and then the outputs."""


ROUTINES = {
    COLUMN_SUMS: Forms(column_sums.emit, column_sums.on_host),
    ROUTE: Forms(route.emit, route.on_host),
    COMBINE: Forms(combine.emit, combine.on_host),
}
