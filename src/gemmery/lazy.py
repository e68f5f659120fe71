"""Tables whose entries are imported at their first use, so that a program loads only the parts that it needs."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TypeVar, cast

Value = TypeVar("Value")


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

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
