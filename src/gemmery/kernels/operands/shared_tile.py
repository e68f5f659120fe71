"""An operand's tile in shared memory, and how threads fill it. copy.cuh reads both."""

from __future__ import annotations

import math
from typing import NamedTuple

from gemmery.kernels.operands.loads import Load
from gemmery.problem.arithmetic import ceil_div, lowest_bit
from gemmery.problem.dtypes import DType
from gemmery.problem.view import WIDEST_ACCESS

BANK_ROW = 128
"""Bytes: 32 banks of 4."""


class SharedTile(NamedTuple):
    """`parts` matrices of `extent` by `depth`, side by side along M or N, stored as chunks of lines."""

    element: DType
    k_major: bool
    extent: int
    depth: int
    parts: int = 1
    line_bytes: int = BANK_ROW
    padding: int = 0
    swizzle_unit: int = WIDEST_ACCESS

    @staticmethod
    def swizzled(
        element: DType, k_major: bool, extent: int, depth: int, parts: int = 1, unit: int = WIDEST_ACCESS
    ) -> SharedTile:
        """With the longest lines that waste no memory."""
        line_bytes = min(BANK_ROW, lowest_bit((depth if k_major else extent) * element.size))
        return SharedTile(element, k_major, extent, depth, parts, line_bytes, 0, unit)

    @staticmethod
    def padded(
        element: DType, k_major: bool, extent: int, depth: int, parts: int = 1, unit: int = WIDEST_ACCESS
    ) -> SharedTile:
        """With whole lines, each shifted by one unit against the one before."""
        line_bytes = (depth if k_major else extent * parts) * element.size
        return SharedTile(element, k_major, extent, depth, parts, line_bytes, unit)

    @property
    def line(self) -> int:
        return self.line_bytes // self.element.size

    @property
    def lines(self) -> int:
        return self.extent * self.parts if self.k_major else self.depth

    @property
    def pitch(self) -> int:
        return self.line_bytes + self.padding

    @property
    def swizzle_period(self) -> int:
        return 1 if self.padding else max(1, self.line_bytes // self.swizzle_unit)

    @property
    def bytes(self) -> int:
        return ceil_div(self.depth if self.k_major else self.extent * self.parts, self.line) * self.lines * self.pitch


class ThreadCopy(NamedTuple):
    vector: int
    lanes: int
    """The threads that stand side by side along the source's contiguous axis."""
    asynchronous: bool
    rounds_to_tf32: bool

    @staticmethod
    def of(load: Load, tile: SharedTile, arch: int, rounds_to_tf32: bool = False, scatter: int = 8) -> ThreadCopy:
        inner = tile.depth if load.k_major else tile.extent
        if load.k_major == tile.k_major:
            vector, lanes = math.gcd(load.vector, inner, WIDEST_ACCESS // tile.element.size), 32
        else:
            # Elements are scattered one by one. Eight words along and four lines down touch each bank once.
            vector, lanes = math.gcd(load.vector, inner, max(1, 4 // load.source.size)), scatter
        if load.gathers_k:  # Each line costs a thread an index, so it takes few lines and more of each.
            lanes = min(lanes, max(8, BANK_ROW // (vector * load.source.size)))
        verbatim = load.source is tile.element and load.function is None and not rounds_to_tf32
        asynchronous = (
            arch >= 80 and verbatim and vector * load.source.size >= 4 and (load.k_major == tile.k_major or vector == 1)
        )
        return ThreadCopy(vector, math.gcd(inner // vector, lanes), asynchronous, rounds_to_tf32)
