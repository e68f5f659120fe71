"""The array libraries. Only these modules import them, and only once a caller has passed one of their arrays."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from gemmery.errors import DTypeError
from gemmery.frameworks.base import Framework

_ADAPTERS = {"numpy": "numpy", "builtins": "numpy", "torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax"}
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
            raise DTypeError(f"expected a NumPy, PyTorch, CuPy or JAX array, not {kind.__name__}")
        by_type[kind] = import_module(f"{__name__}.{adapter}").ADAPTER
    return by_type[kind]


def pytorch_is_watching(array: object) -> bool:
    """Whether this is a tensor under torch.compile, autocast, a tracer or a dispatch mode."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return False
    from gemmery.frameworks import torch_internals

    return torch_internals.is_traced() or torch_internals.any_autocast()


def pytorch_is_tracing(array: object) -> bool:
    """Likewise, but not for autocast alone."""
    return pytorch_is_watching(array) and import_module(f"{__name__}.torch_internals").is_traced()


def are_eager_tensors(a: object, b: object) -> bool:
    """Whether both are PyTorch's, outside of torch.compile."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_dynamo_compiling():
        return False
    return type(a) is torch.Tensor and type(b) in (torch.Tensor, torch.nn.Parameter)


def is_column_major(array: Any) -> bool:
    """Whether an array of any library has matrices whose columns run along memory."""
    strides: Any = array.stride() if hasattr(array, "stride") else getattr(array, "strides", ())
    return len(strides) > 1 and bool(0 < strides[-2] < strides[-1])
