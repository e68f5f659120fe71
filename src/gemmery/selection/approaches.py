"""The ways to run a problem: which mainloop, which way round, what is packed first, and which scheduler."""

from __future__ import annotations

import math
from bisect import bisect
from typing import Any, NamedTuple

from gemmery.algorithms.registry import rewrite
from gemmery.algorithms.steps import Placement, Steps
from gemmery.algorithms.swapped import orientations
from gemmery.errors import ConfigError
from gemmery.kernels.config import Config
from gemmery.kernels.epilogue.base import Epilogue, Sink
from gemmery.kernels.epilogue.sinks import sink_of
from gemmery.kernels.mainloops.base import THRESHOLDS, Mainloop
from gemmery.kernels.mainloops.registry import complements_of, mainloops_for
from gemmery.kernels.schedulers.base import Scheduler
from gemmery.kernels.schedulers.cut import parts_of
from gemmery.kernels.schedulers.registry import cluster_scheduler_of, schedulers_of
from gemmery.kernels.spec import Parts
from gemmery.kernels.target import Target
from gemmery.lazy import keep
from gemmery.problem.problem import Problem
from gemmery.problem.view import WIDEST_ACCESS
from gemmery.selection.candidates import Candidates, candidates_of


class Outline(NamedTuple):
    """All that the estimate needs of an approach. It has no sizes, so that it can key the short lists."""

    candidates: Candidates
    placement: Placement
    parts_of_k: int | None
    """None leaves them to the scheduler."""
    swapped: bool


class Approach(NamedTuple):
    steps: Steps
    asked: Config
    """In the caller's orientation."""
    outline: Outline

    @property
    def swapped(self) -> bool:
        return self.outline.swapped

    @property
    def candidates(self) -> Candidates:
        return self.outline.candidates


class Approaches(NamedTuple):
    found: tuple[Approach, ...]
    """The first is the preferred one, and the others are rivals that the estimate may favour."""
    refusals: dict[str, str]
    """Why the mainloops before it in the order of preference could not run."""


MAX_KNOWN = 4096
_known: dict[tuple[Any, ...], Approaches] = {}
"""By `_likeness`. Only those that pack nothing, since a pack has sizes of its own."""


def approaches_of(problem: Problem, config: Config, target: Target) -> Approaches:
    """Raises with every mainloop's reason if none can obey the Config."""
    key = _likeness(problem), config, target
    if known := _known.get(key):
        oriented = {way.swapped: way.problem for way in orientations(problem)}
        found = [Approach(each.steps.on(oriented[each.swapped]), config, each.outline) for each in known.found]
        return Approaches(tuple(found), known.refusals)
    approaches = _search(problem, config, target)
    if not any(each.steps.packs for each in approaches.found):
        keep(_known, key, approaches, MAX_KNOWN)
    return approaches


def _likeness(problem: Problem) -> tuple[Any, ...]:
    """All of a problem but its sizes. Those count by their thresholds, and along memory by their alignment too."""
    views = problem.views()
    sizes = [bisect(THRESHOLDS, size) for size in (problem.m, problem.n, problem.k, problem.reuse_of_b, *problem.batch)]
    layouts = [(view.dtype, view.strides, view.misalignment, view.offset) for view in views]
    lines = [math.gcd(view.shape[at], WIDEST_ACCESS) for view in views for at in (-2, -1) if view.strides[at] == 1]
    operands = [
        (x.function, x.grain, x.gather and (x.gather.along_k, x.gather.indices.dtype, x.gather.indices.strides))
        for x in problem.operands
    ]
    options = problem.product, problem.program, problem.numbers, problem.precision, problem.batch_invariant
    return (
        *options,
        problem.product.k_grain(problem.k),
        len(problem.outs),
        len(views),
        *operands,
        *[b.coded for b in problem.bs],
        *sizes,
        *layouts,
        *lines,
    )


def _search(problem: Problem, config: Config, target: Target) -> Approaches:
    found: list[Approach] = []
    refusals: dict[str, str] = {}
    for mainloop in mainloops_for(problem, config):
        if found and not mainloop.rivals_packing:
            continue
        reasons = {}
        for way, (oriented, swapped) in enumerate(orientations(problem)):
            if found and way and not mainloop.gains_by_swapping:
                break
            more = _with_mainloop(oriented, swapped, mainloop, config, target, is_rival=bool(found))
            if isinstance(more, str):
                # The orientation that puts the caller's warps along the rows explains best, and else their own.
                across = config.warps and config.warps[not swapped] > 1 and mainloop.gains_by_swapping
                reasons[bool(across), swapped] = more
            else:
                found += more
        if not found:
            refusals[mainloop.name] = reasons[min(reasons)]
        elif problem.batch_invariant or not found[0].steps.packs:
            break
    if not found:
        listed = "".join(f"\n  {name}: {refusal}" for name, refusal in refusals.items())
        raise ConfigError(f"no mainloop can run {config} on {problem.a.view.dtype}:{listed}")
    problem, swapped = orientations(problem)[0]
    for mainloop in complements_of(problem, config, bool(found[0].steps.packs)):
        if mainloop.name != found[0].candidates.specs[0].config.mainloop:
            more = _with_mainloop(problem, swapped, mainloop, config, target, is_rival=True)
            found += [] if isinstance(more, str) else more
    return Approaches(tuple(found), refusals)


