"""`gemmery tune`."""

from __future__ import annotations

from typing import Any

import numpy as np

import gemmery as gm
from gemmery.api.tuning import tune_and_keep
from gemmery.cli import problems
from gemmery.cli.output import JsonOption, console, figure, print_json, print_table
from gemmery.problem.dtypes import OPERAND_TYPES, dtype_of
from gemmery.selection.store import store_directory


def tune(
    shapes: problems.ShapesArgument,
    dtype: problems.DTypeOption = "bf16",
    out_dtype: problems.OutDTypeOption = None,
    layout: problems.LayoutsOption = "tn",
    precision: problems.PrecisionOption = None,
    batch: problems.BatchOption = 1,
    json: JsonOption = False,
) -> None:
    """Find the fastest kernel for each product on this GPU, and use it from now on."""
    sizes, layouts = problems.parse_sizes(shapes), problems.parse_layouts(layout)
    element, stack = dtype_of(dtype, "--dtype", OPERAND_TYPES), (batch,) * (batch > 1)

    def matrix(rows: int, columns: int, order: str) -> Any:
        try:
            array = np.empty((*stack, rows, columns) if order == "t" else (*stack, columns, rows), element.numpy)
        except (MemoryError, ValueError) as error:
            raise gm.ShapeError(f"a matrix of {rows:,} by {columns:,} is too large: {error}") from error
        return array if order == "t" else array.mT

    outcomes = {}
    with gm.device("cuda"):
        for size in sizes:
            for order in layouts:
                operands = matrix(size.m, size.k, order[0]), matrix(size.k, size.n, order[1])
                keywords = {"out_dtype": out_dtype, "precision": precision}
                outcomes[str(size), order] = tune_and_keep(gm.matmul, operands, keywords)
    if json:
        found = [
            {
                "problem": size,
                "layout": order,
                **it._asdict(),
                "config": it.config.given(),
                "default": it.default.given(),
            }
            for (size, order), it in outcomes.items()
        ]
        print_json({"directory": str(store_directory()), "problems": found})
        return
    rows = [
        (*problem, problems.config_summary(it.config), figure(it.microseconds), figure(it.default_microseconds))
        for problem, it in outcomes.items()
    ]
    print_table(("problem", "layout", "fastest kernel", "µs", "default, µs"), rows)
    console.print(f"Kept in {store_directory()}", soft_wrap=True)
