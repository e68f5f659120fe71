"""Chooses the kernels of a complex or an emulated product, and whether to emulate at all."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from gemmery.algorithms.induced import recipe as recipes
from gemmery.algorithms.induced.complex_by_real import by_real
from gemmery.algorithms.induced.emulated import can_emulate, emulate
from gemmery.algorithms.induced.recipe import Recipe
from gemmery.errors import ConfigError
from gemmery.kernels.config import Config
from gemmery.kernels.launch import LaunchList
from gemmery.kernels.target import Target
from gemmery.problem.dtypes import F64
from gemmery.problem.problem import EMULATED, Problem
from gemmery.selection.choice import Choice
from gemmery.selection.estimate import fitted

GAIN = 0.85
"""Emulation must be estimated at no more than this share of the native time, since its products run hotter."""
MIN_SIDE = 32
"""With a smaller M or N, the guard's pass over the other operand takes as long as the native product."""
HOST_CYCLES = 8000
"""What a launch costs the host. Outside a graph, the GPU waits for that."""
WEAK_F64_RATE = 2
"""The multiply-adds in a cycle of one multiprocessor where f64 is weak. The cost model has Hopper's rate."""

Chooser = Callable[[Problem, Config], Choice]


@dataclass(eq=False)
class Induced(Choice):
    """It describes the first of its products' kernels, and emits all its launches."""

    launches: LaunchList

    def emit(self, launches: LaunchList) -> None:
        """What other choices of a call keep in the workspace is spent before these launches start."""
        launches.in_order += self.launches.in_order
        launches.workspace_bytes = max(launches.workspace_bytes, self.launches.workspace_bytes)


def _natively(recipe: Recipe[Choice], problem: Problem) -> None:
    if problem.element.part:
        by_real(recipe, problem)
    else:
        recipe.multiply(replace(problem, precision=None))


def _native_cycles(problem: Problem, recipe: Recipe[Choice], target: Target) -> float:
    if problem.compute is not F64 or target.has_strong_f64:
        return recipe.cycles
    work = problem.matrices * problem.m * problem.n * problem.k * len(problem.bs) * (1 + bool(problem.element.part))
    return max(recipe.cycles, work / (1 + problem.product.is_symmetric) / (WEAK_F64_RATE * target.sms))


def choose_induced(problem: Problem, config: Config, target: Target, choose: Chooser) -> Choice:
    """A Config is for the products of the pieces where those pay and it fits them, and otherwise for the native one."""
    unasked, constants = Config(), fitted(target.memory_speed)

    def native(asked: Config) -> Recipe[Choice]:
        _natively(recipe := Recipe(lambda part: choose(part, asked), constants), problem)
        return recipe

    def emulated(asked: Config, plain: Recipe[Choice]) -> Recipe[Choice]:
        recipe = Recipe(lambda part: choose(part, asked), constants)

        def natively() -> None:
            recipe.choose = lambda part: choose(part, unasked)
            _natively(recipe, problem)

        emulate(recipe, problem, plain.products[0].spec, natively)
        return recipe

    found = None
    if problem.precision == EMULATED and min(problem.m, problem.n) >= MIN_SIDE and can_emulate(problem, target):
        plain = native(unasked)
        own, limit = emulated(unasked, plain), max(recipes.MAX_WORKSPACE, plain.launches.workspace_bytes)
        cycles = max(own.cycles, HOST_CYCLES * len(own.launches.in_order))
        pays = cycles <= GAIN * _native_cycles(problem, plain, target) and own.launches.workspace_bytes <= limit
        if config == unasked:
            found = own if pays else plain
        elif pays and not config.accumulator:
            with suppress(ConfigError):
                found = emulated(config, plain)
    found = found or native(config)
    return Induced(**vars(found.products[0]), launches=found.launches)
