"""Runs recipes, each whole in one of several processes, which also compiles its kernel."""

from __future__ import annotations

import itertools
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmery.cli.fuzz.checking import check
from gemmery.cli.fuzz.families.registry import FAMILIES, rota
from gemmery.cli.fuzz.machine import Device
from gemmery.cli.fuzz.variations import Draw, can_draw, check_mainloop, trials
from gemmery.errors import ConfigError, DeviceError

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Task(NamedTuple):
    recipe: int
    cases: int
    draw: Draw


class Failure(NamedTuple):
    recipe: int
    family: str
    fault: str
    call: str
    """A Python program that repeats it."""


@dataclass
class Outcome:
    task: Task
    cases: int = 0
    products: set[str] = field(default_factory=set)
    helpers: set[str] = field(default_factory=set)
    failure: Failure | None = None
    device_lost: bool = False


def families_for(asked: Sequence[str], device: Device, mainloop: str | None) -> tuple[str, ...]:
    """By default, all that can run there."""
    check_mainloop(device, mainloop)
    found = tuple(name for name in asked or FAMILIES if can_draw(name, device, mainloop))
    if missing := [name for name in asked if name not in found]:
        where = f"sm_{device.target.arch}" + f" with --mainloop {mainloop}" * bool(mainloop)
        raise ConfigError(f"no case of {' or '.join(missing)} can run on {where}: leave that family out")
    return found


def share_out(
    cases: int, recipes: int, seed: int, device: Device, families: tuple[str, ...], mainloop: str | None
) -> list[Task]:
    """Those with the most kernels to compile come first, so that none of them is left to run alone at the end."""
    tasks, turns = [], Counter[str]()
    for index, name in zip(range(recipes), itertools.cycle(rota(families))):
        draw = Draw(f"{seed} {index}", device, name, seed + turns[name], families, mainloop)
        tasks.append(Task(index, len(range(index, cases, recipes)), draw))
        turns[name] += 1
    return sorted(tasks, key=lambda task: -FAMILIES[task.draw.family].spare_helpers)


def run_recipe(task: Task) -> Outcome:
    """Stops at the first failure, since more of the same kernel would say little."""
    outcome = Outcome(task, device_lost=task.draw.device.is_lost())
    if outcome.device_lost:
        return outcome
    for case, device, products, helpers, _ in itertools.islice(trials(task.draw), task.cases):
        outcome.cases += 1
        outcome.products |= products
        outcome.helpers |= helpers
        try:
            check(device, case.product, *case.operands, **case.keywords)
        except Exception as error:
            fault = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            outcome.failure = Failure(task.recipe, task.draw.family, fault, case.script(device))
            outcome.device_lost = device.is_lost()
            break
    return outcome


def run_recipes(tasks: Sequence[Task], jobs: int) -> Iterator[Outcome]:
    """In the order in which they finish, until a kernel's fault makes the GPU unusable. One job starts no process."""
    for outcome in map(run_recipe, tasks) if jobs == 1 else _in_processes(tasks, jobs):
        yield outcome
        if outcome.device_lost and outcome.failure:
            return


def _in_processes(tasks: Sequence[Task], jobs: int) -> Iterator[Outcome]:
    # CUDA does not survive a fork.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        with _single_threaded_children():
            futures = [pool.submit(run_recipe, task) for task in tasks]
        for future in as_completed(futures):
            yield future.result()
    except BrokenProcessPool as error:
        raise DeviceError("a worker process died, perhaps for lack of memory: try fewer --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _single_threaded_children() -> Iterator[None]:
    """Otherwise every process's BLAS would start a thread on every core."""
    before = {name: os.environ[name] for name in _BLAS_THREADS if name in os.environ}
    os.environ.update(dict.fromkeys(_BLAS_THREADS, "1"))
    try:
        yield
    finally:
        for name in _BLAS_THREADS:
            del os.environ[name]
        os.environ.update(before)
