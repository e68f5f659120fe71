"""The arrays of the routine that quantises the results of an element-wise program, and of the one that tiles groups.

Each input has a role. The program's inputs are the matrices, each of which its scales may follow, and the columns. An
index picks the rows of all of them. With spans, the rows lie in groups, and those past the last group count as zeros.

A target holds some of the program's results one after another, each padded with zeros to whole blocks:

    ROWS      codes (rows, columns), and scales (blocks of columns, rows)
    COLUMNS   codes (columns, rows with each group padded), and scales (blocks of rows, columns)
    SUMS      the sum of each block of columns, as (blocks of columns, rows)

In COLUMNS, what lies past the last group's padded end is undefined.
"""

from __future__ import annotations

from typing import Any

from gemmery.problem.problem import SCALE_BLOCK
from gemmery.problem.products.base import Shape

MATRIX, SCALES, COLUMN, INDEX, SPANS = "matrix", "scales", "column", "index", "spans"
ROWS, COLUMNS, SUMS = "rows", "columns", "sums"

Target = tuple[str, tuple[int, ...]]
"""A way, and the numbers of its results."""


def blocks_of(extent: Any) -> Any:
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK


def tiled_shapes(ends: Shape, rows: Shape) -> list[Shape]:
    """Each group may end in a partial tile, and so may the rows past the last."""
    return [(rows[0] // SCALE_BLOCK + ends[0] + 1, 4), ends]


def quantized_shapes(*given: Any) -> list[Shape]:
    *inputs, roles, targets = given
    named = dict(zip(roles, inputs, strict=True))
    rows, across = named.get(INDEX, inputs[0])[0], blocks_of(inputs[0][1])
    down, shapes = named[SPANS][0] if SPANS in named else blocks_of(rows), list[Shape]()
    for way, results in targets:
        blocks = len(results) * across
        if way == COLUMNS:
            shapes += [(blocks * SCALE_BLOCK, down * SCALE_BLOCK), (down, blocks * SCALE_BLOCK)]
        else:
            shapes += [(rows, blocks * SCALE_BLOCK)] * (way == ROWS) + [(blocks, rows)]
    return shapes
