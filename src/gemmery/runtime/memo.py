"""The calls that have been prepared."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from gemmery.lazy import keep
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.request import Request

MAX_ARRAYS = 16384
"""Calls are forgotten, the oldest first, once they describe more arrays than this."""
MAX_KEYS, MAX_LAYOUTS = 4096, 8
"""Of shortcuts, and of those under one key."""
MISSES_THAT_EVICT = 32

Shortcut = Callable[[Sequence[Any]], Any]
"""From arrays to the result of some work on them, or to None for arrays that are unlike its own."""


class Memo(dict[Request, Launcher]):
    def __init__(self) -> None:
        self._arrays, self._lock = 0, threading.Lock()
        self.shortcuts: dict[Any, tuple[Shortcut, ...]] = {}
        self.families: dict[Any, Any] = {}
        """Those of resizing.py."""
        self._misses: Counter[int] = Counter()

    def remember(self, launcher: Launcher) -> None:
        arrays = len(launcher.request.layouts)
        with self._lock:
            # One large group may exceed the limit by itself, and must not push out the few that alternate with it.
            while self._arrays > max(MAX_ARRAYS, 4 * arrays) and self:
                self._arrays -= len(self.pop(next(iter(self))).request.layouts)
            if self.setdefault(launcher.request, launcher) is launcher:
                self._arrays += arrays

    def missed(self, key: Any) -> None:
        digest = hash(key)
        keep(self._misses, digest, self._misses[digest] + 1, MAX_KEYS)

    def wants_shortcut(self, key: Any) -> bool:
        """Only for work that has come before, since making one costs more than a call."""
        is_full = len(self.shortcuts.get(key, ())) == MAX_LAYOUTS
        return self._misses[hash(key)] >= (MISSES_THAT_EVICT if is_full else 1)

    def add_shortcut(self, key: Any, shortcut: Shortcut) -> None:
        with self._lock:
            self._misses.pop(hash(key), None)
            self.shortcuts[key] = shortcut, *self.shortcuts.pop(key, ())[: MAX_LAYOUTS - 1]
            if len(self.shortcuts) > MAX_KEYS:
                del self.shortcuts[next(iter(self.shortcuts))]

    def forget(self) -> None:
        with self._lock:
            self.clear()
            self.shortcuts.clear()
            self.families.clear()
            self._arrays = 0


MEMO = Memo()
