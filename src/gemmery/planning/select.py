"""Chooses a kernel: lists the candidates that obey the Config, estimates each, and takes the fastest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from gemmery.arithmetic import ceil_div
from gemmery.errors import ConfigError, ShapeError
from gemmery.planning import multistage, wgmma
from gemmery.planning.config import MAINLOOPS, Config
from gemmery.planning.cost import Shape, estimate
from gemmery.planning.kernel import Kernel, require
from gemmery.planning.packing import Staged, stage
from gemmery.planning.target import Target
from gemmery.planning.traits import Traits
from gemmery.problem import dtypes
from gemmery.problem.problem import MAX_EXTENT, Kind, Problem
from gemmery.schedule.order import DEFAULT_BAND
from gemmery.schedule.split import Split

MAX_PARTIAL_BYTES = 64 << 20
"""Unless the caller asks for the split."""
SPLIT_REGISTERS = 20
"""What the scheduler of split tiles takes beyond the dense one."""
THIN_ROWS = 64
"""Up to here, converting fp8 weights inside the mma mainloop beats packing them for wgmma."""
UNEVEN_GROUPS = (0.45, 0.8, 1.2, 1.55)
"""The sizes of ragged groups are on the GPU. The estimate takes these multiples of their mean."""

_CANDIDATES = {"wgmma": wgmma.candidates, "mma": multistage.mma_candidates, "simt": multistage.simt_candidates}


@dataclass(frozen=True, eq=False)
class Setting:
    """A problem, turned and packed for one mainloop, with that mainloop's legal kernels."""

    staged: Staged
    transposed: bool
    kernels: tuple[Kernel, ...]
    refusals: dict[str, str]
    """Why the mainloops before it in the order of preference could not run."""


@dataclass(frozen=True)
class Choice:
    setting: Setting
    shapes: Sequence[Shape]
    kernel: Kernel
    split: Split | None
    split_k: int | str
    band: int
    cycles: float
    scheduler: str | None = None
    sort_by_k: bool | None = None

    @property
    def config(self) -> Config:
        config = replace(
            self.kernel.config, band=self.band, split_k=self.split_k, scheduler=self.scheduler, sort_by_k=self.sort_by_k
        )
        return _turned(config) if self.setting.transposed else config


def _turned(config: Config) -> Config:
    """With M and N exchanged."""
    given = config.given()
    turned: dict[str, Any] = {
        key: (v[1], v[0], *v[2:]) for key in ("tile", "warps", "cluster") if (v := given.get(key))
    }
    return Config(**given | turned)


@lru_cache(maxsize=1024)
def _kernels(mainloop: str, traits: Traits, config: Config, target: Target) -> tuple[Kernel, ...]:
    kernels = _CANDIDATES[mainloop](traits, config, target)
    return tuple([kernel for kernel in kernels if kernel.spare_registers >= 0] or kernels)


def _mainloops(problem: Problem, config: Config, grouped: bool) -> Sequence[str]:
    """In order of preference."""
    if config.mainloop:
        return [config.mainloop]
    if config.instruction:
        return ["simt" if config.instruction == (1, 1, 1) else "wgmma" if config.instruction[0] == 64 else "mma"]
    mixed = problem.a.view.dtype in dtypes.HALVES and problem.bs[0].view.dtype in dtypes.FP8
    rows = problem.m // problem.matrices if problem.kind is Kind.RAGGED_ROWS else problem.m
    if (mixed and rows <= THIN_ROWS and not problem.batch_invariant) or (grouped and problem.precision == "tf32"):
        return "mma", "wgmma", "simt"
    return MAINLOOPS


@lru_cache(maxsize=16384)
def setting_of(problem: Problem, config: Config, target: Target, grouped: bool) -> Setting:
    """The first mainloop that can obey `config`. Raises with every mainloop's reason if none can."""
    orientations = [(problem, False)]
    column_major = problem.outs[0].strides[-2] == 1 and problem.n > 1
    if column_major and not problem.batch_invariant and problem.a.view.dtype.size == problem.bs[0].view.dtype.size:
        orientations = [(turned, True) for turned in [problem.transposed()] if turned] + orientations
    refusals: dict[str, str] = {}
    for mainloop in _mainloops(problem, config, grouped):
        for oriented, transposed in orientations:
            try:
                staged = stage(oriented, mainloop, target, grouped)
                kernels = _kernels(mainloop, staged.traits, _turned(config) if transposed else config, target)
                refusals.pop(mainloop, None)
                return Setting(staged, transposed, kernels, refusals)
            except ConfigError as refusal:
                refusals[mainloop] = str(refusal)
    reasons = "".join(f"\n  {mainloop}: {refusal}" for mainloop, refusal in refusals.items())
    raise ConfigError(f"no mainloop can run {config} on {problem.a.view.dtype}:{reasons}")


