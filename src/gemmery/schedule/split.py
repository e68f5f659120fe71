"""Cuts along K for split-K and stream-K. kernels/schedulers/spans.cuh explains the terms."""

from __future__ import annotations

from typing import NamedTuple


class Split(NamedTuple):
    tiles: int
    """How many tiles, the last ones, are split."""
    tile_steps: int
    run_steps: int
    run_spans: int

    @staticmethod
    def evenly(tiles: int, steps: int, count: int) -> Split:
        """Split-K: every tile in `count` parts, or in single steps if it has fewer."""
        return Split(tiles, steps, steps, min(count, steps))

    @staticmethod
    def streamed(tiles: int, steps: int, clusters: int) -> Split:
        """Stream-K: the steps of the tiles that do not fill a wave, shared evenly among all clusters."""
        rest = tiles % clusters
        return Split(rest, steps, rest * steps, min(clusters, rest * steps))

    @property
    def runs(self) -> int:
        return self.tiles * self.tile_steps // self.run_steps if self.run_steps else 0

    @property
    def spans(self) -> int:
        return self.runs * self.run_spans

    @property
    def slots(self) -> int:
        """For partial sums: one for each span, and one more wherever a span may cross into the next tile."""
        return self.spans + self.tiles - self.runs if self.spans else 0
