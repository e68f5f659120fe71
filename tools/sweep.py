"""Times the cost model's best candidates on a GPU, for tools/fit.py. Needs a CUDA build of PyTorch.

python tools/sweep.py timings.jsonl large wave --random 40
"""

import functools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import gemmery as gm
from gemmery.backends.cuda.compiler import cubin_of
from gemmery.cli.benchmark import run, timing
from gemmery.cli.benchmark.workloads import SUITES, Workload, dense
from gemmery.codegen.launch import Schedule
from gemmery.codegen.lower import lower
from gemmery.dispatch import job_of
from gemmery.planning.select import Choice, choices
from gemmery.planning.target import Target
from gemmery.problem.dtypes import dtype_of

H100 = Target.named("sm_90")
QUICK = timing.Method(rounds=3, rest=0.008, lead_in=0, window=0.0008)


class Untouched:
    """Arrays for planning only, which cost no memory."""

    def normal(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, dtype_of(dtype, "dtype").numpy)

    def holding(self, values: Any) -> Any:
        return values


def random_workload(seed: int) -> Workload:
    rng = np.random.default_rng(seed)
    dtype = str(rng.choice(["bf16"] * 7 + ["e4m3", "f32", "f64"]))
    while True:
        m, n, k = (int(2 ** rng.uniform(low, 14) // 16 * 16 or 1) for low in (2, 6, 6))
        batch = int(2 ** rng.uniform(1, 9)) * (rng.random() < 0.15)
        if (
            2e7 < m * n * k * (batch or 1) < (2e11 if dtype in ("bf16", "e4m3") else 1e10)
            and (batch or 1) * (m * k + k * n + m * n) < 3e8
        ):
            return dense(m, n, k, dtype, "tn" if dtype == "e4m3" else str(rng.choice(["tn", "tn", "tt"])), int(batch))


def schedule_of(workload: Workload, config: gm.Config | None = None) -> Schedule:
    operands, keywords = workload.make(Untouched())
    call = workload.product.__wrapped__(*operands, **keywords)
    return lower(job_of(call), config or call.config or gm.Config(), H100)


def candidates(workload: Workload) -> list[Choice]:
    chosen = schedule_of(workload).products[0][0]
    return [
        replace(choice, scheduler=chosen.scheduler, sort_by_k=chosen.sort_by_k)
        for choice in choices(chosen.setting, gm.Config(), chosen.shapes)
    ]


def sample(workload: Workload, best: int) -> list[gm.Config]:
    """The best few, and every third of the next ones, so that the model's mistakes can show."""
    ranked = candidates(workload)
    return [choice.config for choice in ranked[:best] + ranked[best : 3 * best : 3]]


def sweep(work: list[tuple[Workload, list[gm.Config]]], path: Path) -> None:
    from gemmery.cli.benchmark import peers

    sources = {
        launch.source.text(): launch.source
        for w, configs in work
        for c in configs
        for launch in schedule_of(w, c).launches
    }
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(cubin_of, target=H100), sources.values()))
    for workload, configs in work:
        peers.release_memory()
        sets = run.operand_sets(workload)[:200]
        for config in configs:
            graph = peers.capture(
                [
                    functools.partial(workload.product, *operands, **keywords | {"config": config})
                    for operands, keywords in sets
                ]
            )
            row = {"case": workload.name, "config": config.given(), "microseconds": timing.race({"": graph}, QUICK)[""]}
            with path.open("a") as file:
                print(json.dumps(row), file=file)


def main(
    path: Path,
    suites: Annotated[list[str] | None, typer.Argument()] = None,
    random: Annotated[int, typer.Option(help="How many random shapes to add.")] = 0,
    first_seed: int = 0,
    best: Annotated[int, typer.Option(help="How many candidates to time for each.")] = 12,
) -> None:
    workloads = [w for suite in suites or [] for w in SUITES[suite]] + [
        random_workload(first_seed + i) for i in range(random)
    ]
    sweep([(workload, sample(workload, best)) for workload in workloads], path)


if __name__ == "__main__":
    typer.run(main)
