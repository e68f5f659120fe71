"""Eager gradients: one autograd Function for any pair of passes, each of which is replayed when it repeats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.interop.torch import internals
from gemmery.interop.torch.replay import as_one_step, resumed
from gemmery.interop.torch.tensors import PLAIN


class Passes(NamedTuple):
    """Each takes a setting, and then tensors."""

    forward: Callable[..., tuple[Any, Sequence[Any]]]
    """From the inputs to the results and what to save, which starts with the inputs. No result may be a view."""
    backward: Callable[..., Sequence[Any]]
    """From what was saved and the results' gradients to the inputs' gradients."""
    differentiable_backward: Callable[..., Sequence[Any]]
    """The same, for a pass that is itself differentiated or transformed."""


class _Work(NamedTuple):
    passes: Passes
    setting: Any
    forward_shortcuts: list[Any] | None = None
    backward_shortcuts: list[Any] | None = None


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, work: _Work, *tensors: Tensor) -> Any:
        passes, setting, shortcuts, _ = ctx.work = work
        results, saved = resumed(shortcuts, passes.forward, setting, tensors)
        ctx.save_for_backward(*saved)
        if type(results) is tuple:
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> Any:
        (passes, setting, _, shortcuts), tensors = ctx.work, (*ctx.saved_tensors, *of_results)
        # A shortcut's own guard turns away whatever a transform has wrapped.
        replays = shortcuts and not (torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling())
        if replays and (found := shortcuts[0](tensors)) is not None:
            return None, *found
        if must_be_differentiable(of_results):
            return None, *passes.differentiable_backward(setting, *tensors)
        return None, *resumed(shortcuts, passes.backward, setting, tensors)


_apply = internals.bare_apply(_Function)


def must_be_differentiable(of_results: Sequence[Tensor | None]) -> bool:
    """In a backward pass, which records a graph only under create_graph=True."""
    return bool(torch.is_grad_enabled() or internals.is_transformed(of_results))


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return bool(torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]))


def takes_own_passes(tensors: Sequence[Tensor]) -> bool:
    """Whether a layer's own backward pass may serve. Transforms, subclasses and exported graphs need its plain form."""
    is_plain = all([type(tensor) in PLAIN for tensor in tensors]) and not internals.is_transformed(tensors)
    return is_plain and needs_gradient(tensors) and not torch.jit.is_tracing()


def stand_in(tensor: Tensor) -> Tensor:
    """To save in the place of a tensor of which only the shape is needed. So a frozen layer holds no activation."""
    return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())


def differentiated(passes: Passes, setting: Any, tensors: Sequence[Tensor], repeats: bool) -> Any:
    """For tensors that no transform has wrapped. `repeats` says whether the setting fixes all that the passes do."""
    if torch.compiler.is_dynamo_compiling():
        return _Function.apply(_Work(passes, setting), *tensors)
    return as_one_step(_apply, _Work(passes, setting, [], []) if repeats else _Work(passes, setting), *tensors)


def pulled_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], of_result: Tensor) -> list[Tensor | None]:
    """A backward pass, by autograd on a plain form of the forward one."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        own = [tensor.view_as(tensor) for tensor in inputs]  # One input may have been computed from another.
        wanted = [tensor for tensor in own if tensor.requires_grad]
        found = iter(torch.autograd.grad(function(*own), wanted, of_result, create_graph=creates_graph))
    return [next(found) if tensor.requires_grad else None for tensor in own]
