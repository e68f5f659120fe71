"""What gemmery needs of an array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn, Protocol

from gemmery.errors import DeviceError, DTypeError
from gemmery.problem.dtypes import DType


@dataclass(eq=False, slots=True)
class Layout:
    """All of an array but its address, as its library gives it. Never changed: freezing it would slow each new one."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    """Its address modulo 16."""
    device: Any


layout_of = lru_cache(maxsize=65536)(Layout)
"""Equal layouts are one object. So they are quick to compare, and a large group leaves no garbage to collect."""


Piece = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, its packed strides, and an offset in elements."""
Allocator = Callable[[Any], tuple[Any, int]]
"""Gives a packed array on the same device as its argument, and its address, which is a multiple of 16."""


class LayoutRules(Protocol):
    """How to read a library's Layouts."""

    strides_in_bytes: bool

    def __hash__(self) -> int: ...

    def gpu_index(self, device: Any) -> int | None:
        """None for the host."""


class ArrayLibrary(LayoutRules, Protocol):
    name: str

    def inspect(self, arrays: list[Any], first_output: int) -> tuple[list[Layout], list[int]]:
        """Layouts and addresses. An input that cannot be read as it lies is replaced, in `arrays`, by a copy."""

    def stream(self, gpu_index: int, /) -> int: ...

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Allocator: ...

    def cut(self, flat: Any, pieces: Sequence[Piece]) -> list[Any]:
        """Views of an array that `allocator` made."""

    def strided(self, flat: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """A view of a one-dimensional array, with strides that count its elements."""

    def assign(self, out: Any, values: Any) -> None: ...

    def written(self, outs: list[Any]) -> None:
        """Tells the library that the caller's arrays have changed."""


def refuse_foreign(array: object, framework: str) -> NoReturn:
    kind = f"{type(array).__module__}.{type(array).__name__}".removeprefix("builtins.")
    if kind in ("numpy.ndarray", "torch.Tensor", "cupy.ndarray"):
        raise DeviceError(f"a {kind} is mixed with {framework} arrays: give all arrays from one library, on one device")
    raise DTypeError(f"expected a plain {framework} array, like the first operand, not {kind}")
