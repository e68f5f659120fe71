"""The families, and which of them each recipe has."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

from gemmery.cli.fuzz.families.base import Family
from gemmery.cli.fuzz.families.emulated import Emulated
from gemmery.cli.fuzz.families.gathered import Gather
from gemmery.cli.fuzz.families.kernels import Cluster, Streaming
from gemmery.cli.fuzz.families.lowbit import LowBitWeights
from gemmery.cli.fuzz.families.quantized import Quantize, QuantizedResult
from gemmery.cli.fuzz.families.reduced import Reduce
from gemmery.cli.fuzz.families.symmetric import Hermitian, Symmetric
from gemmery.cli.fuzz.families.types import Complex, Promoted
from gemmery.errors import ConfigError

FAMILIES: dict[str, type[Family]] = {
    each.name: each
    for each in (
        *(Family, Complex, Promoted, LowBitWeights, Emulated, Gather, Symmetric, Hermitian),
        *(Reduce, Quantize, QuantizedResult, Streaming, Cluster),
    )
}
"""Those that share a recipe change it in this order."""
PAIRED = 0.35
"""The chance that a recipe has a second family."""


def named(options: Sequence[str]) -> tuple[str, ...]:
    """Each option may hold several, with commas between them."""
    names = {name.strip().lower() for option in options for name in option.split(",")}
    for name in sorted(names.difference(FAMILIES)):
        raise ConfigError(f"there is no family {name!r}: use one of {', '.join(FAMILIES)}")
    return tuple(name for name in FAMILIES if name in names)


def rota(names: Sequence[str]) -> list[str]:
    """Each as often as its share, and all once before any comes again."""
    rounds = max(FAMILIES[name].share for name in names)
    return [name for done in range(rounds) for name in names if FAMILIES[name].share > done]


def drawn(random: Random, name: str, turn: int, among: Sequence[str]) -> list[Family]:
    """The one that is named, and at times another."""
    turns = {name: turn}
    others = [other for other in among if not FAMILIES[other].owns & FAMILIES[name].owns]
    if others and random.random() < PAIRED:
        turns[random.choices(others, [FAMILIES[other].share for other in others])[0]] = random.randrange(1000)
    return [family(random, turns[own]) for own, family in FAMILIES.items() if own in turns]
