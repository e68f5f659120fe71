"""Every product as one PyTorch custom op, for autograd, autocast, torch.compile and other tracers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.interop import gradients
from gemmery.interop.torch import internals
from gemmery.interop.torch.description import decode, empty_results, encode
from gemmery.interop.torch.tensors import PLAIN, TENSORS
from gemmery.problem.products.registry import product_of
from gemmery.problem.signature import GROUPED, QUANTIZE, Places, changed
from gemmery.runtime import pipeline
from gemmery.runtime.call import Call

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _call(inputs: Sequence[Tensor], numbers: Sequence[float], description: str) -> tuple[Call, gradients.Tape | None]:
    signature, config, tape = decode(description)
    members = len(inputs) // Places.of(signature).inputs
    return Call(signature, config, list(inputs), None, list(numbers), members, True), tape


def _forward_call(inputs: Sequence[Tensor], numbers: Sequence[float], description: str) -> Call:
    """If it is differentiated, what the backward pass needs follows the results."""
    call, tape = _call(inputs, numbers, description)
    return gradients.saving(call, tape) if tape else call


def _product(inputs: list[Tensor], numbers: list[float], description: str) -> list[Tensor]:
    call = _forward_call(inputs, numbers, description)
    # An op's results may not share storage, as those of a group otherwise would.
    with torch.no_grad():
        return pipeline.run(
            TENSORS, call._replace(outs=empty_results(call)) if call.signature.product == GROUPED else call
        )


def _fake_product(inputs: list[Tensor], numbers: list[float], description: str) -> list[Tensor]:
    return empty_results(_forward_call(inputs, numbers, description))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.numbers, ctx.description = inputs
    call, _ = _call(tensors, ctx.numbers, ctx.description)
    ctx.inputs, ctx.results = len(tensors), call.members * len(call.signature.out_dtypes)
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[ctx.results :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[ctx.results :])


def refuse_second_derivative() -> None:
    """For a backward pass, which records a graph only under create_graph=True."""
    if torch.is_grad_enabled():
        raise ConfigError("gemmery's products have no second derivative: call backward without create_graph=True")


def _backward(ctx: Any, of_results: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative()
    tensors = ctx.saved_tensors
    call, tape = _call(tensors[: ctx.inputs], ctx.numbers, ctx.description)
    if tape is None or any(now and not then for now, then in zip(ctx.needed, tape.needed, strict=True)):
        raise ConfigError("this graph was traced on tensors that needed no gradient: trace it again on ones that do")
    found = gradients.backward(_LIBRARY, call, tape, tensors[ctx.inputs :], of_results[: ctx.results])
    return [each if needed else None for each, needed in zip(found, ctx.needed, strict=True)], None, None


def _flops(inputs: list[Tensor], numbers: list[float], description: str, *, out_val: list[Tensor]) -> int:
    call, _ = _call(inputs, numbers, description)
    if call.signature.product == QUANTIZE:
        return 0
    # Slices of K share it out among their results.
    sliced = product_of(call.signature, inputs[Places.of(call.signature).operands[1] * call.members].shape).cuts_k
    pairs = zip(inputs[: call.members], out_val, strict=False)
    return 2 * (len(call.signature.operands) - 1) * sum(a.shape[-1] * math.prod(d.shape[sliced:]) for a, d in pairs)


product = torch.library.custom_op("gemmery::product", _product, mutates_args=())
product.register_fake(_fake_product)
product.register_autograd(_backward, setup_context=_setup_context)
flop_counter.register_flop_formula(torch.ops.gemmery.product, get_raw=True)(_flops)
# A counter copies the formulas when it is made, and a first call may import this module inside one.
for _mode in internals.active_modes():
    getattr(getattr(_mode, "counter", None), "flop_registry", {})[torch.ops.gemmery.product] = _flops


def _is_untraced(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel may run on these tensors without PyTorch seeing it."""
    return not internals.is_traced() and all(type(tensor) in PLAIN for tensor in tensors)


class _Library:
    def run(self, call: Call) -> list[Any]:
        if call.members == 1 and _is_untraced(call.inputs):
            return pipeline.run(TENSORS, call)
        return list(product(call.inputs, call.numbers, encode(call)))

    def transposed(self, array: Any) -> Any:
        return array.mT

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        return array[(None,) * (len(shape) - array.dim())].sum_to_size(shape)

    def ones(self, like: Any, shape: Sequence[int]) -> Any:
        return like.new_ones(shape)

    def zeros_like(self, array: Any) -> Any:
        return torch.zeros_like(array)

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any:
        counts = torch.arange(1, count + 1, device=like.device)
        return torch.where(counts == count, k, counts * size)


_LIBRARY = _Library()


def autocast_type(tensor: Tensor) -> torch.dtype:
    """What autocast would make of an operand."""
    kind = tensor.device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and tensor.dtype in _AUTOCAST_TYPES
    return torch.get_autocast_dtype(kind) if casts else tensor.dtype


def _autocast(call: Call) -> Call:
    """As in PyTorch, a call with out= is left alone. So is one that asks for a precision, or is scaled."""
    signature = call.signature
    scaled = signature.product == QUANTIZE or any(each.scale_array for each in signature.operands)
    if call.outs is not None or signature.precision is not None or scaled:
        return call
    count = len(signature.operands) * call.members
    inputs = [each.to(autocast_type(each)) for each in call.inputs[:count]] + call.inputs[count:]
    return changed(call, inputs=inputs)


def run(call: Call) -> list[Any]:
    """Runs a call on tensors in the way that PyTorch's present state needs."""
    tensors = call.inputs + (call.outs or [])
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(f"expected a PyTorch tensor, like the first operand, not {type(tensor).__name__}")
    if any(hasattr(tensor, "placements") for tensor in tensors):
        from gemmery.interop.torch.sharding import run_sharded

        return run_sharded(call, run)
    call = _autocast(call)
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if call.outs is None and not differentiated:
        return list(product(call.inputs, call.numbers, encode(call)))
    if call.outs is None:
        rules, numbers = gradients.rules_of(call, {})
        tape = gradients.Tape(rules, tuple([tensor.requires_grad for tensor in tensors]))
        return list(product(call.inputs, numbers, encode(call, tape)))[: call.members * len(call.signature.out_dtypes)]
    if differentiated:
        raise ConfigError("a call with out= has no gradient: leave out= out, or call it under torch.no_grad()")
    return pipeline.run(TENSORS, call) if _is_untraced(tensors) else _copy_into(call.outs, call)


def _copy_into(outs: list[Tensor], call: Call) -> list[Tensor]:
    """The op writes no argument, so a tracer sees it make new tensors, which are then copied."""
    asked = zip(call.signature.out_dtypes, outs[:: call.members], strict=True)
    out_dtypes = tuple(out.dtype if dtype is None else dtype for dtype, out in asked)
    typed = changed(call, signature=changed(call.signature, out_dtypes=out_dtypes), outs=None)
    results = product(call.inputs, call.numbers, encode(typed))
    for out, result in zip(outs, results, strict=True):
        if out.dtype != result.dtype:
            raise DTypeError(f"out is {out.dtype}, but out_dtype is {result.dtype}: leave out_dtype out")
        if out.shape != result.shape:
            raise ShapeError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
    for out, result in zip(outs, results, strict=True):
        out.copy_(result)
    return outs
