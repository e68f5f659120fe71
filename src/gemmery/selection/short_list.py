"""Finds the few kernels that serve every M of one N and K, so that a server has few to compile."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from gemmery.kernels.cost import Shape
from gemmery.selection.approaches import Outline
from gemmery.selection.estimate import FITTED_MEMORY_SPEED, table_of

LENGTH = 11
"""With the reduction, a server compiles twelve kernels at most."""
_OCTAVES = 2 ** np.arange(4, 14)
SAMPLE_ROWS = np.concatenate([[8], _OCTAVES, *(np.ceil(_OCTAVES[:-1] * factor) for factor in (1.15, 1.45, 1.75))])
SAMPLE_WEIGHTS = np.where(SAMPLE_ROWS == 8, 12.0, np.where(np.isin(SAMPLE_ROWS, _OCTAVES), 3.0, 1.0))
"""The short list is the one that loses least at these M. Half of all weight goes to powers of two.

The first stands for every M up to it, and counts only where some tile is that short.
"""
TALL_ROWS, TALL_ELEMENTS = 2 ** np.arange(15, 23), 1 << 25
"""Where N and K are so small that A and the result stay within so many elements, these M count too."""


@lru_cache(maxsize=4096)
def short_list(outlines: tuple[Outline, ...], n: int, k: int) -> list[list[int]]:
    """For each approach, the indices of its listed kernels. It adds, one at a time, the kernel that gains most.

    Cards that differ only in their memory share one list.
    """
    first = outlines[0]
    skipped = int(first.swapped or first.candidates.features.m.min() > SAMPLE_ROWS[0])
    tall = TALL_ROWS[TALL_ROWS * (n + k) <= TALL_ELEMENTS]
    rows, one = np.append(SAMPLE_ROWS[skipped:], tall).reshape(1, 1, -1, 1), np.ones((1, 1, 1, 1))
    kernels, tables = [], []
    for number, outline in enumerate(outlines):
        down, across = (n * one, rows) if outline.swapped else (rows, n * one)
        table = table_of(outline, Shape(down, across, k * one, one), memory_speed=FITTED_MEMORY_SPEED)
        tables.append(table.cycles.min(axis=1))
        kernels += [(number, index) for index in range(len(tables[-1]))]
    losses = np.log(np.minimum(np.concatenate(tables), 1e30))
    picked, weights = list[int](), np.append(SAMPLE_WEIGHTS[skipped:], [2.0] * len(tall))
    for _ in range(3 * LENGTH):  # Later rounds reconsider the earlier picks in turn.
        picked = picked[1 - LENGTH :]
        picked.append(int((np.minimum(losses, losses[picked].min(axis=0, initial=np.inf)) @ weights).argmin()))
    listed = [kernels[each] for each in dict.fromkeys(picked)]
    return [[index for owner, index in listed if owner == number] for number in range(len(outlines))]
