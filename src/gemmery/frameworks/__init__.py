"""The array libraries. Only these modules import them, and only once a caller has passed one of their arrays."""

from __future__ import annotations

from importlib import import_module

from gemmery.errors import DTypeError
from gemmery.frameworks.base import Framework

_ADAPTERS = {"numpy": "numpy", "builtins": "numpy", "torch": "torch", "cupy": "cupy"}
by_type: dict[type, Framework] = {}


def framework_of(array: object) -> Framework:
    kind = type(array)
    if kind not in by_type:
        packages = (
            base.__module__.partition(".")[0]
            for base in kind.__mro__
            if base.__module__ != "builtins" or base in (list, tuple)
        )
        adapter = next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)
        if adapter is None:
            raise DTypeError(f"expected a NumPy, PyTorch or CuPy array, not {kind.__name__}")
        by_type[kind] = import_module(f"{__name__}.{adapter}").ADAPTER
    return by_type[kind]
