"""Estimates kernels' times from a model of waves, tensor cores and memory. Nothing is timed at run time.

Each part of a kernel supplies its own terms, and this module puts them together. kernels/cost.py gives the units and
the axes. tools/fit.py fits the numbers in constants.json to tools/timings.json.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemmery.algorithms.steps import Placement
from gemmery.kernels.cost import Constants, Features, Shape, Situation, Terms, TileCost, soft_max, total
from gemmery.kernels.schedulers.cut import Cut
from gemmery.kernels.spec import KernelSpec
from gemmery.kernels.target import MEMORY_SPEEDS
from gemmery.problem.problem import MAX_EXTENT
from gemmery.selection.approaches import Outline

CYCLES_PER_MICROSECOND = 1700
FITTED_MEMORY_SPEED = MEMORY_SPEEDS[-1]
CONSTANTS_FILE = Path(__file__).with_name("constants.json")
"""By part and name, each constant's value and its meaning."""


def constants_of(table: Mapping[str, Mapping[str, Sequence[Any]]]) -> Constants:
    return Constants(
        **{part: Constants(**{name: row[0] for name, row in rows.items()}) for part, rows in table.items()}
    )


@cache
def fitted(memory_speed: int = FITTED_MEMORY_SPEED) -> Constants:
    constants = constants_of(json.loads(CONSTANTS_FILE.read_bytes()))
    constants.call.memory_rate *= memory_speed / FITTED_MEMORY_SPEED
    return constants


class Estimate(NamedTuple):
    terms: Terms
    """They add up to a call's time."""
    bounds: Terms
    """Of the product itself."""
    step_bounds: Terms
    """Of one K step."""

    @property
    def cycles(self) -> Any:
        """By kernel, cut and size."""
        return np.asarray(sum(self.terms.values()))[..., 0]


def estimate(
    spec: KernelSpec, kernels: Features, shape: Shape, cut: Cut, placement: Placement, constants: Constants
) -> Estimate:
    """`spec` is any one of the kernels, which all have its mainloop and its parts."""
    shape = spec.scheduler.seen_by_blocks(kernels, shape, cut)
    own, (down, across) = constants.call, spec.scheduler.estimated_grid(kernels, shape)
    tiles, lanes = down * across * shape.copies, np.ceil(kernels.clusters / kernels.resident)
    items, blocks = total(tiles) + cut.spans - cut.tiles, kernels.cluster_m * kernels.cluster_n
    running = np.minimum(items, kernels.clusters)
    situation = Situation(
        shape,
        (down, across),
        loaded_rows=kernels.m if spec.scheduler.cuts_rows else shape.m,
        items=items,
        in_step=np.where(cut.streams & (cut.tiles == tiles), 1, running),
        k_neighbours=(cut.runs > 1) & (cut.tiles < running / 2),
        alignments=(placement.a_alignment, placement.b_alignment),
    )
    cost = spec.tile_cost(kernels, situation, constants)
    inputs = shape.k * (shape.m * kernels.a_size + shape.n * kernels.b_size)
    traffic = total(shape.copies * (inputs + spec.epilogue.sink.traffic(kernels, shape, constants)))
    bounds = {
        "compute": _compute(cost, kernels, inputs, tiles, lanes, cut, own),
        "memory": traffic / own.memory_rate,
        "memory through few multiprocessors": traffic / (np.minimum(items, lanes) * blocks) / own.block_memory_rate,
    }
    terms = {
        **spec.start_terms(kernels, shape, constants),
        **placement.terms(shape, constants),
        "product": soft_max(own.overlap, *bounds.values()),
        **spec.scheduler.terms(kernels, situation, cut, constants),
        **spec.epilogue.sink.later_terms(shape, constants),
    }
    return Estimate(terms, bounds, cost.step_terms)


def _streamed_step(cost: TileCost, kernels: Features, inputs: Any, tiles: Any, cut: Cut, own: Constants) -> Any:
    """Spans at unrelated places along K share their operands only as far as the L2 cache holds all of them."""
    missed = 1 - own.cache_bytes / np.maximum(own.cache_bytes, inputs * np.sqrt(np.minimum(1, cut.tiles / tiles)))
    step_bytes = kernels.a_bytes * kernels.cluster_m + kernels.b_bytes * kernels.cluster_n
    return np.maximum(cost.step * own.streamed, missed * step_bytes * kernels.clusters / own.memory_rate)


def _compute(cost: TileCost, kernels: Features, inputs: Any, tiles: Any, lanes: Any, cut: Cut, own: Constants) -> Any:
    def waves(items: Any) -> Any:
        whole = np.floor(exact := items / lanes)
        rest = exact - whole
        return whole + (rest > 0) * (1 - own.idle_gain * (1 - rest))

    if tiles.shape[-1] > 1:
        longest = cost.tile.max(axis=-1, keepdims=True)
        return np.maximum(total(tiles * cost.tile) / lanes + own.imbalance * longest, longest) + cost.tail[..., :1]
    if not np.any(cut.tiles):
        return waves(tiles - cut.tiles) * cost.tile + cost.tail
    streamed_step = _streamed_step(cost, kernels, inputs, tiles, cut, own)
    span = np.ceil(cut.run_steps / np.maximum(1, cut.run_spans)) * np.where(cut.streams, streamed_step, cost.step)
    return waves(tiles - cut.tiles) * cost.tile + waves(cut.spans) * (span + cost.epilogue) + cost.tail


class Table(NamedTuple):
    """By kernel, cut of K and size."""

    cycles: Any
    """Infinite where the cut is not allowed."""
    parts_of_k: Any
    cut: Cut
    estimate: Estimate


def table_of(outline: Outline, shape: Shape, indices: Sequence[int] | None = None, memory_speed: int = 0) -> Table:
    """Of all an approach's kernels, or of those with these indices. Memory has its target's speed by default."""
    spec, kernels = outline.candidates.specs[0], outline.candidates.features
    kernels = kernels if indices is None else kernels.of_kernels(indices)
    down, across = spec.scheduler.estimated_grid(kernels, shape)
    tiles, steps = total(down * across * shape.copies), np.ceil(shape.k[..., :1] / kernels.k)
    parts, allowed = spec.scheduler.cuts(kernels, tiles, steps, outline.parts_of_k)
    cut = spec.scheduler.cut(tiles, steps, kernels.clusters, parts)
    allowed = allowed & (tiles <= MAX_EXTENT) & (cut.tiles * steps <= MAX_EXTENT)
    found = estimate(spec, kernels, shape, cut, outline.placement, fitted(memory_speed or spec.target.memory_speed))
    return Table(np.where(allowed[..., 0], found.cycles, np.inf), parts[..., 0], cut, found)
