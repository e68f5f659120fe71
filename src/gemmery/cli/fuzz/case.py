"""A call, with descriptions in place of its arrays and functions. Its repr is Python that rebuilds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gemmery import ops, reduce
from gemmery.api.quantizing import quantize
from gemmery.problem.operands import Gathered, Mapped, Scaled

SCALES, REALS, PERMUTATION = "scales", "reals", "permutation"
Fill = int | str | range | tuple[int, ...] | None
Viewer = Callable[["Array"], NDArray[Any]]
_GEMMERYS_NAMES = {"ops": ops, "reduce": reduce, "quantize": quantize}


def brief_repr(described: Any, positional: int) -> str:
    """Of a dataclass, without the fields that have their defaults."""
    values = [(field, getattr(described, field.name)) for field in fields(described)]
    named = [f"{field.name}={value!r}" for field, value in values[positional:] if value != field.default]
    return f"{type(described).__name__}({', '.join([*(repr(value) for _, value in values[:positional]), *named])})"


@dataclass(frozen=True, repr=False)
class Array:
    """Equal descriptions within a call are one array."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    offset: int = 0
    """How many elements the first one lies past a multiple of 256 bytes."""
    fill: Fill = None
    """Random integers up to this magnitude or from this range, the values themselves, or None for guards.

    SCALES gives powers of two, REALS numbers of many magnitudes, and PERMUTATION one along the last axis.
    """
    nans: int = 0
    """How many random elements are NaN, or in an integer type huge."""
    seed: int = 0
    ramp: tuple[int, int] | None = None
    """An axis and an exponent e. Along that axis, the values are multiplied by powers of two from 2⁻ᵉ to 2ᵉ."""

    def __repr__(self) -> str:
        return brief_repr(self, 3)


class Derived(ABC):
    """An operand that is made from Arrays."""

    @abstractmethod
    def arrays(self) -> list[Array]: ...

    @abstractmethod
    def realised(self, view: Viewer) -> Any: ...

    def for_reference(self, view: Viewer) -> Any:
        return self.realised(view)

    def fill(self, view: Viewer) -> None:  # noqa: B027
        """Writes what its Arrays' own fills cannot describe."""


@dataclass(frozen=True, repr=False)
class Transposed(Derived):
    """The same memory, with the last two axes exchanged."""

    array: Array

    def arrays(self) -> list[Array]:
        return [self.array]

    def realised(self, view: Viewer) -> NDArray[Any]:
        return view(self.array).swapaxes(-1, -2)

    def __repr__(self) -> str:
        return brief_repr(self, 1)


@dataclass(frozen=True, repr=False)
class Function:
    """The text of a lambda. `ops`, `reduce` and `quantize` are gemmery's for a kernel, and NumPy for the reference."""

    text: str

    def __repr__(self) -> str:
        return brief_repr(self, 1)


class Case(NamedTuple):
    product: Callable[..., Any]
    """One of the four products, or gm.quantize."""
    operands: tuple[Any, ...]
    keywords: dict[str, Any]

    def with_keywords(self, **more: Any) -> Case:
        return self._replace(keywords=self.keywords | more)

    def run(self, view: Viewer) -> Any:
        """Calls gemmery as a user would."""
        product, operands, keywords = self._made_real(view, _GEMMERYS_NAMES, lambda leaf, view: leaf.realised(view))
        return product(*operands, **keywords)

    def for_reference(self, view: Viewer, names: Mapping[str, Any]) -> Case:
        return self._made_real(view, names, lambda leaf, view: leaf.for_reference(view))

    def _made_real(self, view: Viewer, names: Mapping[str, Any], derive: Callable[[Derived, Viewer], Any]) -> Case:
        @cache  # Products tell by identity whether operands share a function or an order.
        def real(leaf: Any) -> Any:
            if isinstance(leaf, Function):
                return eval(leaf.text, dict(names))
            return view(leaf) if isinstance(leaf, Array) else derive(leaf, real)

        described = Array, Derived, Function
        parts = _mapped(lambda leaf: real(leaf) if isinstance(leaf, described) else leaf, self[1:])
        return Case(self.product, *parts)

    def script(self, device: object) -> str:
        """A program that checks this case alone."""
        name = self.product.__name__
        arguments = [repr(device), name, *map(repr, self.operands), *(f"{k}={v!r}" for k, v in self.keywords.items())]
        return (
            f"from gemmery import Config, Gathered, Mapped, Scaled, {name}\n"
            "from gemmery.cli.fuzz import Array, Device, Function, Transposed, Weight, check\n\n"
            "check(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")\n"
        )


def leaves_in(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, value)
    return leaves


def arrays_in(value: Any) -> list[Array]:
    found = [each for leaf in leaves_in(value) for each in (leaf.arrays() if isinstance(leaf, Derived) else [leaf])]
    return [each for each in found if isinstance(each, Array)]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    match value:
        case list() | tuple():
            return type(value)([_mapped(change, item) for item in value])
        case dict():
            return {key: _mapped(change, item) for key, item in value.items()}
        case Scaled():
            return Scaled(change(value.values), change(value.scale))
        case Mapped():
            return Mapped(change(value.values), change(value.function))
        case Gathered():
            return Gathered(change(value.values), change(value.index), axis=value.axis)
    return change(value)
