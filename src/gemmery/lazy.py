"""What is imported or computed only at its first use, so that a program pays only for the parts that it needs."""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar, cast

Key = TypeVar("Key")
Value = TypeVar("Value")

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:  # noqa: N801
        """That of Python 3.11 takes a lock, which costs more than most of a candidate kernel's properties do."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self.func, self.__doc__ = function, function.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.func.__name__] = self.func(instance)
            return value


def keep(cache: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Empties a full cache first. So a look-up is a plain dict's, and needs no lock."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value


class LazyTable(Mapping[str, Value]):
    """An entry is a value, or else its place in `package`, as "module:name" or "module"."""

    def __init__(self, package: str, entries: dict[str, Value | str]) -> None:
        self._package, self._entries = package, entries

    def __getitem__(self, key: str) -> Value:
        if isinstance(entry := self._entries[key], str):
            path, _, name = entry.partition(":")
            module = import_module(f"{self._package}.{path}")
            entry = self._entries[key] = cast(Value, getattr(module, name) if name else module)
        return entry

    def loaded(self) -> list[str]:
        return [key for key, entry in self._entries.items() if not isinstance(entry, str)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
