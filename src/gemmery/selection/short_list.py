"""Finds the few kernels that serve every M of one N and K, so that a server has few to compile."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from gemmery.kernels.cost import Shape
from gemmery.selection.approaches import Outline
from gemmery.selection.estimate import FITTED_MEMORY_SPEED, table_of

LENGTH = 11
"""With the reduction, a server compiles twelve kernels at most."""
_SAMPLES_ABOVE = {16: 2, 32: 2, 64: 2, 128: 2, 256: 6, 512: 6, 1024: 8, 2048: 8, 4096: 8, 8192: 4}
"""In each octave of M. They are closest at one to a few waves of tiles, where the best tile changes most often."""
SAMPLES = {low: 3.5 for low in _SAMPLES_ABOVE} | {
    math.ceil(low * 2 ** ((index + 0.5) / count)): 3 / count
    for low, count in _SAMPLES_ABOVE.items()
    for index in range(count)
}
"""The short list is the one that loses least at these M, by these weights. Half goes to powers of two."""
SHORT_ROWS = {1: 8.0, 3: 3.0, 8: 12.0}
"""With their weights. Each stands for the M up to it, and counts only where some tile is that short."""
TALL_ROWS, TALL_WEIGHT, TALL_ELEMENTS = [1 << bits for bits in range(15, 23)], 2.0, 1 << 25
"""These count where N and K are so small that A and the result stay within so many elements."""
AVERSION = 60
"""One large loss counts for more than several small ones."""


@lru_cache(maxsize=4096)
def short_list(outlines: tuple[Outline, ...], n: int, k: int) -> list[list[int]]:
    """For each approach, the indices of its listed kernels. It adds, one at a time, the kernel that gains most.

    Cards that differ only in their memory share one list.
    """
    shortest = min((each.candidates.features.m.min() for each in outlines if not each.swapped), default=np.inf)
    samples = SAMPLES | {m: weight for m, weight in SHORT_ROWS.items() if shortest <= m}
    samples |= {m: TALL_WEIGHT for m in TALL_ROWS if m * (n + k) <= TALL_ELEMENTS}
    rows, one = np.array(list(samples), float).reshape(1, 1, -1, 1), np.ones((1, 1, 1, 1))
    kernels, tables = [], []
    for number, outline in enumerate(outlines):
        down, across = (n * one, rows) if outline.swapped else (rows, n * one)
        table = table_of(outline, Shape(down, across, k * one, one), memory_speed=FITTED_MEMORY_SPEED)
        tables.append(table.cycles.min(axis=1))
        kernels += [(number, index) for index in range(len(tables[-1]))]
    losses = np.log(np.minimum(np.concatenate(tables), 1e30))
    losses -= losses.min(axis=0)
    losses += AVERSION * losses**2
    picked, weights = list[int](), np.array(list(samples.values()))
    for _ in range(3 * LENGTH):  # Later rounds reconsider the earlier picks in turn.
        picked = picked[1 - LENGTH :]
        picked.append(int((np.minimum(losses, losses[picked].min(axis=0, initial=np.inf)) @ weights).argmin()))
    listed = [kernels[each] for each in dict.fromkeys(picked)]
    return [[index for owner, index in listed if owner == number] for number in range(len(outlines))]
