"""Draws the text of element-wise functions whose results are exact in f32."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from gemmery.cli.fuzz.reference import ACTIVATIONS

TIMES = "({0}) * {1}"
_ACTIVATIONS = tuple(f"ops.{name}(({{}}) * 0.125)" for name in ACTIVATIONS)


class Grammar(NamedTuple):
    """Templates. The defaults are for real values."""

    maps: tuple[str, ...] = ("ops.relu(x)", "-x", "x + 1", "1 - ops.abs(x)")
    """Of A or B."""
    unary: tuple[str, ...] = ("ops.relu({})", "ops.abs({})", "ops.clamp({}, -20, 30)", "-({})", "({}) * 0.5", "{} + 1")
    binary: tuple[str, ...] = (
        "{0} + {1}",
        "{0} - {1}",
        TIMES,
        "ops.maximum({0}, {1})",
        "ops.minimum({0}, 4 * {1})",
        "ops.where({1} > 0, {0}, {1})",
    )
    small: str = "ops.clamp({}, -3, 3)"
    """Makes a sum so small that its product with another is exact."""
    inexact: tuple[str, ...] = _ACTIVATIONS
    """These can only come last."""


class Epilogue(NamedTuple):
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    multiplies: bool = False
    """Whether it multiplies its parameters, which leaves no bits for wide inputs."""

    @property
    def text(self) -> str | None:
        """None where the call needs no epilogue."""
        if self.results == self.parameters:
            return None
        returned = f"({', '.join(self.results)})" if self.results[1:] else self.results[0]
        return f"lambda {', '.join(self.parameters)}: {returned}"


def draw_epilogue(random: Random, grammar: Grammar, products: int, args: int) -> Epilogue:
    sums = tuple(f"sum{index}" for index in range(products))
    if not args and random.random() < 0.6:
        return Epilogue(sums, sums)
    names = *sums, *(f"arg{index}" for index in range(args))
    value, multiplies = _combined(random, grammar, names, products)
    if random.random() < 0.5:
        value = random.choice(grammar.unary).format(value)
    if grammar.inexact and random.random() < 0.25:
        value = random.choice(grammar.inexact).format(value)
    return Epilogue(names, (value, sums[0]) if random.random() < 0.2 else (value,), multiplies)


def _combined(random: Random, grammar: Grammar, names: Sequence[str], products: int) -> tuple[str, bool]:
    """With one multiplication at most, since each takes a few more bits."""
    value, multiplies = names[0], False
    for index, name in enumerate(names[1:], 1):
        template = random.choice([each for each in grammar.binary if not (multiplies and each is TIMES)])
        multiplies |= template is TIMES
        value = template.format(value, grammar.small.format(name) if template is TIMES and index < products else name)
    return value, multiplies
