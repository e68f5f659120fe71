"""Every private name of PyTorch that gemmery uses, each with a slower public way for a version that lacks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad

from gemmery.errors import DeviceError

OLDEST = "2.9"
if torch.__version__ < f"{OLDEST}.0a0":
    raise DeviceError(f"gemmery needs PyTorch {OLDEST} or later, and this is {torch.__version__}: upgrade it")

_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


def _private(path: str, otherwise: Any) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise


current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
increment_version: Callable[[Sequence[Any]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version
)
any_autocast: Callable[[], bool] = _private(
    "_C._is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)
dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: 1)
"""How many are active. Where that is unknown, every call goes through the custom op, which a mode would see."""
active_modes: Callable[[], list[Any]] = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)
jit_is_tracing: Callable[[], bool] = _private("_C._is_tracing", torch.jit.is_tracing)
is_zero_tensor: Callable[[Any], bool] = _private("Tensor._is_zerotensor", lambda tensor: "zerotensor" in repr(tensor))
_guards = _private("_C._dynamo.guards.TensorGuards", None)


forward_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level", 0)
"""Below 0 where forward mode is certainly off."""


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see each operation."""
    return bool(torch.compiler.is_dynamo_compiling() or dispatch_modes() or jit_is_tracing())


def is_watched() -> bool:
    """Likewise, or whether autocast is on. Not for use under torch.compile."""
    return bool(any_autocast() or dispatch_modes() or jit_is_tracing())


def tensor_guard(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """A check that tensors are like these, in C++, or None where there is none.

    It compares class, type, device, shape, strides, requires_grad, and the dispatch keys, which
    cover lazy negation, autocast, tracing and every mode. It holds no tensor.
    """
    try:
        check: Callable[..., bool] = _guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):
        return None
    return check


def may_be_hooked(module: Any) -> bool:
    """Whether calling it may do more than its class's forward."""
    own = [getattr(module, f"_{name}", True) for name in _HOOKS]
    everywhere = [getattr(torch.nn.modules.module, f"_global_{name}", True) for name in _HOOKS]
    return any([bool(hooks) for hooks in own + everywhere]) or "forward" in module.__dict__
