"""Cuts a batch of matrices into slabs of whole rows, so that no temporary is as large as a big weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gemmery.lowbit.array_ops import ArrayOps
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.problem import SCALE_BLOCK


class Slab(NamedTuple):
    """Several whole matrices of a flattened batch, or some rows of one. It starts at a multiple of SCALE_BLOCK."""

    matrices: slice
    top: int
    bottom: int

    @property
    def rows(self) -> int:
        return self.bottom - self.top

    def of(self, array: Any, grain: int = 1) -> Any:
        """Its part of a `stacked` array, each of whose rows serves `grain` rows. A single row serves them all."""
        rows = slice(None) if array.shape[1] == 1 else slice(self.top // grain, ceil_div(self.bottom, grain))
        return array[self.matrices, rows]


def slabs_of(ops: ArrayOps, shape: Sequence[int]) -> Iterator[Slab]:
    """In the order of memory. An empty array has none."""
    *batch, rows, columns = shape
    if 0 in shape:
        return
    height = max(1, ops.slab // (columns * SCALE_BLOCK)) * SCALE_BLOCK
    depth = max(1, ops.slab // (columns * rows)) if rows <= height else 1
    for first in range(0, math.prod(batch), depth):
        for top in range(0, rows, height):
            yield Slab(slice(first, first + depth), top, min(top + height, rows))


def stacked(ops: ArrayOps, array: Any, batch: Sequence[int]) -> Any:
    """Broadcast to the batch, which is then one axis. A scalar or a vector counts as a matrix of one row."""
    matrix = (1, 1, *array.shape)[-2:]
    return ops.xp.broadcast_to(array, (*batch, *matrix)).reshape((math.prod(batch), *matrix))


def in_groups(ops: ArrayOps, array: Any, group: int) -> Any:
    """(B, N, K) as (B, N, groups, a group's columns), padded with zeros."""
    width = min(group, array.shape[-1])
    groups = ceil_div(array.shape[-1], width)
    return ops.padded(array, -1, groups * width, 0).reshape((*array.shape[:-1], groups, width))


def from_groups(array: Any, columns: int) -> Any:
    return array.reshape((*array.shape[:2], -1))[..., :columns]
