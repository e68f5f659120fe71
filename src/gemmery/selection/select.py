"""Chooses the kernels of a job, and turns those choices into launches."""

from __future__ import annotations

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gemmery.errors import ConfigError
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.operands.quantize import emit_quantization
from gemmery.kernels.target import Target
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.job import Job
from gemmery.problem.problem import Problem
from gemmery.problem.quantization import Quantization
from gemmery.selection import store
from gemmery.selection.approaches import approaches_of, check_options
from gemmery.selection.choice import Choice, Group, choose

SAMPLE = 32
"""The cost model sees this many members of a group at most."""
CLEAR_GAIN = 0.88
"""A product leaves its plain equivalent only for a gain beyond the estimates' usual error."""


def select(job: Job, config: Config | None, target: Target, gpu_name: str | None = None) -> list[Choice]:
    """One choice for each product kernel. On a real GPU, what the user has tuned comes before the cost model."""
    config = config or Config()
    if not job.problems:
        return []
    if gpu_name and not job.signature.batch_invariant and os.path.isdir(store.store_directory()):
        for entry in store.Entry.of(gpu_name, target, job, config).with_fallbacks():
            try:
                if tuned := entry.read():
                    return _by_estimate(job, tuned, target)
            except ConfigError as error:
                warnings.warn(f"gemmery ignores {entry.path.name}: {error}", stacklevel=1)
    return _by_estimate(job, config, target)


def emit(job: Job, choices: Sequence[Choice]) -> LaunchList:
    launches = LaunchList()
    if isinstance(quantization := job.members[0].problem, Quantization):
        emit_quantization(launches, quantization)
    for choice in choices:
        choice.emit(launches)
    return launches


def _by_estimate(job: Job, config: Config, target: Target) -> list[Choice]:
    """An impossible Config is refused for an empty product too."""
    problems = job.problems
    check_options(problems[0], config)
    if job.grouped:
        return list(_for_group(problems, config, target))
    return [choice for part in problems[0].simplified() if (choice := _for_problem(part, config, target))]


def _for_problem(problem: Problem, config: Config, target: Target) -> Choice | None:
    among = approaches_of(problem, config, target)
    if problem.is_empty:
        return None
    if not problem.product.equivalent or config.split_k == "stream":
        return choose(among)
    plain = replace(problem, product=problem.product.equivalent)
    own, other = choose(among), choose(approaches_of(plain, config, target))
    if other.split_k == "stream":
        other = choose(approaches_of(plain, replace(config, split_k=1), target))
    return own if own.cycles < CLEAR_GAIN * other.cycles else other


def _for_group(problems: Sequence[Problem], config: Config, target: Target) -> Iterator[Choice]:
    """Members of one class of layout and alignment have the same candidates, and share a kernel."""
    among = {problem: approaches_of(problem, config, target) for problem in dict.fromkeys(problems)}
    classes = defaultdict(list)
    for index, problem in enumerate(problems):
        if not problem.is_empty:
            first = among[problem].found[0]
            classes[first.candidates, first.swapped].append((index, first.steps.problem))
    for members in classes.values():
        if config.sort_by_k is not False:
            members.sort(key=lambda member: -member[1].k)
        sample = members[:: ceil_div(len(members), SAMPLE)]
        weights = Counter((problem.m, problem.n, problem.k) for _, problem in sample)
        sizes = [(*size, count * len(members) / len(sample)) for size, count in weights.items()]
        yield choose(among[problems[members[0][0]]], Group(members, len(problems), sizes))
