"""What a quantised module gives to code that reads its weight."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gemmery.errors import ConfigError

_DESCRIBING = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "layout", "is_nested", "is_sparse", "__hash__"),
    *("dtype", "itemsize", "element_size", "is_floating_point", "is_complex"),
    *("device", "is_cuda", "is_cpu", "is_meta"),
    *("requires_grad", "requires_grad_", "is_leaf", "grad", "grad_fn"),
}
_WRITING = re.compile(r".*[^_]_|__i(add|sub|mul|truediv|floordiv|mod|pow)__|__setitem__")


class Dequantized(Tensor):  # type: ignore[misc]
    """It knows its shape, type and device, and makes its values only when they are used. It cannot be written."""

    _is_param = True
    """So that it may be tied to another module."""
    _is_hf_initialized = True
    """So that transformers never fills it with random values."""
    _compute: Callable[[], Tensor]

    @cached_property
    def _dense(self) -> Tensor:
        return self._compute()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else name
        if attribute in _DESCRIBING:
            return super().__torch_function__(function, (cls,), args, keywords)
        first = args[0] if args else keywords.get("tensor")
        writes = isinstance(first, cls) and (name == "__set__" or _WRITING.fullmatch(name))
        if writes or isinstance(keywords.get("out"), cls):
            raise ConfigError(
                "a quantised weight cannot be changed in place: assign a new one, "
                "or merge an adapter into the unquantised model and quantise that"
            )
        if attribute in ("data", "detach"):
            return first
        if name == "_has_compatible_shallow_copy_type":  # Module.to then makes a new parameter.
            return False
        return function(*_dense(args), **{key: _dense(each) for key, each in keywords.items()})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.nn.Parameter(self._dense.clone(), requires_grad=False)


def _dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dense, value))
    return value._dense if isinstance(value, Dequantized) else value


def dequantized(compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    """A compiler gets the values themselves, and drops them if they are not used."""
    if torch.compiler.is_compiling():
        return compute()
    found = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(Dequantized)
    found._compute = compute
    return found
