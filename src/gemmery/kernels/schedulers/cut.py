"""Cuts along K for split-K and stream-K. spans.cuh explains the terms."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmery.problem.problem import MAX_EXTENT

STREAM = 0
"""In place of a count of parts."""


def parts_of(split_k: int | str) -> int:
    return STREAM if isinstance(split_k, str) else min(split_k, MAX_EXTENT)


class Cut(NamedTuple):
    """The fields are numbers, or arrays that describe many cuts at once."""

    tiles: Any
    """How many tiles, the last ones, are split."""
    tile_steps: Any
    runs: Any
    run_steps: Any
    run_spans: Any

    @staticmethod
    def of(tiles: Any, steps: Any, clusters: Any, parts: Any) -> Cut:
        """Split-K cuts every tile in `parts`, or in single steps if it has fewer.

        Stream-K shares the steps of the tiles that do not fill a wave evenly among all clusters.
        """
        streams = parts == STREAM
        left_over = tiles - np.floor(tiles / clusters) * clusters  # NumPy's % is slow on floats.
        cut = np.where(streams, left_over, tiles * (parts > 1)) * (steps > 0)
        run_steps = np.where(streams, cut * steps, steps)
        run_spans = np.minimum(np.where(streams, clusters, parts), run_steps)
        return Cut(cut, steps, np.where(streams, cut > 0, cut), run_steps, run_spans)

    @property
    def streams(self) -> Any:
        """Whether spans cross from one tile into the next."""
        return self.runs < self.tiles

    @property
    def spans(self) -> Any:
        return self.runs * self.run_spans

    @property
    def slots(self) -> Any:
        """For partial sums: one for each span, and one more wherever a span may cross into the next tile."""
        return self.runs * (self.run_spans - 1) + self.tiles
