"""Chooses the kernels of a job, and turns those choices into launches."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gemmery.algorithms.swapped import orientations
from gemmery.errors import ConfigError
from gemmery.kernels.config import Config
from gemmery.kernels.epilogue.elementwise import elementwise_launch, is_elementwise
from gemmery.kernels.epilogue.sinks import sink_of
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import Target
from gemmery.problem.arithmetic import ceil_div
from gemmery.problem.group import Group
from gemmery.problem.job import Job
from gemmery.problem.problem import Problem
from gemmery.problem.quantization import Quantization
from gemmery.problem.routines import Routine
from gemmery.selection import store
from gemmery.selection.approaches import approaches_of, check_options
from gemmery.selection.choice import Choice, Shared, choose

SAMPLE = 32
"""The cost model sees this many members of a group at most."""
_ANY = Config()
CLEAR_GAIN = 0.88
"""A product leaves its plain equivalent only for a gain beyond the estimates' usual error."""


def select(job: Job, config: Config | None, target: Target, gpu_name: str | None = None) -> list[Choice]:
    """One choice for each product kernel. On a real GPU, what the user has tuned comes before the cost model."""
    config = config or _ANY
    if not isinstance(job.members[0].problem, Problem):
        return []
    shape = job.members[0].views[0].shape
    if gpu_name and not job.signature.batch_invariant and store.may_hold(str(store.store_directory()), shape):
        for entry in store.Entry.of(gpu_name, target, job, config).with_fallbacks():
            try:
                if tuned := entry.read():
                    return _by_estimate(job, tuned, target)
            except ConfigError as error:
                warnings.warn(f"gemmery ignores {entry.path.name}: {error}", stacklevel=1)
    return _by_estimate(job, config, target)


def emit(job: Job, choices: Sequence[Choice]) -> LaunchList:
    """Kernels that few programs need are imported at their first use."""
    launches = LaunchList()
    if isinstance(first := job.members[0].problem, Quantization):
        from gemmery.kernels.operands.quantize import emit_quantization

        emit_quantization(launches, first)
    elif isinstance(first, Routine):
        from gemmery.kernels.routines.registry import forms_of

        forms_of(first.name).emit(launches, first)
    elif not (isinstance(job.members, Group) or (choices and not job.grouped)):
        for problem in _parts(job):
            if problem.is_empty:
                sink_of(problem.product).without_product(problem, launches)
            elif not choices:
                launches.append(elementwise_launch(orientations(problem)[0].problem))
    for choice in choices:
        choice.emit(launches)
    return launches


def _parts(job: Job) -> list[Problem]:
    """Those that have launches of their own."""
    count = len(job.members)
    problems = (
        [each.of_member(index, count) for index, each in enumerate(job.problems)] if job.grouped else job.problems
    )
    return [part for problem in problems for part in problem.simplified()]


def _by_estimate(job: Job, config: Config, target: Target) -> list[Choice]:
    """An impossible Config is refused for an empty product too."""
    problem = job.members[0].problem
    assert isinstance(problem, Problem)
    check_options(problem, config)
    if isinstance(job.members, Group):
        return list(_for_group(job.members, config, target))
    if config == _ANY and is_elementwise(problem):
        return []
    return [choice for part in _parts(job) if (choice := _for_problem(part, config, target))]


def _for_problem(problem: Problem, config: Config, target: Target) -> Choice | None:
    if problem.is_induced:
        from gemmery.selection.induced import choose_induced  # Most programs never need it.

        choose_for = partial(_for_real, target=target)
        return None if problem.is_empty else choose_induced(problem, config, target, choose_for)
    if problem.is_empty:
        approaches_of(problem, config, target)
        return None
    return _for_real(problem, config, target)


def _for_real(problem: Problem, config: Config, target: Target) -> Choice:
    among = approaches_of(problem, config, target)
    if not problem.product.equivalent or config.split_k == "stream":
        return choose(among)
    plain = replace(problem, product=problem.product.equivalent)
    own, other = choose(among), choose(approaches_of(plain, config, target))
    if other.split_k == "stream":
        other = choose(approaches_of(plain, replace(config, split_k=1), target))
    return own if own.cycles < CLEAR_GAIN * other.cycles else other


def _for_group(group: Group, config: Config, target: Target) -> Iterator[Choice]:
    """Kinds of one class of layout and alignment have the same candidates, and their members share a kernel."""
    classes: dict[tuple[Any, bool], dict[int, Problem]] = defaultdict(dict)
    for kind, example in enumerate(group.examples):
        first = _approaches_of_example(example.problem, config, target).found[0]
        if not first.steps.problem.is_empty:
            classes[first.candidates, first.swapped][kind] = first.steps.problem
    class_of_kind = np.full(len(group.examples), -1)
    for number, seen in enumerate(classes.values()):
        class_of_kind[list(seen)] = number
    members = {key: np.flatnonzero(class_of_kind[group.kinds] == number) for number, key in enumerate(classes)}
    for key, indices in sorted(members.items(), key=lambda item: item[1][0]):
        indices = indices if config.sort_by_k is False else indices[np.argsort(-group.k[indices], kind="stable")]
        columns = group.columns(indices, classes[key], swapped=key[1])
        sizes, step = (columns.problem.m, columns.problem.n, columns.problem.k), ceil_div(len(indices), SAMPLE)
        weights = Counter(map(tuple, np.stack(sizes, axis=1)[::step].tolist()))
        sample = [(m, n, k, count * len(indices) / weights.total()) for (m, n, k), count in weights.items()]
        yield choose(approaches_of(group[int(indices[0])].problem, config, target), Shared(columns, sample))


_approaches_of_example = lru_cache(maxsize=4096)(approaches_of)
"""An example stands for its kind in group after group."""