def _with_mainloop(
    problem: Problem, swapped: bool, mainloop: Mainloop, config: Config, target: Target, is_rival: bool
) -> list[Approach] | str:
    if isinstance(steps := mainloop.refusal(target) or rewrite(problem, mainloop), str):
        return steps
    first, *others = _schedulers(problem, config, mainloop, target)
    operands, epilogue = steps.operands, Epilogue.of(problem, sink_of(problem.product), first.has_tensor_maps)
    if problem.product.is_group and not (operands.is_aligned and epilogue.is_aligned):
        # A group needs a kernel for each class of its members, so they count as wholly aligned or not at all.
        operands, epilogue = operands.unaligned(), epilogue.unaligned()
    stores_well = epilogue.tma_columns and not any(arg.is_full for arg in epilogue.args)
    if is_rival and not (stores_well if mainloop.gains_by_swapping else not steps.packs):
        return []

    def with_sink(scheduler: Scheduler, sink: Sink) -> Candidates | str:
        own = epilogue if sink is epilogue.sink else Epilogue.of(problem, sink, scheduler.has_tensor_maps)
        parts, asked = Parts(operands, scheduler, own, target), config.transposed() if swapped else config
        return candidates_of(mainloop, parts, asked, problem.batch_invariant)

    def candidates(scheduler: Scheduler) -> Candidates | str:
        sink = epilogue.sink.for_split_tiles() if scheduler.leaves_partials else epilogue.sink
        found, other = with_sink(scheduler, sink), sink.for_any_tile()
        return (
            with_sink(scheduler, other) if other is not sink and (isinstance(found, str) or found.may_spill) else found
        )

    if isinstance(needed := candidates(first), str):
        return needed
    # The reduction of split tiles stores by rows, which is slow for column-major outputs.
    optional = map(candidates, [each for each in others if not (each.leaves_partials and epilogue.tma_columns)])
    usable = [each for each in optional if not isinstance(each, str) and not each.may_spill]
    parts_of_k, placement = parts_of(config.split_k) if config.split_k else None, steps.placement
    return [Approach(steps, config, Outline(each, placement, parts_of_k, swapped)) for each in (needed, *usable)]


def _schedulers(problem: Problem, config: Config, mainloop: Mainloop, target: Target) -> list[Scheduler]:
    if config.combiner == "cluster":
        return [cluster_scheduler_of(problem.product)]
    schedulers = schedulers_of(problem.product)
    if config.split_k or problem.batch_invariant:
        return [each for each in schedulers if each.leaves_partials == (config.split_k not in (None, 1))]
    if mainloop.splits_in_clusters(target) and not config.combiner:
        schedulers.append(cluster_scheduler_of(problem.product))
    return schedulers


def check_options(problem: Problem, config: Config) -> None:
    """Refuses the fields that mean nothing for this product."""
    obeyed, splits = (
        {name for each in schedulers_of(problem.product) for name in each.options},
        config.split_k not in (None, 1),
    )
    if (config.scheduler, config.sort_by_k) != (None, None) and "scheduler" not in obeyed:
        raise ConfigError("scheduler and sort_by_k are for grouped_matmul only")
    if config.prefetch and "prefetch" not in obeyed:
        raise ConfigError("prefetch is for matmul only")
    if splits and "split_k" not in obeyed and config.combiner != "cluster":
        raise ConfigError('split_k is for matmul only, unless it has combiner="cluster"')
    if problem.batch_invariant and config.combiner == "cluster" and not splits:
        raise ConfigError('a batch-invariant combiner="cluster" needs a fixed split_k: give that as well')
    if problem.batch_invariant and config.split_k == "stream":
        raise ConfigError('split_k="stream" cuts K by the number of tiles, so it cannot be batch invariant')
    if problem.batch_invariant and splits and not config.tile:
        raise ConfigError("a batch-invariant split_k needs a fixed tile: give tile as well")
