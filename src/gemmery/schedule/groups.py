"""The host's table for a grouped product."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def visits(tile_counts: Sequence[int]) -> NDArray[np.uint32]:
    """For each tile, its problem and that problem's first tile. Of G blocks, block b reads rows b, b + G, ..."""
    counts = np.array(tile_counts, dtype=np.int64)
    rows = np.stack([np.arange(len(counts)), np.cumsum(counts) - counts], axis=1)
    return np.repeat(rows, counts, axis=0).astype(np.uint32)
