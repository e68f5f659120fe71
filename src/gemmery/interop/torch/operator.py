"""Every product as one PyTorch custom op, for torch.compile, other tracers and dispatch modes."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.interop import gradients
from gemmery.interop.torch import internals
from gemmery.interop.torch.autograd import must_be_differentiable
from gemmery.interop.torch.description import decode, encode
from gemmery.interop.torch.dispatch import run_as_typed
from gemmery.interop.torch.flops import count_flops
from gemmery.interop.torch.product_passes import Library, launch_apart
from gemmery.interop.torch.replay import repeated
from gemmery.interop.torch.results import empty_results, members_of
from gemmery.problem.products.registry import product_of
from gemmery.problem.shapes import operand_shapes, result_shape
from gemmery.problem.signature import Places, changed
from gemmery.runtime.call import Call, result_count


def _call(inputs: Sequence[Tensor], numbers: Sequence[float], description: str) -> tuple[Call, gradients.Tape | None]:
    signature, config, tape = decode(description)
    members = len(inputs) // Places.of(signature).inputs
    return Call(signature, config, list(inputs), None, list(numbers), members, True), tape


def _forward_call(inputs: Sequence[Tensor], numbers: Sequence[float], description: str) -> Call:
    """If it is differentiated, what the backward pass needs follows the results."""
    call, tape = _call(inputs, numbers, description)
    return gradients.saving(call, tape) if tape else call


def _launch(setting: tuple[bytes, str], *inputs: Tensor) -> list[Tensor]:
    number_bits, description = setting
    return launch_apart(_forward_call(inputs, array("d", number_bits), description))


def _product(inputs: list[Tensor], numbers: list[float], description: str) -> list[Tensor]:
    results: list[Tensor] = repeated(_launch, (array("d", numbers).tobytes(), description), *inputs)
    return results


def _fake_product(inputs: list[Tensor], numbers: list[float], description: str) -> list[Tensor]:
    return empty_results(_forward_call(inputs, numbers, description))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.numbers, ctx.description = inputs
    call, _ = _call(tensors, ctx.numbers, ctx.description)
    ctx.inputs, ctx.results = len(tensors), result_count(call)
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[ctx.results :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[ctx.results :])


def _backward(ctx: Any, of_results: list[Tensor | None]) -> tuple[Any, ...]:
    tensors = ctx.saved_tensors
    call, tape = _call(tensors[: ctx.inputs], ctx.numbers, ctx.description)
    if tape is None or any(now and not then for now, then in zip(ctx.needed, tape.needed, strict=True)):
        raise ConfigError("this graph was traced on tensors that needed no gradient: trace it again on ones that do")
    saved = None if must_be_differentiable(of_results) else tensors[ctx.inputs :]
    found = gradients.backward(Library(run_as_typed), call, tape, saved, of_results[: ctx.results])
    return [each if needed else None for each, needed in zip(found, ctx.needed, strict=True)], None, None


def _flops(inputs: list[Tensor], numbers: list[float], description: str, *, out_val: list[Tensor]) -> int:
    call, _ = _call(inputs, numbers, description)
    products, total = len(call.signature.operands) - 1, 0
    for signature, shapes in members_of(call) if products > 0 else ():
        a, b = operand_shapes(signature, shapes)
        sliced = product_of(signature, b).cuts_k  # Slices of K share it out among their results.
        total += a[-1] * math.prod(result_shape(signature, shapes, None)[sliced:])
    return 2 * products * total


product = torch.library.custom_op("gemmery::product", _product, mutates_args=())
product.register_fake(_fake_product)
product.register_autograd(_backward, setup_context=_setup_context)
count_flops(torch.ops.gemmery.product, _flops)


def compiled_product(inputs: list[Tensor], numbers: list[float], description: str) -> list[Tensor]:
    """A compiled graph has settled gradients, autocast and subclasses, so only a mode needs the slow dispatcher."""
    return (product if internals.dispatch_modes() else _product)(inputs, numbers, description)


internals.call_from_inductor(torch.ops.gemmery.product.default, compiled_product)


def run(call: Call, tape: gradients.Tape | None) -> list[Any]:
    if call.outs is not None:
        return _copy_into(call.outs, call)
    return list(product(call.inputs, call.numbers, encode(call, tape)))[: result_count(call)]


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
