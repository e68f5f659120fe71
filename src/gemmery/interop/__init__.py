"""The array libraries. They are imported only once a caller has passed one of their arrays."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from gemmery.errors import ConfigError, DTypeError
from gemmery.expr.trace import dynamo_is_tracing
from gemmery.problem.signature import GROUPED
from gemmery.runtime.arrays import ArrayLibrary
from gemmery.runtime.call import Call
from gemmery.runtime.frameworks import REGISTERED, Framework
from gemmery.runtime.request import Request, request_of

_MODULES = {
    "numpy": "numpy",
    "builtins": "numpy",
    "torch": "torch.framework",
    "cupy": "cupy",
    "jax": "jax.framework",
    "jaxlib": "jax.framework",
}
"""By the package that defines an array's class."""
_by_type: dict[type, Framework] = {}


def framework_of_class(kind: type) -> Framework | None:
    if kind not in _by_type:
        bases = (base for base in kind.__mro__ if base.__module__ != "builtins" or base in (list, tuple))
        module = next(filter(None, (_MODULES.get(base.__module__.partition(".")[0]) for base in bases)), None)
        if module is None:
            return None
        _by_type[kind] = REGISTERED[import_module(f"{__name__}.{module}").__name__]
    return _by_type[kind]


def framework_of(array: object) -> Framework:
    if (framework := framework_of_class(type(array))) is None:
        raise DTypeError(f"expected a NumPy, PyTorch, CuPy or JAX array, not {type(array).__name__}")
    return framework


def execute(call: Call) -> Any:
    """Runs a bound call through its arrays' framework, and gives the results as the caller expects them."""
    if not call.members:
        return []
    first = call.inputs[0]
    if hasattr(first, "requires_grad") and dynamo_is_tracing():
        from gemmery.interop.torch import dispatch  # Dynamo would guard on a look-up, and cannot import by name.

        return shaped(call, dispatch.run(call))
    outs = (_by_type.get(type(first)) or framework_of(first)).run(call)
    is_bare = not call.several and call.signature.epilogue is None and call.signature.product != GROUPED
    return outs[0] if is_bare else shaped(call, outs)


def shaped(call: Call, outs: list[Any]) -> Any:
    if call.signature.quantizes:
        from gemmery.runtime.scaled_results import results_of

        members = [results_of(call, index, outs[index :: call.members]) for index in range(call.members)]
        outs = [results[index] for index in range(len(members[0])) for results in members]
    if call.signature.product != GROUPED:
        return tuple(outs) if call.several else outs[0]
    return [tuple(outs[index :: call.members]) for index in range(call.members)] if call.several else outs


def library_of(arrays: list[Any], user: str) -> ArrayLibrary:
    """For a function that reaches the arrays' memory without their framework."""
    if isinstance(library := framework_of(arrays[0]).library_for(arrays), str):
        raise ConfigError(f"{user} {library}")
    return library


def describe(call: Call, user: str) -> Request:
    """Likewise, for one that only needs their layouts."""
    return request_of(library_of(call.inputs + (call.outs or []), user), call)[0]


def is_column_major(array: Any) -> bool:
    """Whether an array of any library has matrices whose columns run along memory."""
    strides: Any = array.stride() if hasattr(array, "stride") else getattr(array, "strides", ())
    return len(strides) > 1 and bool(0 < strides[-2] < strides[-1])
