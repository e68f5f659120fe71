"""What the mixed mainloop takes, and which of its kernels are worth trying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmery.kernels import tma
from gemmery.kernels.config import Config, Triple
from gemmery.kernels.mainloops.base import Mainloop, is_changed, legal
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.kernels.target import Target
from gemmery.problem.coding import BAND_ROWS
from gemmery.problem.dtypes import E4M3, E5M2, HALVES, I8, DType
from gemmery.problem.problem import SCALE_BLOCK, Operand, Problem

OLDEST = 80


class Tile(NamedTuple):
    m: int
    width: int
    """The N of all Bs together."""
    slice: int
    """Each warp's K in a step of 4-bit weights. With mma.sync, that of 8-bit ones is half as long, down to 64."""
    warps: int
    slices: int = 1
    """The warps along N, and along K."""


WGMMA_TILES = (
    *(Tile(m, n, 128, n // 16) for m in (32, 64) for n in (128, 256)),
    *(Tile(m, n, 128, n // 16, 2) for m in (32, 64, 128) for n in (64, 128)),
    *(Tile(m, n, 128, n // 16) for m in (64, 96, 128) for n in (64, 192)),
    *(Tile(m, 128, 128, 8) for m in (96, 128)),
    Tile(16, 256, 128, 8),
    Tile(64, 256, 64, 8, 2),
    Tile(64, 256, 64, 16),
    Tile(128, 192, 64, 12),
    Tile(128, 64, 64, 4, 2),
    Tile(128, 256, 64, 8),
    *(Tile(192, n, 64, n // 16) for n in (128, 192)),
    Tile(256, 128, 64, 8),
)
# Widths between the powers of two give every multiprocessor one tile, and slices give each of its schedulers work.
_THIN = (
    *((32, 128, 1, 8), (32, 128, 2, 4), (48, 128, 3, 4), (64, 128, 2, 4)),
    *((64, 128, 4, 2), (96, 128, 3, 4), (112, 128, 7, 2), (128, 256, 8, 1), (160, 128, 5, 2), (192, 128, 6, 2)),
    *((224, 256, 7, 1), (224, 128, 7, 2), (256, 256, 8, 1)),
)
MMA_TILES = (
    *(Tile(m, *rest) for m in (8, 16) for rest in _THIN),
    *(Tile(32, *rest) for rest in ((32, 64, 1, 8), (48, 64, 3, 4), (64, 128, 2, 4))),
)
WIDE_MMA_TILES = (Tile(32, 128, 128, 4), Tile(64, 128, 64, 4), Tile(64, 256, 64, 8), Tile(96, 256, 64, 8))
"""For GPUs that have no wgmma."""


class Mixed(Mainloop):
    name = "mixed"
    decodes = True

    def rank(self, problem: Problem) -> int:
        return 9 if isinstance(self.elements(problem), str) else -1

    def owns(self, instruction: Triple) -> bool:
        return False

    def refusal(self, target: Target) -> str | None:
        return None if target.arch >= OLDEST else f"it needs sm_{OLDEST} or later, not {target.name}"

    def splits_in_clusters(self, target: Target) -> bool:
        return target.has_wgmma

    def elements(self, problem: Problem) -> tuple[DType, DType] | str:
        a, b, product = problem.a, problem.bs[0], problem.product
        if a.view.dtype not in HALVES or b.view.dtype not in (I8, E4M3, E5M2):
            return "it takes a 16-bit A, with a B of 4-bit, int8 or fp8 weights"
        if b.coded.transposed if b.coded else b.view.inner_axis != -1:
            return "the weights' rows must lie along K, as in x @ w.T"
        if product.is_group or product.cuts_k or product.reductions or product.is_symmetric:
            return "it runs dense products and ragged rows, with neither reductions nor symmetry"
        if a.scale or b.function or b.gather:
            return "it takes no block scales of A, and no B that is mapped or gathered"
        if b.coded and b.coded.order and not problem.has_one_order:
            return "it takes act-order weights with one order for all, and an A that is not gathered"
        return a.view.dtype, b.view.dtype

    def inner_axis(self, problem: Problem, side: int, element: DType) -> int:
        return -1

    def needs_packing(self, operands: Sequence[Operand], element: DType, inner: int, reuse: int) -> bool:
        loadable = all(each.coded or (each.view.inner_axis == -1 and tma.can_load(each.view, -1)) for each in operands)
        return is_changed(operands[0], element) or not loadable

    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        from gemmery.kernels.mainloops.mixed.spec import MixedSpec  # Most programs never need it.

        if config.cluster not in (None, (1, 1)) or config.pingpong or config.accumulator not in (None, "float32"):
            return "it accumulates in float32, and has neither clusters that share loads nor pingpong"

        def make(tile: Triple, warps: Triple, wgmma: bool) -> MixedSpec | str:
            spec = MixedSpec(
                **vars(parts), tile=tile, warps=warps, wanted_stages=config.stages, cluster=(1, 1), wgmma=wgmma
            )
            if config.instruction not in (None, spec.instruction_shape):
                return f"its instructions on {parts.target.name} do not include {config.instruction} for this tile"
            return spec.refusal() or spec

        specs = legal(make(*shape) for shape in dict.fromkeys(_shapes(parts, config)))
        return specs if isinstance(specs, str) else [spec for spec in specs if spec.stages > 2] or specs


def _shapes(parts: Parts, config: Config) -> list[tuple[Triple, Triple, bool]]:
    """Tiles, each with its warps and whether it uses wgmma."""
    operands, hopper = parts.operands, parts.target.has_wgmma
    if config.tile:
        bands = max(1, config.tile[1] // BAND_ROWS)
        grids = [config.warps] if config.warps else [(1, bands // n, 1) for n in (1, 2, 4) if bands % n == 0]
        return [(config.tile, warps, wgmma) for wgmma in (True, False)[not hopper :] for warps in grids]
    shapes = []
    for wgmma, tiles in ((True, WGMMA_TILES * hopper), (False, MMA_TILES + WIDE_MMA_TILES * (not hopper))):
        for m, width, k, warps, slices in tiles:
            bands = max(1, width // BAND_ROWS // operands.bs)
            k = SCALE_BLOCK if operands.promoted else k if operands.b.coding or wgmma else max(64, k // 2)
            own = config.warps or (1, math.gcd(warps, bands), slices)
            shapes.append(((m, bands * BAND_ROWS, k * own[2]), own, wgmma))
    return shapes