def check_options(problem: Problem, config: Config, grouped: bool) -> None:
    """Refuses the fields that mean nothing for this product."""
    require(
        grouped or (config.scheduler is None and config.sort_by_k is None),
        "scheduler and sort_by_k are for grouped_matmul only",
    )
    if config.split_k not in (None, 1):
        require(problem.kind is Kind.DENSE and not grouped, "split_k is for matmul only")
        require(
            not problem.batch_invariant or config.split_k != "stream",
            'split_k="stream" cuts K by the number of tiles, so it cannot be batch invariant',
        )
        require(
            not problem.batch_invariant or config.tile,
            "a batch-invariant split_k needs a fixed tile: give tile as well",
        )


def shapes_of(problem: Problem) -> list[Shape]:
    m, n, k, count = problem.m, problem.n, problem.k, problem.matrices
    share = count / len(UNEVEN_GROUPS)
    match problem.kind:
        case Kind.RAGGED_ROWS:
            return [Shape(max(1, round(m / count * size)), n, k, share) for size in UNEVEN_GROUPS]
        case Kind.RAGGED_K:
            return [Shape(m, n, round(k / count * size), share) for size in UNEVEN_GROUPS]
        case Kind.PARTITIONED:
            return [Shape(m, n, problem.partition, count)]
    return [Shape(m, n, k, count)]


def _splits(kernel: Kernel, problem: Problem, wanted: int | str | None) -> Iterator[tuple[int | str, Split | None]]:
    tiles, steps = kernel.tiles(problem.m, problem.n) * problem.matrices, ceil_div(problem.k, kernel.tile[2])
    clusters = kernel.resident_clusters
    options: list[int | str] = [wanted or 1]
    may_split = kernel.traits.scheduler == "dense" and kernel.spare_registers >= SPLIT_REGISTERS
    if wanted is None and may_split and not problem.batch_invariant and steps > 1:
        options += sorted(
            {count for count in (2, 3, 4, clusters // tiles // 2, clusters // tiles) if 1 < count <= clusters // tiles}
        )
        options += ["stream"] * bool(tiles % clusters)
    for option in options:
        if option == 1 or steps == 0:
            yield option, None
            continue
        split = (
            Split.streamed(tiles, steps, clusters) if isinstance(option, str) else Split.evenly(tiles, steps, option)
        )
        if wanted:
            require(
                split.tiles * steps <= MAX_EXTENT, f"split_k={wanted!r} can share out {MAX_EXTENT:,} K steps at most"
            )
        if wanted or (split.tiles * steps <= MAX_EXTENT and partial_bytes(kernel, split) <= MAX_PARTIAL_BYTES):
            yield option, split if split.tiles else None


def _band(kernel: Kernel) -> int:
    """Tall enough that the tiles which run together form a square, and so share the most."""
    return (
        DEFAULT_BAND if kernel.tile[0] * kernel.cluster[0] >= kernel.tile[1] * kernel.cluster[1] else 2 * DEFAULT_BAND
    )


def partial_bytes(kernel: Kernel, split: Split) -> int:
    return (
        split.slots
        * kernel.cluster_size
        * kernel.tile[0]
        * kernel.tile[1]
        * kernel.traits.products
        * kernel.traits.sum.size
    )


def choices(setting: Setting, config: Config, shapes: Sequence[Shape] | None = None) -> list[Choice]:
    """Every candidate, the fastest first. `shapes` stands for a whole group."""
    problem = setting.staged.problem
    shapes = shapes or shapes_of(problem)
    found = [
        Choice(setting, shapes, kernel, split, split_k, config.band or _band(kernel), estimate(kernel, shapes, split))
        for kernel in setting.kernels
        if sum(kernel.tiles(shape.m, shape.n) * shape.copies for shape in shapes) <= MAX_EXTENT
        for split_k, split in _splits(kernel, problem, config.split_k)
    ]
    if not found:
        raise ShapeError(f"this product has more than {MAX_EXTENT:,} tiles, which is the limit: compute it in parts")
    return sorted(found, key=lambda choice: choice.cycles)
