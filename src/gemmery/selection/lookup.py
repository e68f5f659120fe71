"""The fastest kernel for a size, from tables that are estimated once. A new M is a look-up.

Sizes are rounded up a little. Which tables exist never changes what they hold, so a choice does not
depend on earlier calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.cost import Shape
from gemmery.problem.arithmetic import round_up
from gemmery.problem.products.base import Product
from gemmery.selection.approaches import Outline
from gemmery.selection.estimate import table_of
from gemmery.selection.short_list import short_list

ROWS = 128
"""How many values of M are estimated together. Up to this M, each has its own entry."""
M_STEP, M_BITS = 8, 10
"""Beyond it, M is rounded to this multiple, on which every tile ends, or to so many leading bits."""
BITS = 6
"""The leading bits that are kept of a size which no table runs along."""


class Pick(NamedTuple):
    approach: int
    kernel: int
    parts_of_k: int
    cycles: float
    """Infinite where no kernel is allowed."""


Picks = NDArray[np.float64]
"""The fields of a Pick, in a row for each size."""


def _step(size: int, bits: int) -> int:
    return 1 << max(0, size.bit_length() - bits)


def _rounded(size: int) -> int:
    return round_up(size, _step(size, BITS))


def _has_rows(outline: Outline) -> bool:
    """Whether A is row-major, as a layer's input is. Otherwise M is no batch size, and needs no short list."""
    return outline.candidates.specs[0].operands[outline.swapped].k_major


def fastest(outlines: tuple[Outline, ...], product: Product, m: int, n: int, k: int, matrices: int) -> Pick:
    """The sizes are in the caller's orientation."""
    if product.cuts_rows or (matrices == 1 and not product.cuts_k and not _has_rows(outlines[0])):
        row = _of_all(outlines, product, _rounded(m), n, k, matrices)[0]
    elif product.cuts_k or matrices > 1:
        row = _of_all(outlines, product, m, n, _rounded(k), matrices)[0]
    else:
        step = 1 if m <= ROWS else max(M_STEP, _step(m, M_BITS))
        coarse, (block, index) = _step(k, 4), divmod((m - 1) // step, ROWS)  # The short list changes slowly with K.
        row = _of_listed(outlines, step, block, n, _rounded(k), k // coarse * coarse)[index]
    approach, kernel, parts_of_k, cycles = row.tolist()
    return Pick(int(approach), int(kernel), int(parts_of_k), cycles)


@lru_cache(maxsize=4096)
def _of_listed(outlines: tuple[Outline, ...], step: int, block: int, n: int, k: int, listed_for: int) -> Picks:
    rows, one = step * (block * ROWS + np.arange(1.0, ROWS + 1)).reshape(1, 1, -1, 1), np.ones((1, 1, 1, 1))

    def shape(outline: Outline) -> Shape:
        down, across = (n * one, rows) if outline.swapped else (rows, n * one)
        return Shape(down, across, k * one, one)

    return _picks(outlines, short_list(outlines, n, listed_for), shape)


@lru_cache(maxsize=16384)
def _of_all(outlines: tuple[Outline, ...], product: Product, m: int, n: int, k: int, matrices: int) -> Picks:
    def shape(outline: Outline) -> Shape:
        return Shape.of(product.typical_sizes(*((n, m) if outline.swapped else (m, n)), k, matrices))

    return _picks(outlines, [range(len(each.candidates.specs)) for each in outlines], shape)


def _picks(outlines: Sequence[Outline], listed: Sequence[Sequence[int]], shape: Callable[[Outline], Shape]) -> Picks:
    """Of equal estimates, the first wins."""
    found = []
    for number, (outline, kernels) in enumerate(zip(outlines, listed, strict=True)):
        if kernels:
            table = table_of(outline, shape(outline), kernels)
            _, cuts, sizes = table.cycles.shape
            kernel, cut = np.divmod(table.cycles.reshape(-1, sizes).argmin(axis=0), cuts)
            at = kernel, cut, np.arange(sizes)
            parts = np.broadcast_to(table.parts_of_k, table.cycles.shape)[at]
            found.append(np.column_stack([[number] * sizes, np.array(kernels)[kernel], parts, table.cycles[at]]))
    rivals = np.stack(found)
    return np.asarray(rivals[rivals[..., -1].argmin(axis=0), np.arange(rivals.shape[1])])
