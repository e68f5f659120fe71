"""Products under torch.func, forward mode and batched gradients. Each rule is made of more products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmery.expr.derivative import Rule
from gemmery.interop import batching, gradients
from gemmery.interop.torch import internals
from gemmery.interop.torch.product_passes import Library, Run
from gemmery.interop.torch.results import empty_results
from gemmery.problem.signature import changed
from gemmery.runtime.call import Call


@dataclass(frozen=True)
class _Work:
    """Not a tuple, which torch.func would take apart."""

    bare: Call
    """With no inputs. Its numbers include those of the rules."""
    rules: tuple[Rule, ...]
    run: Run

    def call(self, inputs: Sequence[Tensor]) -> Call:
        return changed(self.bare, inputs=list(inputs), numbers=self.bare.numbers[: self.bare.signature.numbers])

    def backward(self, inputs: Sequence[Tensor], needed: Sequence[bool], of_results: Sequence[Any]) -> list[Any]:
        call, tape = changed(self.bare, inputs=list(inputs)), gradients.Tape(self.rules, tuple(needed))
        return gradients.backward(Library(self.run), call, tape, None, of_results)


def _is_float(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(work: _Work, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Every transform has been taken off, but forward mode's tangents are still attached."""
        results = work.run(work.call([tensor.detach() for tensor in inputs]))
        return tuple(results if work.bare.members == 1 else [result.clone() for result in results])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.work, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for each in output if not _is_float(each)))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> Any:
        return None, *ctx.work.backward(ctx.saved_tensors, ctx.needs_input_grad[1:], of_results)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        """The backward pass is linear in the results' gradients, and its own backward pass is the tangent."""
        needed = [tangent is not None for tangent in tangents]
        # PyTorch turns forward mode off here, which would hide these products from an enclosing jvp.
        with internals.forward_mode_enabled(True):
            inputs = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]

            results = empty_results(ctx.work.call(inputs))

            def for_every_result(of_floats: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
                return tuple(gradients.for_every_result(of_floats, [_is_float(each) for each in results]))

            def backward(*of_floats: Tensor) -> list[Tensor]:
                return list(itertools.compress(ctx.work.backward(inputs, needed, for_every_result(of_floats)), needed))

            if not (zeros := [torch.zeros_like(each) for each in results if _is_float(each)]):
                return for_every_result(())
            return for_every_result(torch.func.vjp(backward, *zeros)[1](list(itertools.compress(tangents, needed))))

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], work: _Work, *inputs: Tensor) -> Any:
        moved = [each if dim is None else each.movedim(dim, 0) for each, dim in zip(inputs, dims[1:], strict=True)]
        results = _mapped(work.call(moved), [dim is not None for dim in dims[1:]], info.batch_size, work.run)
        return tuple(results), (0,) * len(results)


def _mapped(call: Call, is_mapped: Sequence[bool], size: int, run: Run) -> list[Tensor]:
    """Over the first axis of some inputs. The results have it first too."""
    inputs = list(zip(call.inputs, is_mapped, strict=True))
    if shapes := batching.batched_shapes(call.signature, [each.shape for each in call.inputs], is_mapped, size):
        pairs = zip(call.inputs, shapes, strict=True)
        return run(changed(call, inputs=[each.reshape(own).expand(wanted) for each, (own, wanted) in pairs]))
    if not size:
        examples = [each.new_empty(each.shape[1:]) if flag else each for each, flag in inputs]
        return [each.new_empty((0, *each.shape)) for each in empty_results(changed(call, inputs=examples))]
    found = [run(changed(call, inputs=[each[i] if flag else each for each, flag in inputs])) for i in range(size)]
    return [torch.stack(column) for column in zip(*found, strict=True)]


def _for_batched_gradients(call: Call, run: Run) -> list[Tensor]:
    """autograd's is_grads_batched has an older vmap of its own, which takes no rules. A size of 1 means no batch."""
    for level in itertools.count(1):
        opened = [internals.open_old_batch(tensor, level) for tensor in call.inputs]
        is_mapped = [len(tensor) != 1 for tensor in opened]
        call = changed(call, inputs=[each if len(each) != 1 else each[0] for each in opened])
        if any(is_mapped):
            size = len(opened[is_mapped.index(True)])
            return [internals.close_old_batch(result, level) for result in _mapped(call, is_mapped, size, run)]
        if not any(map(internals.is_old_batch, call.inputs)):
            break
    return run(call)


def run(call: Call, run_as_typed: Run) -> list[Any]:
    if not torch.compiler.is_dynamo_compiling() and any(map(internals.is_old_batch, call.inputs)):
        return _for_batched_gradients(call, run_as_typed)
    rules, numbers = gradients.rules_of(call, {})
    work = _Work(changed(call, inputs=[], numbers=numbers), rules, run_as_typed)
    return list(_Product.apply(work, *call.inputs))
