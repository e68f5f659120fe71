"""A call of a product, with descriptions in place of its arrays and functions. Its repr is Python that rebuilds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from gemmery.problem.operands import Mapped, Scaled

SCALES = "scales"
Fill = int | str | tuple[int, ...] | None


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
    """Random integers up to this magnitude, SCALES for powers of two, the values themselves, or None for guards."""
    nans: int = 0
    """How many random elements are NaN."""
    seed: int = 0

    def __repr__(self) -> str:
        given = [f"{f.name}={value!r}" for f in fields(self)[3:] if (value := getattr(self, f.name)) != f.default]
        return f"Array({', '.join([repr(self.dtype), str(self.shape), str(self.strides), *given])})"


@dataclass(frozen=True)
class Function:
    """The text of a lambda, in which `ops` is gm.ops for the kernel and plain NumPy for the reference."""

    text: str

    def using(self, ops: object) -> Any:
        return eval(self.text, {"ops": ops})

    def __repr__(self) -> str:
        return f"Function({self.text!r})"


class Case(NamedTuple):
    product: Callable[..., Any]
    operands: tuple[Any, ...]
    keywords: dict[str, Any]

    def realised(self, array: Callable[[Array], Any], ops: object) -> Case:
        """With real arrays and functions."""
        functions: dict[Function, Any] = {}

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Function):
                return functions.setdefault(leaf, leaf.using(ops))
            return array(leaf) if isinstance(leaf, Array) else leaf

        return Case(self.product, *_mapped(real, (self.operands, self.keywords)))

    def script(self, device: object) -> str:
        """A program that checks this case alone."""
        name = self.product.__name__
        arguments = [repr(device), name, *map(repr, self.operands), *(f"{k}={v!r}" for k, v in self.keywords.items())]
        return (
            f"from gemmery import Config, Mapped, Scaled, {name}\n"
            "from gemmery.cli.fuzz import Array, Device, Function, check\n\n"
            "check(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")\n"
        )


def arrays_in(value: Any) -> list[Array]:
    leaves: list[Any] = []
    _mapped(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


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
    return change(value)
