"""The timings that the cost model is fitted to: which workloads, and how timings.json holds them.

The file lists kernels once. Each case then has a row of [kernel's index, split_k, microseconds] for each candidate.
"""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gemmery as gm
from gemmery.cli.benchmark.shapes import random_suite
from gemmery.cli.benchmark.suites import SUITES
from gemmery.cli.benchmark.workloads import (
    Arguments,
    Arrays,
    Workload,
    dense,
    experts,
    fused,
    gram,
    narrow_weights,
    quantized,
    scaled,
    with_keywords,
)
from gemmery.kernels.spec import KernelSpec
from gemmery.kernels.target import Target
from gemmery.selection.choice import Choice
from gemmery.selection.select import select

FILE = Path(__file__).with_name("timings.json")
LOSERS = FILE.with_name("losers.json")
"""Random cases that were timed because cuBLAS won them. They are fitted too, but are no fair sample."""
HOPPER = Target.named("sm_90")
SEEDS = range(1000, 1020)
"""Only these random suites are fitted, so that every other seed stays unseen."""

_SIZES = ((200, 4096, 4096), (1100, 7168, 1024), (3000, 2048, 256), (6000, 5120, 2048))
_SQUARES = (
    (512, 4096),
    (1280, 1280),
    (3000, 64),
    (2048, 512),
    (3072, 3072),
    (6000, 128),
    (5120, 1024),
    (1024, 16384),
    (896, 896),
    (1536, 640),
    (2560, 2560),
    (4600, 320),
)
_LAYERS = ((1024, 4096), (2048, 2048), (14336, 4096), (3584, 18944), (10240, 8192), (5120, 1536))
_EXPERTS = (
    (128, 96, 1536, 2048),
    (128, 1024, 2048, 768),
    (128, 16384, 1536, 2048),
    (8, 16, 14336, 4096),
    (8, 2048, 4096, 4096),
)


def _quantized_experts(count: int, rows: int, n: int, k: int) -> Workload:
    plain = experts(count, rows, n, k)

    def make(arrays: Arrays) -> Arguments:
        x, _, ends = plain.make(arrays)[0]
        return (x, arrays.quantized((count, n, k), "int4").mT, ends), {}

    return replace(plain, name=f"{plain.name}, int4 weights", make=make)


def _on(mainloop: str, plain: Workload) -> Workload:
    """With a mainloop that other cards than the timed one take by default."""
    return with_keywords(plain, mainloop, config=gm.Config(mainloop=mainloop))


FIXED = SUITES | {
    "mma": [_on("mma", each) for suite in ("large", "wave", "decode", "batched") for each in SUITES[suite]],
    "more": [
        *(fused(*size, kind) for size in _SIZES for kind in ("gelu", "residual", "swiglu")),
        *(scaled(*size, "block") for size in _SIZES),
        *(
            experts(count, *size, gradient)
            for size in _SIZES
            for count, gradient in ((8, False), (32, False), (8, True))
        ),
        *(narrow_weights(m, n, 4096) for m in (32, 64, 128, 200) for n in (2048, 14336)),
    ],
    "weights": [
        *(quantized(m, n, k, "int4") for m in (4, 12, 32, 100, 180, 512, 1500) for n, k in _LAYERS),
        *(quantized(m, n, k, "e4m3") for m in (8, 128, 1024) for n, k in _LAYERS[::2]),
        *(_quantized_experts(*size) for size in _EXPERTS),
    ],
    "small": [
        *(dense(side, side, side, dtype, "tt", 1 << 19) for side in (2, 4, 6) for dtype in ("f16", "f32", "f64")),
        *(dense(1 << 21, side, side, dtype, "tt") for side in (2, 4, 7) for dtype in ("f16", "f32", "f64")),
        *(dense(side, side, side, "f32", "tn", 1 << 13) for side in (12, 20, 32, 45)),
        *(dense(*size, "f32", "nn", batch) for batch, size in ((5, (6000, 870, 21)), (1200, (350, 20, 14)))),
    ],
    "triangles": [
        *(gram(*size, "bf16", symmetric=True) for size in _SQUARES),
        *(gram(*size, dtype, symmetric=True) for size in _SQUARES[:4] for dtype in ("f32", "f64")),
        *(gram(*size, dtype, symmetric=True) for size in ((7000, 24), (4096, 128)) for dtype in ("f32", "f64")),
    ],
}
"""These have the kinds of product that the random suites lack, at sizes that the fixed ones do."""

Key = tuple[str, int | str]
Cases = dict[str, dict[Key, float]]


class Case(NamedTuple):
    name: str
    default: Choice
    timed: list[tuple[Choice, float]]
    """Each with its microseconds, the lowest estimate first."""


def workloads_of(suites: list[str], seeds: list[int]) -> list[Workload]:
    found = [w for suite in suites for w in FIXED[suite]] + [w for seed in seeds for w in random_suite(seed)]
    return list({workload.name: workload for workload in reversed(found)}.values())[::-1]


def default_of(workload: Workload) -> Choice:
    return select(workload.job(), workload.call().config, HOPPER)[0]


@cache
def _described(spec: KernelSpec) -> str:
    config = spec.config
    sizes = ("x".join(map(str, each)) for each in (config.tile, config.warps, config.cluster) if each)
    notes = " pingpong" * bool(config.pingpong) + " in cluster" * spec.scheduler.splits_in_cluster
    notes += " by wgmma" * getattr(spec, "wgmma", False) + " by mma" * bool(getattr(spec, "uses_mma", False))
    return f"{config.mainloop}{spec.scheduler.tiling.suffix} {' '.join(sizes)}{notes}"


def key_of(choice: Choice) -> Key:
    return _described(choice.spec) + " swapped" * choice.approach.swapped, choice.split_k


def read(path: Path) -> tuple[str, Cases]:
    """The card, and the timings."""
    stored = json.loads(path.read_bytes())
    kernels, cases = stored["kernels"], stored["cases"].items()
    return stored["card"], {name: {(kernels[i], split): time for i, split, time in rows} for name, rows in cases}


def write(path: Path, card: str, cases: Cases) -> None:
    kernels = sorted({kernel for timed in cases.values() for kernel, _ in timed})
    rows = {
        name: [[kernels.index(kernel), split, float(f"{time:.4g}")] for (kernel, split), time in timed.items()]
        for name, timed in cases.items()
    }
    lines = ",\n".join(f"{json.dumps(name)}:{json.dumps(row, separators=(',', ':'))}" for name, row in rows.items())
    path.write_text(f'{{"card":{json.dumps(card)},\n"kernels":{json.dumps(kernels)},\n"cases":{{\n{lines}\n}}}}\n')


@cache
def _fitted_workloads() -> list[Workload]:
    plain = workloads_of(list(FIXED), list(SEEDS))
    return [*plain, *(_on("simt", each) for each in plain)]


def load(path: Path = FILE) -> list[Case]:
    """Matches the timings with today's candidates."""
    (_, cases), found = read(path), []
    for workload in _fitted_workloads():
        if times := cases.get(workload.name):
            default = default_of(workload)
            timed = [(choice, times[key]) for choice in default.rivals() if (key := key_of(choice)) in times]
            found.append(Case(workload.name, default, timed))
    return found
