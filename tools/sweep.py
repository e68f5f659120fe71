"""Times many candidates for each workload on a Hopper GPU, and adds them to a file of timings for tools/fit.py.

python tools/sweep.py large wave --seed 1000 --seed 1001
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import timings
import typer

from gemmery.cli.benchmark.workloads import Workload
from gemmery.kernels.launch import LaunchList
from gemmery.runtime.cuda.backend import CudaExecutable
from gemmery.runtime.cuda.compiler import cubin_of, usable_cores
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.cuda.scratch import scratch_for
from gemmery.runtime.cuda.timing import Method, race
from gemmery.selection.choice import Choice
from gemmery.selection.estimate import CYCLES_PER_MICROSECOND
from gemmery.selection.select import emit

SPREAD = 6
"""A candidate's chance of being drawn falls with this power of its estimate."""

Sample = list[tuple[Choice, LaunchList]]


def sample(workload: Workload, count: int) -> Sample:
    """The default, and the model's best up to a third of all. The rest are drawn, so that its mistakes can show."""
    job, default = workload.job(), timings.default_of(workload)
    ranked = list(default.rivals())
    luck = np.random.default_rng(0).gumbel(size=len(ranked)) - SPREAD * np.log([choice.cycles for choice in ranked])
    luck[: count // 3] = np.inf
    drawn = {timings.key_of(each): each for each in (default, *(ranked[i] for i in np.argsort(-luck)[:count]))}
    return [(choice, emit(job, [choice])) for choice in drawn.values()]


def measure(workload: Workload, drawn: Sample) -> dict[timings.Key, float]:
    numbers, seconds, found = workload.call().numbers, drawn[0][0].cycles / CYCLES_PER_MICROSECOND / 1e6, {}
    # Short, but with enough rest to stay below the power cap.
    method = Method(rounds=2, rest=min(0.02, max(0.002, 16 * seconds)), lead_in=0, window=0.0003)
    with scratch_for(workload.job(), gpu(0), max(launches.workspace_bytes for _, launches in drawn)) as scratch:
        scratch.fill(exact=False)
        for choice, launches in drawn:
            with scratch.graph(CudaExecutable(gpu(0), launches), numbers) as graph:
                found[timings.key_of(choice)] = race({"": graph}, method)[""]
    return found


def main(
    suites: Annotated[list[str] | None, typer.Argument()] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Adds the random suite of this seed.")] = None,
    count: Annotated[int, typer.Option(help="How many candidates to time for each.")] = 30,
    path: Path = timings.FILE,
) -> None:
    card, cases = timings.read(path) if path.exists() else (gpu(0).name, {})
    if card != gpu(0).name:
        raise typer.BadParameter(f"{path} holds timings of an {card}: give this card a --path of its own")
    # Other processes compile ahead, while this one times.
    with ProcessPoolExecutor(max(1, usable_cores() - 2), multiprocessing.get_context("spawn")) as pool:
        work, compiled = [], {}
        for workload in timings.workloads_of(suites or [], seed or []):
            drawn = sample(workload, count)
            needs = {(each.source.head, each.source.body): each.source for _, launches in drawn for each in launches}
            compiled |= {key: pool.submit(cubin_of, needs[key], timings.HOPPER) for key in needs if key not in compiled}
            work.append((workload, drawn, [compiled[key] for key in needs]))
        for workload, drawn, futures in work:
            for future in futures:
                future.result()
            cases.setdefault(workload.name, {}).update(measure(workload, drawn))
            timings.write(path, card, cases)


if __name__ == "__main__":
    typer.run(main)
