"""Every private name of PyTorch that gemmery uses, each with a slower way or an error for a version that lacks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd import forward_ad

from gemmery.errors import DeviceError

Function = TypeVar("Function", bound=Callable[..., Any])
OLDEST = "2.9"
if torch.__version__ < f"{OLDEST}.0a0":
    raise DeviceError(f"gemmery needs PyTorch {OLDEST} or later, and this is {torch.__version__}: upgrade it")

_everywhere = torch.nn.modules.module
_module = torch.nn.Module()
_KNOWS_HOOKS = all(
    hasattr(_module, f"_{name}") and hasattr(_everywhere, f"_global_{name}")
    for name in ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
)


def _missing(*_: Any) -> NoReturn:
    raise DeviceError(f"gemmery cannot give this derivative with PyTorch {torch.__version__}: upgrade gemmery")


def _private(path: str, otherwise: Any) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        return otherwise


current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
empty_on_current_device: Callable[..., Any] = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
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
forward_mode_enabled: Callable[[bool], Any] = _private("autograd.forward_ad._set_fwd_grad_enabled", _missing)
_transforms_are_active: Callable[[], bool] = _private("_C._are_functorch_transforms_active", bool)
_is_wrapped: Callable[[Any], bool] = _private("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)
is_old_batch: Callable[[Any], bool] = _private("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
"""Without these three, a wrapped tensor is refused for having no memory."""
_remove_batch_dim, _add_batch_dim = _private("_remove_batch_dim", _missing), _private("_add_batch_dim", _missing)


def open_old_batch(tensor: Any, level: int) -> Any:
    """With its batch axis of this level first, or else with a first axis of 1."""
    return _remove_batch_dim(tensor, level, 1, 0)


def close_old_batch(tensor: Any, level: int) -> Any:
    return _add_batch_dim(tensor, 0, level)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see each operation."""
    return bool(torch.compiler.is_dynamo_compiling() or dispatch_modes() or jit_is_tracing())


def is_transformed(tensors: Sequence[Any]) -> bool:
    """Whether torch.func, forward mode or a batched gradient has a say in what is done to these tensors or Nones."""
    if _transforms_are_active():
        return True
    present = [tensor for tensor in tensors if tensor is not None]
    if not torch.compiler.is_dynamo_compiling() and (any(map(_is_wrapped, present)) or any(map(is_old_batch, present))):
        return True
    forward_mode = getattr(forward_ad, "_current_level", 0) >= 0
    return forward_mode and any([forward_ad.unpack_dual(tensor).tangent is not None for tensor in present])


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether these are dense tensors with values, on which a kernel may run without PyTorch seeing it."""
    return not is_traced() and are_dense(tensors)


def are_dense(tensors: Sequence[Any]) -> bool:
    """Whether they have values in strided memory, and no transform has a say in what is done to them."""
    if is_transformed(tensors):
        return False
    return all([each.layout == torch.strided and not (each.is_meta or each.is_nested) for each in tensors])


def version_of(tensor: Any) -> int | None:
    """It counts the writes that PyTorch sees. An inference tensor has none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def never_compiled(function: Function) -> Function:
    """After a graph break, Dynamo compiles each function that is called. This keeps it out of one and its callees.

    torch.compiler.disable would import Dynamo, cost every call, and stop Dynamo from inlining the function.
    """
    frames = _private("_C._dynamo.eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, less the Python that looks for torch.func."""
    apply: Callable[..., Any] = getattr(super(torch.autograd.Function, function), "apply", function.apply)
    return apply


def call_from_inductor(op: Any, function: Callable[..., Any]) -> None:
    """Has the Python that Inductor writes call a function in the place of one of our custom ops."""
    setattr(torch.ops.gemmery, function.__name__, never_compiled(function))

    def write(node: Any, writeline: Any) -> None:
        node.python_kernel_name = f"torch.ops.gemmery.{function.__name__}"
        writeline.__self__.generate_fallback_kernel(node)

    with suppress(ImportError, AttributeError):
        writers = import_module("torch._inductor.codegen.custom_extern_kernel_codegen")
        writers.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = writers.CustomCodegen(python=write)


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


def may_be_hooked(modules: Sequence[Any]) -> bool:
    """Whether calling one of them may do more than its class's forward."""
    if not _KNOWS_HOOKS or (
        _everywhere._global_forward_pre_hooks
        or _everywhere._global_forward_hooks
        or _everywhere._global_backward_pre_hooks
        or _everywhere._global_backward_hooks
    ):
        return True
    for each in modules:
        if each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks:
            return True
        if "forward" in each.__dict__:
            return True
    return False
