"""Gives a recipe a Config from the planner's candidates, and draws many cases that all use that one kernel.

A case is planned before it is accepted, and drawn again, less daringly, if it would cost a compile.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

from gemmery.api.products import matmul
from gemmery.cli.fuzz.calls import Builder, Sizes
from gemmery.cli.fuzz.case import Array, Case
from gemmery.cli.fuzz.families import registry
from gemmery.cli.fuzz.machine import Device
from gemmery.cli.fuzz.planning import plan
from gemmery.cli.fuzz.recipes import Scope, draw_recipe, weighted
from gemmery.cli.fuzz.sizes import usual_sizes, varied_sizes
from gemmery.errors import ConfigError
from gemmery.kernels.config import MAINLOOP_NAMES, MAX_CLUSTER, Config
from gemmery.kernels.mainloops.warp_instructions import MMA_INSTRUCTIONS

DARING = (0.8, 0.6, 0.4, 0.3, 0.2, 0.1, *[0.0] * 10)
"""Of each attempt at a case."""
CROWDED_EVERY = 24
"""One case in so many has more tiles than the whole device has blocks."""
ATTEMPTS_AT_A_TURN = 20
"""After so many recipes that the planner refuses, a family tries its next variant."""
_ANY_TILE = 128, 128, 128


class Draw(NamedTuple):
    """With the device's target, this fixes a recipe's cases."""

    seed: str
    device: Device
    family: str
    turn: int = 0
    among: tuple[str, ...] = ()
    """The families that may join it."""
    mainloop: str | None = None


class Trial(NamedTuple):
    case: Case
    device: Device
    products: frozenset[str] = frozenset()
    helpers: frozenset[str] = frozenset()
    """Digests of the kernels that multiply, and of the others."""
    planned: bool = True


class _Series:
    """A recipe with its families, its Config and its first trial. Raises ConfigError if the planner refuses it."""

    def __init__(self, draw: Draw, turn: int, random: Random) -> None:
        self.random, self.families, scope = random, registry.drawn(random, draw.family, turn, draw.among), Scope()
        for family in self.families:
            scope = family.scope(scope)
        self.recipe = draw_recipe(random, scope)
        for family in self.families:
            self.recipe = family.recipe(self.recipe)
        self.device = replace(draw.device, sms=self.recipe.bounds.sms) if self.recipe.bounds.sms else draw.device
        self.usual = usual_sizes(self.recipe, random)
        case = self._case(self.usual, 0)
        self.config = self._config(case, draw.mainloop) if self.families[0].multiplies else None
        if draw.mainloop and not self.config:
            raise ConfigError("it has no mainloop")
        self.first = self._trial(case, self.config, self.device)

    def _case(self, sizes: Sizes, daring: float) -> Case:
        return Builder(self.recipe, self.families, self.random, daring).case(sizes)

    def _trial(self, case: Case, config: Config | None, device: Device) -> Trial:
        """Raises ConfigError if the planner refuses. Any other error is a fault, which running the trial reports."""
        case = case.with_keywords(config=config) if config else case
        try:
            planned = plan(case, device.target)
        except ConfigError:
            raise
        except Exception:
            return Trial(case, device, planned=False)
        if not all(family.accepts(planned) for family in self.families):
            raise ConfigError("the planner does not choose it")
        return Trial(case, device, *planned.digests())

    def _config(self, case: Case, mainloop: str | None) -> Config:
        """Any candidate, however slow. Some wishes bring out those that the planner offers only on request."""
        random = self.random
        wish = Config(
            mainloop=mainloop or weighted(random, {None: 7, **dict.fromkeys(MAINLOOP_NAMES, 1)}),
            accumulator=self.recipe.accumulator,
            stages=weighted(random, {None: 12, 2: 1, 3: 1, 5: 1}),
            cluster=weighted(random, {None: 20, (2, 1): 1, (1, 2): 1, (2, 2): 1}),
        )
        for family in self.families:
            wish = family.wish(wish)
        try:
            choices = plan(case.with_keywords(config=wish), self.device.target).choices
        except ConfigError:
            raise
        except Exception:
            return wish  # Running it reports the fault.
        if not choices:
            raise ConfigError("this case needs no mainloop")
        candidates = [choice.config for choice in choices[0].rivals()]
        splits = random.random() < 0.4
        config = random.choice([config for config in candidates if (config.split_k != 1) == splits] or candidates)
        return self._with_any_instruction(case, config)

    def _with_any_instruction(self, case: Case, config: Config) -> Config:
        """The planner offers each tile with one mma.sync instruction, but obeys a Config that names another."""
        shapes = sorted({each.shape for each in MMA_INSTRUCTIONS})
        if config.instruction in shapes:
            for shape in Random(repr(config)).sample(shapes, len(shapes)):
                with contextlib.suppress(ConfigError):
                    self._trial(case, other := replace(config, instruction=shape), self.device)
                    return other
        return config

    def _with_run_time_fields(self, daring: float) -> Config | None:
        if not (config := self.config):
            return None
        random = self.random
        fields: dict[str, Any] = {"band": random.choice((config.band, 1, 2, 3, 5))}
        if config.prefetch is not None:
            fields["prefetch"] = random.choice((0, 1, 100))
        if self.recipe.product == "grouped" and config.scheduler:
            fields |= {"scheduler": random.choice((None, "device", "host")), "sort_by_k": random.random() < 0.5}
        if config.split_k not in (None, 1) and daring:
            splits = range(2, MAX_CLUSTER + 1) if config.combiner else (2, 3, 4, 7, 16, "stream", "stream")
            fields["split_k"] = random.choice(splits)
        return replace(config, **fields)

    def attempts(self, is_crowded: bool) -> Iterator[Trial]:
        """At one case, each less daring than the last."""
        random, device, config, few = self.random, self.device, self.config, self.recipe.bounds.sms
        tile, blocks = (config and config.tile) or _ANY_TILE, (*((config and config.cluster) or (1, 1)), 1)
        sides = [side * count for side, count in zip(tile, blocks, strict=True)]
        # With few multiprocessors, a block takes several whole tiles even of a small product.
        if few or not (is_crowded or random.random() < 0.6):
            device = replace(device, sms=random.randint(1, few or 8))
        device = replace(device, seed=random.randrange(100)) if device.name == "emulator" else device
        crowd = device.target.sms * (is_crowded and not few)
        for daring in DARING:
            case = self._case(varied_sizes(self.recipe, random, sides, daring, crowd), daring)
            with contextlib.suppress(ConfigError):
                yield self._trial(case, self._with_run_time_fields(daring), device)
        with contextlib.suppress(ConfigError):
            yield self._trial(self._case(self.usual, 0), config, device)


def _series(draw: Draw, attempts: int | None = None) -> _Series:
    """Raises the last refusal after so many attempts."""
    random = Random(draw.seed)
    for attempt in itertools.count():
        try:
            return _Series(draw, draw.turn + attempt // ATTEMPTS_AT_A_TURN, random)
        except ConfigError:
            if attempt == attempts:
                raise
    raise AssertionError


def check_mainloop(device: Device, mainloop: str | None) -> None:
    """Raises the reason if the device has no such mainloop."""
    operands = Array("f16", (64, 64), (64, 1)), Array("e4m3", (64, 64), (1, 64))
    plan(Case(matmul, operands, {"config": Config(mainloop=mainloop)}), device.target)


def can_draw(family: str, device: Device, mainloop: str | None) -> bool:
    """`trials` never ends for a family that cannot run there."""
    try:
        _series(Draw(family, device, family, mainloop=mainloop), 8 * ATTEMPTS_AT_A_TURN)
    except ConfigError:
        return False
    return True


def trials(draw: Draw) -> Iterator[Trial]:
    """Of one recipe, without end."""
    series = _series(draw)
    yield (first := series.first)
    helpers = first.helpers
    max_helpers = len(helpers) + max(family.spare_helpers for family in series.families)
    for index in itertools.count(1):
        may_be_empty = series.random.random() < 0.25  # An empty case fits every kernel, and would crowd out the others.
        fitting = (
            trial
            for trial in series.attempts(index % CROWDED_EVERY == 3)
            if ((trial.products if first.products else trial.helpers) or may_be_empty or not trial.planned)
            and trial.products <= first.products
            and len(helpers | trial.helpers) <= max_helpers
        )
        trial = next(fitting, first)
        helpers |= trial.helpers
        yield trial
