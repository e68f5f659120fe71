"""Changes a module's class in place, as to a subclass that keeps its name and can be pickled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Wrap = Callable[[Any, Forward], Forward]
"""From a class and its own `forward` to the new one. It must be a function of a module, for pickle to find."""


def subclass_with(wrap: Wrap, own: Any) -> type:
    """transformers and accelerate find their blocks by the name."""
    return _subclass(wrap, own, own.forward)


@cache
def _subclass(wrap: Wrap, own: Any, own_forward: Forward) -> type:
    return _named_like((own,), _new, wrap, forward=wraps(own_forward)(wrap(own, own_forward)))


def _new(wrap: Wrap, own: Any) -> Any:
    return object.__new__(subclass_with(wrap, own))


@cache
def joined_with(base: type, own: type) -> type:
    """The methods of `base` come before the class's own."""
    return _named_like((base, own), _new_joined, base)


def _new_joined(base: type, own: type) -> Any:
    return object.__new__(joined_with(base, own))


def _named_like(bases: tuple[type, ...], new: Callable[..., Any], change: Any, **members: Any) -> type:
    own = bases[-1]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new, (change, own), self.__getstate__()

    return type(own.__name__, bases, {**members, "__reduce_ex__": reduce, "__module__": own.__module__})


def become(layer: nn.Module, kind: type[nn.Module]) -> None:
    """A wrapper that was put around `forward`, as accelerate's hooks are, still holds the old class's method."""
    old, visited = type(layer).forward, set()
    layer.__class__ = kind

    def rebound(value: Any) -> Any:
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is old:
            return MethodType(kind.forward, layer)
        if id(value) in visited:
            return value
        visited.add(id(value))
        if isinstance(value, MethodType):
            rebound(value.__func__)
        elif isinstance(value, partial):
            keywords = {name: rebound(each) for name, each in value.keywords.items()}
            value.__setstate__((rebound(value.func), tuple(map(rebound, value.args)), keywords, vars(value)))  # type: ignore[attr-defined]
        elif isinstance(value, FunctionType):
            value.__defaults__ = value.__defaults__ and tuple(map(rebound, value.__defaults__))
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    cell.cell_contents = rebound(cell.cell_contents)
        return value

    if "forward" in vars(layer):
        vars(layer).update({name: rebound(value) for name, value in vars(layer).items()})
