"""How each framework's calls reach the pipeline. The modules of interop/ register themselves here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gemmery.runtime import pipeline
from gemmery.runtime.arrays import ArrayLibrary
from gemmery.runtime.call import Call
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import Shortcut


class Framework(ABC):
    takes_numpy = False
    """Whether a NumPy array may stand among its own, as a constant."""

    @abstractmethod
    def run(self, call: Call) -> list[Any]:
        """In whatever way the framework needs: it may have to differentiate, cast, trace or shard the call."""

    @abstractmethod
    def library_for(self, arrays: list[Any]) -> ArrayLibrary | str:
        """What reaches these arrays' memory, or the reason why only `run` can take them."""

    def run_planned(self, call: Call, launcher: Launcher, arrays: list[Any], addresses: list[int]) -> list[Any]:
        return pipeline.launch(call, launcher, arrays, addresses)

    def shortcut(self, call: Call, launcher: Launcher) -> Shortcut | None:
        """A quicker way to repeat this call, which has one result, on like arrays."""
        return None


class Direct(Framework):
    """A framework that need not see a call."""

    def __init__(self, library: ArrayLibrary) -> None:
        self._library = library

    def run(self, call: Call) -> list[Any]:
        return pipeline.run(self._library, call)

    def library_for(self, arrays: list[Any]) -> ArrayLibrary:
        return self._library


REGISTERED: dict[str, Framework] = {}
"""By the name of the module that registered it."""
BARE_PRODUCTS: dict[type, Callable[[Any, Any], Any]] = {}
"""Quicker ways to `matmul(a, b)` with no keyword, by the class of `a`."""
