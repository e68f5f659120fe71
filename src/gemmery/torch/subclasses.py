"""Gives a module another `forward`, through a subclass that keeps its class's name and can be pickled."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

Forward = Callable[..., Any]
Wrap = Callable[[Any, Forward], Forward]
"""From a class and its own `forward` to the new one. It must be a function of a module, for pickle to find."""


def subclass_with(wrap: Wrap, own: Any) -> type:
    """transformers and accelerate find their blocks by the name."""
    return _subclass(wrap, own, own.forward)


@cache
def _subclass(wrap: Wrap, own: Any, own_forward: Forward) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (wrap, own), self.__getstate__()

    forward = wraps(own_forward)(wrap(own, own_forward))
    return type(own.__name__, (own,), {"forward": forward, "__reduce_ex__": reduce, "__module__": own.__module__})


def _new(wrap: Wrap, own: Any) -> Any:
    return object.__new__(subclass_with(wrap, own))
