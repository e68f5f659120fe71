"""What the wgmma mainloop takes, and which of its kernels are worth trying."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmery.kernels import tma
from gemmery.kernels.config import Config, Triple
from gemmery.kernels.mainloops.base import NO_TRUE_F32, Mainloop, is_changed, legal, tensor_core_elements
from gemmery.kernels.mainloops.warpgroup_instructions import INSTRUCTIONS, ROWS
from gemmery.kernels.mainloops.wgmma.spec import WgmmaSpec
from gemmery.kernels.operands.shared_tile import BANK_ROW
from gemmery.kernels.spec import KernelSpec, Parts
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import F32, F64, FP8, DType
from gemmery.problem.problem import Operand, Problem


class Tile(NamedTuple):
    m: int
    width: int
    """The N of all Bs together."""
    groups: int
    """The math warpgroups."""
    pingpong: bool = False
    lines: int = 1
    """Of 128 bytes, along K."""


# Widths between the powers of two fill the last wave. Narrow tiles take longer steps, since a step has a fixed cost.
TILES = (
    *(Tile(128, n, 2) for n in (256, 224, 208, 192, 176, 160, 144, 128, 112, 104, 96, 80, 64)),
    *(Tile(256, n, 2) for n in (192, 160, 128, 112)),
    *(Tile(192, n, 3) for n in (192, 160, 144)),
    *(Tile(64, n, 1) for n in (256, 192, 160, 128, 112, 96, 80, 64, 48, 32, 16)),
    *(Tile(64, n, 1, lines=2) for n in (112, 96, 64, 48, 32, 16)),
    *(Tile(128, n, 2, pingpong=True) for n in (208, 192, 176, 160, 128)),
    *(Tile(64, n, 2, pingpong=True) for n in (256, 64)),
)
RAGGED_TILES = (Tile(64, 192, 2, pingpong=True),)
"""Short tiles waste little of a group's last one, and this one has the registers for a heavy epilogue."""
CLUSTERS = ((1, 1), (2, 1), (1, 2), (4, 1))


class Wgmma(Mainloop):
    name = "wgmma"
    gains_by_swapping = True

    def rank(self, problem: Problem) -> int:
        """In a group, threads must round tf32 on its way to shared memory, which costs more than wgmma gains."""
        return 2 if problem.product.is_group and problem.precision == "tf32" else 0

    def owns(self, instruction: Triple) -> bool:
        return instruction[0] == ROWS

    def refusal(self, target: Target) -> str | None:
        return None if target.has_wgmma else f"it needs a Hopper GPU (sm_90), not {target.name}"

    def splits_in_clusters(self, target: Target) -> bool:
        return True

    def elements(self, problem: Problem) -> tuple[DType, DType] | str:
        a, b = problem.a.view.dtype, problem.bs[0].view.dtype
        if a is F64:
            return "it has no float64 instruction"
        if a is F32 and problem.precision != "tf32":
            return NO_TRUE_F32
        return (a, b) if a in FP8 and (a, b) in INSTRUCTIONS else tensor_core_elements(problem)

    def inner_axis(self, problem: Problem, side: int, element: DType) -> int:
        """A group of rows starts anywhere, and a tensor map's inner coordinate must be aligned."""
        along_k = element.size == 4 if side else problem.product.cuts_rows
        return -1 if along_k else super().inner_axis(problem, side, element)

    def needs_packing(self, operands: Sequence[Operand], element: DType, inner: int, reuse: int) -> bool:
        loadable = all(each.view.inner_axis == inner and tma.can_load(each.view, inner) for each in operands)
        return is_changed(operands[0], element) or not loadable

    def candidates(self, parts: Parts, config: Config) -> Sequence[KernelSpec] | str:
        operands, scheduler = parts.operands, parts.scheduler
        if config.accumulator not in (None, operands.accumulator.name):
            return f"it accumulates {operands.a.source} in {operands.accumulator}"

        def make(tile: Triple, groups: int, pingpong: bool) -> WgmmaSpec | str:
            spec = WgmmaSpec(
                **vars(parts),
                tile=tile,
                warps=config.warps or (4 * groups, 1, 1),
                wanted_stages=config.stages,
                cluster=(1, 1),
                pingpong=pingpong if config.pingpong is None else config.pingpong,
            )
            if config.instruction not in (None, spec.instruction_shape):
                return spec.refusal() or f"its instruction for this tile is {spec.instruction_shape}"
            return spec.refusal() or spec

        specs = legal(make(*shape) for shape in _shapes(parts, config))
        if isinstance(specs, str):
            return specs
        if scheduler.cuts_rows:  # Each group's B comes from memory, and three stages measured too few for that.
            specs = [spec for spec in specs if spec.stages > 3] or specs
        # Only TMA multicasts. Ragged rows measured slower in clusters of either direction.
        shares = scheduler.has_tensor_maps and not scheduler.cuts_rows

        def clusters(spec: WgmmaSpec) -> Sequence[tuple[int, int]]:
            """Four blocks never measured fastest with tall tiles, or with a split K."""
            if config.cluster:
                return [(config.cluster[0], config.cluster[1])]
            return CLUSTERS[: 1 if not shares else 3 if scheduler.splits_k or spec.tile[0] > 128 else None]

        return legal(spec.in_cluster(cluster) for spec in specs for cluster in clusters(spec))


def _shapes(parts: Parts, config: Config) -> list[tuple[Triple, int, bool]]:
    """Tiles, each with its math warpgroups and whether they play ping-pong."""
    depth, bs = BANK_ROW // parts.operands.a.element.size, parts.operands.bs
    shapes: list[tuple[Triple, int, bool]]
    if config.tile:
        shapes = [(config.tile, *groups) for groups in ((2, False), (1, False), (3, False), (2, True))]
    elif config.instruction or config.warps == (12, 1, 1):
        widths = [config.instruction[1]] if config.instruction else [192, 128, 64]
        rows = ((128, 2, False), (64, 1, False), (192, 3, False), (64, 2, True))
        shapes = [((m, width // bs, depth), groups, pingpong) for m, groups, pingpong in rows for width in widths]
    else:
        tiles = TILES + RAGGED_TILES * parts.scheduler.cuts_rows
        if parts.scheduler.splits_k and not config.pingpong:  # A block then has too few tiles for turns.
            tiles = tuple(tile for tile in tiles if not tile.pingpong)
        shapes = [((t.m, t.width // bs, t.lines * depth), t.groups, t.pingpong) for t in tiles]
    # Prefer the shapes that already agree with the Config, so that a refusal is about one of those.
    return [s for s in shapes if config.warps in (None, (4 * s[1], 1, 1)) and config.pingpong in (None, s[2])] or shapes
