"""What the parts of a kernel share when they estimate their cost. selection/estimate.py puts their terms together.

Times are in cycles of a nominal clock. Every quantity is an array, and they broadcast along four axes: kernels, cuts
of K, sizes, and the shapes that share a launch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Terms = dict[str, Any]
"""Cycles, by their cause."""
Constants = SimpleNamespace
"""The fitted numbers of selection/constants.json, as `constants.part.name`."""


class Features(SimpleNamespace):
    """Kernels as columns of numbers, so that they can all be estimated at once."""

    @staticmethod
    def of(rows: Sequence[Mapping[str, float]]) -> Features:
        table = np.array([list(row.values()) for row in rows], np.float64).T.copy()
        return Features(**{name: column.reshape(-1, 1, 1, 1) for name, column in zip(rows[0], table, strict=True)})

    def of_kernels(self, indices: Sequence[int]) -> Features:
        chosen = np.asarray(indices)
        return Features(**{name: column[chosen] for name, column in vars(self).items()})


class Shape(NamedTuple):
    """So many `copies` of a matrix product."""

    m: Any
    n: Any
    k: Any
    copies: Any

    @staticmethod
    def of(sizes: Sequence[tuple[int, int, int, float]]) -> Shape:
        """Of the products that share a launch."""
        return Shape(*np.array(sizes, np.float64).T.reshape(4, 1, 1, 1, -1))


class Situation(NamedTuple):
    """What a scheduler makes of some shapes, as far as a mainloop's speed depends on it."""

    shape: Shape
    grid: tuple[Any, Any]
    """The clusters' tiles down and across one matrix."""
    loaded_rows: Any
    """The rows of A whose last tile is cut short when it is loaded."""
    items: Any
    """Of work, for all clusters together."""
    in_step: Any
    """How many clusters are at the same place along K at one time."""
    k_neighbours: Any
    """Whether all the blocks that share a part of K are neighbours."""
    alignments: tuple[Any, Any]
    """Of the distance between the lines of A and of B, in bytes, up to one cache line."""


class TileCost(NamedTuple):
    """A mainloop's estimate."""

    step: Any
    step_terms: Terms
    """What bounds a K step."""
    epilogue: Any
    tile: Any
    """A whole tile, among others."""
    tail: Any
    """What the last tile takes beyond that."""


def soft_max(norm: float, *costs: Any) -> Any:
    """Of costs that partly hide behind each other. A norm of 1 would add them, and infinity take the largest."""
    first, *rest = sorted(costs, key=np.size)  # Small arrays first, for speed.
    return sum((cost**norm for cost in rest), first**norm) ** (1 / norm)


def total(costs: Any) -> Any:
    """Over the shapes that share a launch."""
    return costs if costs.shape[-1] == 1 else costs.sum(axis=-1, keepdims=True)
