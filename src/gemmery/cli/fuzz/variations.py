"""Gives a recipe a Config from the planner's candidates, and draws many cases that all use that one kernel.

A case is planned before it is accepted, and drawn again, less daringly, if it would cost a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import Any, NamedTuple

from gemmery.api.products import matmul
from gemmery.cli.fuzz.arena import Arena
from gemmery.cli.fuzz.calls import Builder, Sizes
from gemmery.cli.fuzz.case import Array, Case
from gemmery.cli.fuzz.machine import Device
from gemmery.cli.fuzz.recipes import Recipe, draw_recipe, weighted
from gemmery.cli.fuzz.sizes import usual_sizes, varied_sizes
from gemmery.errors import ConfigError
from gemmery.interop import describe
from gemmery.kernels.config import MAINLOOP_NAMES, Config
from gemmery.kernels.emit import source_of
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.source import Source
from gemmery.runtime.request import validate
from gemmery.selection.choice import Choice
from gemmery.selection.select import emit, select

DARING = (0.8, 0.6, 0.4, 0.3, 0.2, 0.1, *[0.0] * 10)
"""Of each attempt at a case."""
SPARE_HELPERS = 1
"""How many kernels that pack, upload or reduce a recipe may add to those of its first case."""
CROWDED_EVERY = 24
"""One case in so many has more tiles than the whole device has blocks."""


class Trial(NamedTuple):
    case: Case
    device: Device
    products: frozenset[str] = frozenset()
    helpers: frozenset[str] = frozenset()
    """Digests of the kernels that multiply, and of the others."""
    planned: bool = True


@lru_cache(maxsize=256)
def _digest(source: Source) -> str:
    return hashlib.sha256(source.text().encode()).hexdigest()[:16]


def _planned(case: Case, config: Config, device: Device) -> tuple[list[Choice], LaunchList]:
    job = validate(describe(Arena(case).call(), "check"))
    choices = select(job, config, device.target)
    return choices, emit(job, choices)


def _trial(case: Case, config: Config, device: Device) -> Trial:
    """Raises ConfigError if the planner refuses. Any other error is a fault, which running the trial reports."""
    case = case._replace(keywords=case.keywords | {"config": config})
    try:
        choices, launches = _planned(case, config, device)
    except ConfigError:
        raise
    except Exception:
        return Trial(case, device, planned=False)
    products = frozenset(_digest(source_of(choice.spec)) for choice in choices)
    return Trial(case, device, products, frozenset(_digest(launch.source) for launch in launches) - products)


def _config(recipe: Recipe, case: Case, random: Random, device: Device, mainloop: str | None) -> Config:
    """Any candidate, however slow. Some wishes bring out those that the planner offers only on request."""
    wish = Config(
        mainloop=mainloop or weighted(random, {None: 7, **dict.fromkeys(MAINLOOP_NAMES, 1)}),
        accumulator=recipe.accumulator,
        stages=weighted(random, {None: 12, 2: 1, 3: 1, 5: 1}),
        cluster=weighted(random, {None: 20, (2, 1): 1, (1, 2): 1, (2, 2): 1}),
    )
    try:
        choices, _ = _planned(case, wish, device)
    except ConfigError:
        raise
    except Exception:
        return wish  # Running it reports the fault.
    if not choices:
        raise ConfigError("this case needs no mainloop")
    candidates = [choice.config for choice in choices[0].rivals()]
    splits = random.random() < 0.4
    return random.choice([config for config in candidates if (config.split_k != 1) == splits] or candidates)


def _with_run_time_fields(config: Config, recipe: Recipe, random: Random, daring: float) -> Config:
    fields: dict[str, Any] = {"band": random.choice((config.band, 1, 2, 3, 5))}
    if config.prefetch is not None:
        fields["prefetch"] = random.choice((0, 1, 100))
    if recipe.product == "grouped":
        fields |= {"scheduler": random.choice((None, "device", "host")), "sort_by_k": random.random() < 0.5}
    if config.split_k not in (None, 1) and daring:
        fields["split_k"] = random.choice((2, 3, 4, 7) if config.combiner else (2, 3, 4, 7, 16, "stream", "stream"))
    return replace(config, **fields)


def _first(random: Random, device: Device, mainloop: str | None) -> tuple[Recipe, Sizes, Trial]:
    # If the device has no such mainloop, this raises the reason, where the loop below would never end.
    operands = Array("f16", (64, 64), (64, 1)), Array("e4m3", (64, 64), (1, 64))
    _planned(Case(matmul, operands, {}), Config(mainloop=mainloop), device)
    while True:
        recipe = draw_recipe(random)
        sizes = usual_sizes(recipe, random)
        case = Builder(recipe, random, 0).case(sizes)
        with contextlib.suppress(ConfigError):
            return recipe, sizes, _trial(case, _config(recipe, case, random, device, mainloop), device)


def trials(seed: str, device: Device, mainloop: str | None) -> Iterator[Trial]:
    """Of one recipe, without end. They depend only on the arguments and the device's target."""
    random = Random(seed)
    recipe, usual, first = _first(random, device, mainloop)
    yield first
    config, helpers = first.case.keywords["config"], first.helpers
    tile = [side * blocks for side, blocks in zip(config.tile, (*(config.cluster or (1, 1)), 1), strict=True)]

    def attempts(crowd: int) -> Iterator[Trial]:
        # With few multiprocessors, a block takes several whole tiles even of a small product.
        where = device if crowd or random.random() < 0.6 else replace(device, sms=random.randint(1, 8))
        where = replace(where, seed=random.randrange(100)) if device.name == "emulator" else where
        for daring in DARING:
            case = Builder(recipe, random, daring).case(varied_sizes(recipe, random, tile, daring, crowd))
            with contextlib.suppress(ConfigError):
                yield _trial(case, _with_run_time_fields(config, recipe, random, daring), where)
        with contextlib.suppress(ConfigError):
            yield _trial(Builder(recipe, random, 0).case(usual), config, where)

    for index in itertools.count(1):
        may_be_empty = random.random() < 0.25  # An empty case fits every kernel, and would crowd out the others.
        fitting = (
            trial
            for trial in attempts(device.target.sms * (index % CROWDED_EVERY == 3))
            if (trial.products or may_be_empty or not trial.planned)
            and trial.products <= first.products
            and len(helpers | trial.helpers) <= len(first.helpers) + SPARE_HELPERS
        )
        trial = next(fitting, first)
        helpers |= trial.helpers
        yield trial
