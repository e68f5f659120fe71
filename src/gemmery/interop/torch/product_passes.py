"""The two passes of any product, on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.interop import gradients
from gemmery.interop.torch.autograd import Passes, differentiated, stand_in
from gemmery.interop.torch.replay import launch
from gemmery.interop.torch.results import empty_results
from gemmery.problem.signature import GROUPED
from gemmery.runtime.call import Call, FrozenCall, result_count

Run = Callable[[Call], list[Any]]
"""Runs a call in the way that PyTorch's present state needs, but with no autocast."""


class Library:
    def __init__(self, run: Run) -> None:
        self.run = run

    def cast(self, array: Any, dtype: Any) -> Any:
        return array.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def in_convention(self, gradient: Any) -> Any:
        """PyTorch's gradients are conjugated."""
        return gradient.conj().resolve_conj() if gradient.dtype.is_complex else gradient

    def sum_to(self, array: Any, shape: Sequence[int]) -> Any:
        missing = len(shape) - array.dim()
        return (array[(None,) * missing] if missing > 0 else array).sum_to_size(shape)

    def ones(self, like: Any, shape: Sequence[int]) -> Any:
        return like.new_ones(shape)

    def zeros_like(self, array: Any) -> Any:
        return torch.zeros_like(array)

    def take_rows(self, matrix: Any, index: Any) -> Any:
        if not len(matrix):
            return matrix.new_zeros(len(index), matrix.shape[1])
        inside = (index >= 0) & (index < len(matrix))
        return torch.where(inside[:, None], matrix[torch.where(inside, index, 0)], 0)

    def add_rows(self, rows: Any, index: Any, count: int) -> Any:
        """On a GPU index_put sorts, and index_add races. On the CPU it is the other way round."""
        places = torch.where((index >= 0) & (index < count), index, count)
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        total = wide.new_zeros(count + 1, rows.shape[1])
        total = total.index_add(0, places, wide) if rows.is_cpu else total.index_put((places,), wide, accumulate=True)
        return total[:count].to(rows.dtype)

    def partition_ends(self, like: Any, count: int, size: int, k: int) -> Any:
        counts = torch.arange(1, count + 1, device=like.device)
        return torch.where(counts == count, k, counts * size)


def launch_apart(call: Call) -> list[Any]:
    """Autograd's results may not share storage, as those of a group otherwise would."""
    return launch(call._replace(outs=empty_results(call)) if call.signature.product == GROUPED else call)


class _Setting(NamedTuple):
    call: FrozenCall
    tape: gradients.Tape
    run: Run


def _forward(setting: _Setting, *inputs: Tensor) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    call, kept = setting.call.on(inputs), list(inputs)
    found = launch_apart(gradients.saving(call, setting.tape))
    if not gradients.reads_a(call, setting.tape):
        kept[: call.members] = map(stand_in, inputs[: call.members])
    return tuple(found[: result_count(call)]), kept + found[result_count(call) :]


def _backward(setting: _Setting, *tensors: Tensor | None, recomputes: bool = False) -> list[Tensor | None]:
    call = setting.call.on(tensors[: len(setting.tape.needed)])
    saved = None if recomputes else tensors[len(call.inputs) : -result_count(call)]
    return gradients.backward(Library(setting.run), call, setting.tape, saved, tensors[-result_count(call) :])


_PASSES = Passes(_forward, _backward, partial(_backward, recomputes=True))


def with_gradient(call: Call, tape: gradients.Tape, run: Run) -> list[Any]:
    """The call's numbers include those of the tape's rules."""
    setting = _Setting(FrozenCall.of(call), tape, run)
    return list(differentiated(_PASSES, setting, call.inputs, call.signature.product != GROUPED))
