"""Draws sizes: near the edges of a tile, degenerate at times, and small enough for a quick reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

from gemmery.cli.fuzz.calls import Sizes
from gemmery.cli.fuzz.recipes import Recipe, weighted
from gemmery.problem.arithmetic import round_up

CROWDED_ELEMENTS = 3_000_000
"""Of A, B and the result together."""
LONGEST_K, LONGEST_SHORT_K = 2048, 512
"""Up to here sums are exact, the second in a recipe with short sums."""
MAX_MEMBERS = 70
"""More than two windows of a block's search through a group."""


def _in_class(extent: int, step: int) -> int:
    """The next extent that has the alignment which a recipe asks for."""
    return round_up(extent, 16) if step == 16 else (extent // step | 1) * step if step else 1


def _bounded(recipe: Recipe, extents: Sequence[int]) -> list[int]:
    """Those outside the recipe's bounds wrap around."""
    limits = zip(extents, recipe.bounds.min, recipe.bounds.max, strict=True)
    return [extent if low <= extent <= high else low + extent % (high - low) for extent, low, high in limits]


def _between(random: Random, low: float, high: float) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _batch(recipe: Recipe, count: int, random: Random) -> tuple[int, ...]:
    if recipe.product == "batched":
        return (count, *(random.randint(2, 3) for _ in range(recipe.batch_rank - 1)))
    return () if recipe.product in ("dense", "grouped") else (count,)


def _elements(recipe: Recipe, sizes: Sizes) -> int:
    count, outputs = math.prod(sizes.batch), len(recipe.outs)
    copies = {"ragged rows": (1, count, 1), "batched": (count, count, count)}.get(recipe.product, (1, 1, count))
    return sum(
        copies[0] * m * k + copies[1] * k * n * len(recipe.bs) + copies[2] * m * n * outputs
        for m, n, k in sizes.members
    )


def usual_sizes(recipe: Recipe, random: Random) -> Sizes:
    """Nothing is degenerate that the recipe does not make so. These choose the recipe's kernel."""
    extents = _between(random, 40, 300), _between(random, 40, 300), random.randint(130, 400)
    m, n, k = map(_in_class, _bounded(recipe, extents), recipe.steps)
    n = m if recipe.bounds.square else n
    count = min(k, 2) if recipe.product == "partitioned" else 2
    return Sizes(_batch(recipe, count, random), [(m, n, k)] * (2 if recipe.product == "grouped" else 1))


def _extent(random: Random, tile: int, most: int) -> int:
    match weighted(random, {"empty": 1, "one": 2, "edge": 12, "any": 25}):
        case "empty":
            return 0
        case "one":
            return 1
        case "edge":
            return min(most, max(1, tile * random.randint(1, 4) + random.choice((-8, -1, 0, 0, 1, 8))))
    return random.randint(1, _between(random, min(tile, most), most))


def varied_sizes(recipe: Recipe, random: Random, tile: Sequence[int], daring: float, crowd: int = 0) -> Sizes:
    """Each axis leaves its class of alignment with the chance `daring`. A `crowd` is how many tiles to exceed."""
    longest = (max(4 * tile[0], 400), max(4 * tile[1], 400), LONGEST_SHORT_K if recipe.short_sums else LONGEST_K)
    free = [random.random() < daring for _ in "MNK"]
    bounds, shrink = recipe.bounds, 1.0
    while True:
        count = weighted(random, {0: 1, 1: 2, random.randint(2, 6): 24, random.randint(7, MAX_MEMBERS): 3})
        axis = random.choice([axis for axis in (0, 1) if recipe.steps[axis]] or [0])
        many = crowd and recipe.product not in ("dense", "grouped") and random.random() < 0.5
        count = round(crowd * random.uniform(1.1, 3)) if many else count
        count = min(count, bounds.matrices, bounds.members if recipe.product == "grouped" else count)
        members: list[tuple[int, int, int]] = []
        for _ in range(max(count, 1) if recipe.product == "grouped" else 1):
            # Many matrices, or a long one, must be thin.
            thin = shrink * (0.1 if crowd or count > 6 else 1)
            extents = [
                _extent(random, side, max(2, int(most * thin))) for side, most in zip(tile, longest, strict=True)
            ]
            if crowd and not many and not members:
                extents[axis] = round(tile[axis] * crowd * random.uniform(1.1, 2.2) * shrink)
            m, n, k = (
                extent if loose and step else _in_class(extent, step) * (extent > 0 or not step)
                for extent, step, loose in zip(_bounded(recipe, extents), recipe.steps, free, strict=True)
            )
            members.append((m, m if bounds.square else n, k))
        if recipe.product == "partitioned":
            members, count = [(*members[0][:2], max(k, 1))], max(1, min(count, k))
        sizes = Sizes(_batch(recipe, count, random), members)
        if _elements(recipe, sizes) <= (CROWDED_ELEMENTS if crowd else bounds.elements):
            return sizes
        shrink *= 0.95
