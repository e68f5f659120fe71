"""The tiling of a square matrix's lower triangle. triangular.cuh explains it."""

from typing import Any

import numpy as np

from gemmery.kernels.schedulers.rectangular import Tiling


class Triangular(Tiling):
    header = "schedulers/triangular.cuh"
    suffix = "_triangular"

    def grid(self, m: Any, n: Any, tile_m: Any, tile_n: Any) -> tuple[Any, Any]:
        down, across = super().grid(m, n, tile_m, tile_n)
        step = np.gcd(np.asarray(tile_m, int), np.asarray(tile_n, int))
        pair = ((down + 1 - down % 2) * tile_m + 2 * (tile_n - step)) // tile_n
        return np.ceil(down / 2), np.minimum(pair, across + np.ceil(down // 2 * tile_m / tile_n))
