"""Spreads an output tile over a block's threads, so that stores are coalesced and cheap to address.

The rules and the names are those of CUTLASS's output tile thread map. Rows come in groups, and
groups in clusters. `shape` is what the block stores in one step, and `count` is the number of steps
along each of those levels. Warps are dealt out to clusters, then to groups, then to rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gemmery.errors import ConfigError
from gemmery.problem.arithmetic import whole_number

WARP = 32
ROW_ACCESS_BYTES = 256
"""A warp's access to one row aims at this width."""


class TileShape(NamedTuple):
    column: int
    row: int
    group: int
    cluster: int
    tile: int


@dataclass(frozen=True, kw_only=True)
class ThreadMap:
    """Raises ConfigError unless the threads would cover the tile exactly once."""

    shape: TileShape
    count: TileShape
    threads: int
    elements_per_access: int
    element_bits: int

    iterations: TileShape = field(init=False)
    """A thread's accesses in one step, along each level."""
    delta: TileShape = field(init=False)
    """The distance between them, in columns or rows."""
    access_width: int = field(init=False)
    access_rows: int = field(init=False)
    """A warp's 32 lanes stand `access_width` wide and `access_rows` high."""
    warps_per_cluster: int = field(init=False, repr=False)
    warps_per_group: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        shape, count = _checked("shape", self.shape), _checked("count", self.count)
        for name in ("threads", "elements_per_access", "element_bits"):
            whole_number(name, getattr(self, name), 1, ConfigError)
        derived = arrangement(shape, count, self.threads, self.elements_per_access, self.element_bits)
        if isinstance(derived, str):
            raise ConfigError(derived)
        for name, value in {"shape": shape, "count": count, **derived}.items():
            object.__setattr__(self, name, value)

    @property
    def compacted(self) -> ThreadMap:
        """The map of the buffer, which holds one step with no gaps."""
        return ThreadMap(
            shape=self.shape,
            count=TileShape(1, 1, 1, 1, 1),
            threads=self.threads,
            elements_per_access=self.elements_per_access,
            element_bits=self.element_bits,
        )

    @property
    def tile_rows(self) -> int:
        return self.shape.row * self.shape.group * self.shape.cluster * self.count.row * self.count.group

    def initial_offset(self, thread: int) -> tuple[int, int]:
        """The (row, column) of a thread's first access."""
        if whole_number("thread", thread, 0, ConfigError) >= self.threads:
            raise ConfigError(f"thread {thread} is not among this map's {self.threads}")
        warp, lane = divmod(thread, WARP)
        cluster, within = divmod(warp, self.warps_per_cluster)
        group, rank = divmod(within, self.warps_per_group)
        group_rows = self.shape.row * self.count.row
        row = (cluster * self.shape.group * self.count.group + group) * group_rows
        row += rank * self.iterations.row * self.access_rows + lane // self.access_width
        return row, lane % self.access_width * self.elements_per_access

    def accesses(self, thread: int) -> Iterator[tuple[int, int]]:
        """The (row, column) of each access of a thread, over all steps, in order."""
        first_row, first_column = self.initial_offset(thread)
        shape, count, times, delta = self.shape, self.count, self.iterations, self.delta
        levels = (count.group, count.row, times.cluster, times.group, times.row, times.column)
        for outer, inner, cluster, group, row, column in itertools.product(*map(range, levels)):
            step = (outer * count.row * shape.group + inner) * shape.row
            down = cluster * delta.cluster + group * delta.group + row * delta.row
            yield first_row + step + down, first_column + column * delta.column


def _checked(name: str, given: TileShape) -> TileShape:
    if not isinstance(given, tuple | list) or len(given) != len(TileShape._fields):
        raise ConfigError(f"{name} must be a TileShape(column, row, group, cluster, tile), not {given!r}")
    return TileShape(
        *(whole_number(f"{name}.{key}", n, 1, ConfigError) for key, n in zip(TileShape._fields, given, strict=True))
    )


def arrangement(shape: TileShape, count: TileShape, threads: int, vector: int, bits: int) -> dict[str, Any] | str:
    """A ThreadMap's derived fields, or the reason why the threads would not cover the tile exactly once."""
    faults: list[str] = []

    def divide(what: str, total: int, by_what: str, divisor: int) -> int:
        if total % divisor:
            faults.append(
                f"{what} ({total}) must be a multiple of {by_what} ({divisor}), or the tile is not covered once"
            )
        return max(1, total // divisor)

    def deal(name: str, parts: int, warps: int, part_rows: int) -> tuple[int, int, int]:
        """Shares `parts` among `warps`. Gives the iterations, their distance in rows, and the warps for each part."""
        if parts <= warps:
            return 1, 1, divide("the number of warps", warps, name, parts)
        return divide(name, parts, "the number of warps", warps), part_rows * warps, 1

    warps, group_rows = divide("threads", threads, "the warp size", WARP), shape.row * count.row
    if shape.cluster > warps > 1:
        faults.append(f"shape.cluster ({shape.cluster}) exceeds the number of warps ({warps}), so warps would collide")
    cluster_rows = group_rows * shape.group * count.group
    clusters, cluster_delta, per_cluster = deal("shape.cluster", shape.cluster, warps, cluster_rows)
    groups, group_delta, per_group = deal("shape.group", shape.group, per_cluster, group_rows)
    vectors = divide("shape.column", shape.column, "elements_per_access", vector)
    warp_rows = divide("shape.row", shape.row, "the warps that share a group", per_group)
    lanes = _lanes(vectors, warp_rows, shape.row, vector * bits // 8)
    if isinstance(lanes, str):
        return [*faults, lanes][0]
    width, rows = lanes
    across = divide("the accesses in a row", vectors, "the access width", width)
    down = divide("a warp's rows", warp_rows, "the access rows", rows)
    derived = {
        "iterations": TileShape(across, down, groups, clusters, 1),
        "delta": TileShape(width * vector, rows, group_delta, cluster_delta, 1),
        "access_width": width,
        "access_rows": rows,
        "warps_per_cluster": per_cluster,
        "warps_per_group": per_group,
    }
    return faults[0] if faults else derived


def _lanes(vectors: int, warp_rows: int, group_rows: int, access_bytes: int) -> tuple[int, int] | str:
    """How wide and how high a warp's lanes stand, or why they cannot."""
    if warp_rows == 1:
        return WARP, 1
    if not 1 <= access_bytes <= ROW_ACCESS_BYTES:
        return f"an access must move 1 to {ROW_ACCESS_BYTES} bytes, not {access_bytes}"
    wanted = ROW_ACCESS_BYTES // access_bytes
    if WARP // wanted > warp_rows:
        width, rows = WARP // warp_rows, warp_rows
    else:
        width = min(vectors, WARP, wanted)
        rows = min(group_rows, WARP // width)
    if width * rows != WARP:
        return f"an access {width} lanes wide and {rows} high does not use a warp's {WARP} lanes once each"
    return width, rows
