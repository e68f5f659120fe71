"""The sink of symmetric results: see mirror.cuh."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.kernels.cost import Constants, Features, Shape, Terms
from gemmery.kernels.epilogue.base import Sink

BLOCK = 128
"""On the host, so many rows are mirrored at a time, and stay in the cache meanwhile."""


class Mirror(Sink):
    header, struct = "epilogue/mirror.cuh", "MirrorSink"
    pools_warps = transposes = True

    def finish(self, outs: Sequence[NDArray[Any]]) -> None:
        for out, top in itertools.product(outs, range(0, outs[0].shape[-1], BLOCK)):
            bits, rows = out.view(f"u{out.itemsize}"), slice(top, top + BLOCK)
            bits[..., :top, rows] = bits[..., rows, :top].mT
            corner = bits[..., rows, rows]
            corner[...] = np.where(np.tri(corner.shape[-1], dtype=bool), corner, corner.mT)

    def traffic(self, kernels: Features, shape: Shape, constants: Constants) -> Any:
        """Lines that are written in parts, by tiles that run far apart in time, cost more."""
        own, straddles = constants.mirror, shape.n * kernels.out_size % 32 > 0
        narrow = 0 if kernels.in_pieces.all() else kernels.access_rows > 8
        return super().traffic(kernels, shape, constants) * (1 + own.straddling * straddles + own.narrow * narrow)

    def terms(self, kernels: Features, elements: Any, constants: Constants) -> Terms:
        own = constants.mirror
        if not kernels.in_pieces.all():
            # The rows of a warp's access lie side by side in the mirror. Resident blocks share the way to memory.
            return {"mirror": elements * (own.run_element + own.run_access / kernels.access_rows) * kernels.resident}
        askew = kernels.n % 64 > 0  # The diagonal then crosses blocks anywhere, and those go element by element.
        return {"mirror": own.piece_tile + own.askew_tile * askew + elements * own.piece_byte * kernels.out_size}
