"""Chooses a call's way from PyTorch's present state: sharded, transformed, traced, differentiated, or straight.

Each way but the straight one is imported at its first use.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import Tensor

from gemmery.errors import ConfigError, DTypeError
from gemmery.interop.torch import internals
from gemmery.interop.torch.autograd import needs_gradient
from gemmery.interop.torch.replay import launch, unrepeatable
from gemmery.interop.torch.tensors import PLAIN, TENSORS, WRAPPERS, are_plain
from gemmery.problem.signature import changed
from gemmery.runtime.arrays import refuse_foreign
from gemmery.runtime.call import Call


def run(call: Call) -> list[Any]:
    """Dynamo traces this."""
    tensors = call.inputs + (call.outs or [])
    others = [tensor for tensor in tensors if type(tensor) not in PLAIN]
    for tensor in others:
        if not (type(tensor).__name__ in WRAPPERS or (isinstance(tensor, Tensor) and internals.is_traced())):
            refuse_foreign(tensor, TENSORS.name)
    if any([hasattr(tensor, "placements") for tensor in others]):
        from gemmery.interop.torch.sharding import run_sharded

        return run_sharded(call, run)
    if internals.any_autocast():
        from gemmery.interop.torch.autocast import autocast_call

        call = autocast_call(call)
    return run_as_typed(call)


def run_group(call: Call) -> list[Any]:
    """Like `run`, which would ask each of thousands of tensors whether a transform has wrapped it."""
    tensors = call.inputs + (call.outs or [])
    is_straight = internals.is_unwatched(()) and internals.forward_level() < 0 and not internals.any_autocast()
    if is_straight and are_plain(tensors) and not needs_gradient(tensors):
        with suppress(DTypeError):  # A wrapped tensor has no memory, and is refused before anything is written.
            return launch(call)
    return run(call)


def run_as_typed(call: Call) -> list[Any]:
    tensors = call.inputs + (call.outs or [])
    is_transformed, is_differentiated = internals.is_transformed(tensors), needs_gradient(tensors)
    if call.outs is not None and (is_differentiated or is_transformed):
        raise ConfigError(
            "a call with out= has no gradient, and takes no part in torch.func: "
            "leave out= out, or call it under torch.no_grad()"
        )
    if is_transformed:
        from gemmery.interop.torch import transforms

        return transforms.run(call, run_as_typed)
    tape = None
    if is_differentiated:
        from gemmery.interop import gradients
        from gemmery.interop.torch.product_passes import with_gradient

        rules, numbers = gradients.rules_of(call, {})
        tape, call = (
            gradients.Tape(rules, tuple([each.requires_grad for each in tensors])),
            changed(call, numbers=numbers),
        )
        if rules:  # A user's derivative may follow a closure.
            unrepeatable()
    if internals.is_traced() or not all([type(tensor) in PLAIN for tensor in tensors]):
        from gemmery.interop.torch import operator

        return operator.run(call, tape)
    return launch(call) if tape is None else with_gradient(call, tape, run_as_typed)
