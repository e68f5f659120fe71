"""The order of tiles. kernels/schedulers/order.cuh is the device's twin."""

from gemmery.errors import ConfigError, ShapeError
from gemmery.problem.arithmetic import whole_number

DEFAULT_BAND = 8


def tile_order(tiles_m: int, tiles_n: int, band: int = DEFAULT_BAND) -> list[tuple[int, int]]:
    """The (m, n) of each tile, in the order in which kernels take them.

    Tiles go down a band of `band` rows, then across it, so that tiles that run together share
    operands in the L2 cache. With clusters, these are the clusters' tiles.
    """
    tiles_m = whole_number("tiles_m", tiles_m, 0, ShapeError)
    tiles_n = whole_number("tiles_n", tiles_n, 0, ShapeError)
    band = whole_number("band", band, 1, ConfigError)
    return [
        (m, n) for top in range(0, tiles_m, band) for n in range(tiles_n) for m in range(top, min(top + band, tiles_m))
    ]
