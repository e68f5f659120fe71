"""Every product as one PyTorch custom op, for autograd, autocast, torch.compile and other tracers.

A custom op takes no callables. So a call's Form and Config travel as a string, with its epilogue
already traced to a program, and its numbers travel as a list.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemmery import gradients
from gemmery.arithmetic import ceil_div
from gemmery.call import Call
from gemmery.dispatch import results_of
from gemmery.epilogue.program import Program
from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.frameworks.torch import DTYPES, PLAIN
from gemmery.planning.config import Config
from gemmery.problem.dtypes import dtype_of, result_type
from gemmery.problem.form import Form, OperandForm

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def encode(call: Call) -> str:
    """Dynamo traces this, and folds it to a constant."""
    form, config = call.form, call.config

    def plain(program: Program | None) -> Any:
        return None if program is None else (program.steps, program.results)

    operands = tuple((each.scale_array, each.scale_number, plain(each.function)) for each in form.operands)
    out_dtypes = tuple(
        None if each is None else f"{each}" if isinstance(each, str | torch.dtype) else dtype_of(each, "out_dtype").name
        for each in form.out_dtypes
    )
    fields = (form.product, operands, plain(form.epilogue), *form[3:8], out_dtypes, *form[9:])
    return f"{(fields, None if config is None else tuple(config.given().items()))}"


@lru_cache(maxsize=4096)
def _decode(description: str) -> tuple[Form, Config | None]:
    (product, operands, epilogue, *rest), config = ast.literal_eval(description)
    operands = tuple(
        OperandForm(array, number, function and Program(*function)) for array, number, function in operands
    )
    return Form(product, operands, epilogue and Program(*epilogue), *rest), None if config is None else Config(
        **dict(config)
    )


def _call(inputs: list[Tensor], numbers: Sequence[float], description: str, saves: bool = False) -> Call:
    form, config = _decode(description)
    members = len(inputs) // (len(form.roles()) - len(form.out_dtypes))
    return Call(
        gradients.saving(form, inputs[0].dtype) if saves else form,
        config,
        list(inputs),
        None,
        list(numbers),
        members,
        True,
    )


def _empty_results(call: Call) -> list[Tensor]:
    """From shapes that may be symbolic. The real call checks them."""
    form, inputs, members = call.form, call.inputs, call.members
    if form.product == "quantize":
        x, block = inputs[0], form.block
        grid = block and (
            *x.shape[:-2],
            *(
                1 if side in (None, -1) else torch.sym_max(1, ceil_div(n, side))
                for n, side in zip(x.shape[-2:], block, strict=True)
            ),
        )
        return [
            x.new_empty(shape, dtype=DTYPES[dtype_of(dtype, "dtype")])
            for shape, dtype in zip((x.shape, grid or ()), form.out_dtypes, strict=False)
        ]
    first_b = members * (1 + form.operands[0].scale_array)
    default = result_type(dtype_of(inputs[0].dtype, "a"), dtype_of(inputs[first_b].dtype, "b"))
    shapes = []
    for a, b in zip(inputs[:members], inputs[first_b:], strict=False):
        matrix = (*a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))
        if form.product == "matmul":
            shapes.append((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *matrix))
        elif form.product == "ragged_matmul" and b.dim() == 2:
            shapes.append((inputs[form.roles().index("ends")].shape[0], *matrix))
        else:
            shapes.append((*(form.partitions or ())[:1], *matrix))
    types = [DTYPES[default if dtype is None else dtype_of(dtype, "out_dtype")] for dtype in form.out_dtypes]
    return [inputs[0].new_empty(shape, dtype=dtype) for dtype in types for shape in shapes]


def _product(inputs: list[Tensor], numbers: list[float], description: str, saves: bool) -> list[Tensor]:
    """With `saves`, the sums that the backward pass needs follow the results."""
    call = _call(inputs, numbers, description, saves)
    # An op's results may not share storage, as those of a group otherwise would.
    with torch.no_grad():
        return results_of(call._replace(outs=_empty_results(call)) if call.form.product == "grouped_matmul" else call)


def _fake_product(inputs: list[Tensor], numbers: list[float], description: str, saves: bool) -> list[Tensor]:
    return _empty_results(_call(inputs, numbers, description, saves))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.numbers, ctx.description, _ = inputs
    call = _call(tensors, ctx.numbers, ctx.description)
    gradients.check_differentiable(
        call.form, [tensors[0].dtype, tensors[call.members].dtype if len(tensors) > 1 else None]
    )
    ctx.inputs, ctx.results = len(tensors), call.members * len(call.form.out_dtypes)
    ctx.needed = [tensor.requires_grad for tensor in tensors]
    ctx.mark_non_differentiable(*output[ctx.results :])
    ctx.set_materialize_grads(False)
    ctx.shapes = [(result.shape, result.dtype) for result in output[: ctx.results]]
    ctx.save_for_backward(*tensors, *output[ctx.results :])


def _backward(ctx: Any, of_results: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise ConfigError("gemmery's products have no second derivative: call backward without create_graph=True")
    tensors = ctx.saved_tensors
    call = _call(tensors[: ctx.inputs], ctx.numbers, ctx.description)
    given = [
        tensors[0].new_zeros((), dtype=dtype).expand(shape) if each is None else each
        for each, (shape, dtype) in zip(of_results, ctx.shapes, strict=False)
    ]
    return gradients.Backward(_LIBRARY, call).gradients(tensors[ctx.inputs :], given, ctx.needed), None, None, None


product = torch.library.custom_op("gemmery::product", _product, mutates_args=())
product.register_fake(_fake_product)
product.register_autograd(_backward, setup_context=_setup_context)


class _Library:
    def run(self, call: Call) -> list[Any]:
        if (
            all(type(tensor) in PLAIN for tensor in call.inputs)
            and not torch._C._len_torch_dispatch_stack()
            and call.members == 1
        ):
            return results_of(call)
        return list(product(call.inputs, call.numbers, encode(call), False))

    def transposed(self, array: Any) -> Any:
        return array.mT

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(dtype)

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        return array[(None,) * (len(shape) - array.dim())].sum_to_size(shape)

    def ones(self, like: Any, shape: Sequence[int]) -> Any:
        return like.new_ones(shape)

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
    form = call.form
    if (
        call.outs is not None
        or form.precision is not None
        or form.product == "quantize"
        or any(each.scale_array for each in form.operands)
    ):
        return call
    count = len(form.operands) * call.members
    inputs = [each.to(autocast_type(each)) for each in call.inputs[:count]] + call.inputs[count:]
    return Call(form, call.config, inputs, None, call.numbers, call.members, call.several)


def run(call: Call) -> list[Any]:
    """Runs a call on tensors in the way that PyTorch's present state needs."""
    tensors = call.inputs + (call.outs or [])
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(f"expected a PyTorch tensor, like the first operand, not {type(tensor).__name__}")
    if any(hasattr(tensor, "placements") for tensor in tensors):
        from gemmery.torch.sharding import run_sharded

        return run_sharded(call, run)
    call = _autocast(call)
    differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if call.outs is None:
        return list(product(call.inputs, call.numbers, encode(call), differentiated))[
            : call.members * len(call.form.out_dtypes)
        ]
    if differentiated:
        raise ConfigError("a call with out= has no gradient: leave out= out, or call it under torch.no_grad()")
    types = tuple(out.dtype for out in call.outs[:: call.members])
    typed = Call(
        Form(*call.form[:8], types, *call.form[9:]),
        call.config,
        call.inputs,
        None,
        call.numbers,
        call.members,
        call.several,
    )
    for out, result in zip(call.outs, product(call.inputs, call.numbers, encode(typed), False), strict=True):
        if out.shape != result.shape:
            raise ShapeError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
        out.copy_(result)
    return call.outs
