"""The calls that have been prepared."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from gemmery.runtime.launcher import Launcher
from gemmery.runtime.request import Request

MAX_ARRAYS = 16384
"""Calls are forgotten, the oldest first, once they describe more arrays than this."""
MAX_SHAPES, MAX_LAYOUTS = 1024, 4

Shortcut = Callable[..., Any]
"""Takes a, b and, if its call had one, out. Gives the result, or None for arrays that are unlike its own."""


class Memo(dict[Request, Launcher]):
    def __init__(self) -> None:
        self._arrays, self._lock = 0, threading.Lock()
        self.shortcuts: dict[tuple[type, type], dict[Any, tuple[Shortcut, ...]]] = {}
        """For a bare `a @ b`, by the two classes and then by the two shapes."""

    def remember(self, launcher: Launcher) -> None:
        arrays = len(launcher.request.layouts)
        with self._lock:
            # One large group may exceed the limit by itself, and must not push out the few that alternate with it.
            while self._arrays > max(MAX_ARRAYS, 4 * arrays) and self:
                self._arrays -= len(self.pop(next(iter(self))).request.layouts)
            if self.setdefault(launcher.request, launcher) is launcher:
                self._arrays += arrays

    def remember_shortcut(self, a: Any, b: Any, shortcut: Shortcut) -> None:
        by_shapes, shapes = self.shortcuts.setdefault((type(a), type(b)), {}), (a.shape, b.shape)
        if len(by_shapes) >= MAX_SHAPES:
            by_shapes.clear()
        by_shapes[shapes] = shortcut, *by_shapes.get(shapes, ())[: MAX_LAYOUTS - 1]

    def forget(self) -> None:
        with self._lock:
            self.clear()
            self.shortcuts.clear()
            self._arrays = 0


MEMO = Memo()
