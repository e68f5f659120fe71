"""Sends a call on tensors straight to the pipeline, unless PyTorch must see it."""

from __future__ import annotations

from typing import Any

import torch

from gemmery.interop.torch import internals
from gemmery.interop.torch.shortcuts import shortcut_of
from gemmery.interop.torch.tensors import PLAIN, TENSORS, WRAPPERS, refuse_forward_mode
from gemmery.problem.signature import MATMUL, OperandSignature, Signature
from gemmery.runtime import pipeline
from gemmery.runtime.arrays import ArrayLibrary
from gemmery.runtime.call import Call
from gemmery.runtime.frameworks import REGISTERED, Framework
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import MEMO, Shortcut

_BARE = Signature(MATMUL, (OperandSignature(), OperandSignature()))


def _through_operator(call: Call) -> list[Any]:
    from gemmery.interop.torch import operator  # Registering the op would slow a first call that needs none.

    return operator.run(call)


class PyTorch(Framework):
    def run(self, call: Call) -> list[Any]:
        tensors = call.inputs if call.outs is None else call.inputs + call.outs
        if self.library_for(tensors) is not TENSORS or internals.is_watched():
            return _through_operator(call)
        launcher, tensors, addresses = pipeline.look_up(TENSORS, call)
        if call.outs is not None:
            return pipeline.launch(call, launcher, tensors, addresses)
        is_bare = call.signature == _BARE and call.numbers[0] == 1 and call.config is None
        if is_bare and (shortcut := shortcut_of(call, launcher)):
            MEMO.remember_shortcut(tensors[0], tensors[1], shortcut)
        return launcher.run(call, tensors[0], addresses)

    def library_for(self, arrays: list[Any]) -> ArrayLibrary | str:
        if internals.forward_level() >= 0:
            refuse_forward_mode([tensor for tensor in arrays if type(tensor) in PLAIN])
        differentiates = torch.is_grad_enabled()
        for tensor in arrays:
            if type(tensor) in PLAIN:
                if differentiates and tensor.requires_grad:
                    return "gives no gradient: call the product itself, or use torch.no_grad()"
            elif type(tensor).__name__ in WRAPPERS:
                return f"takes plain tensors: a {type(tensor).__name__} works only in the products themselves"
        return TENSORS

    def run_planned(self, call: Call, launcher: Launcher, arrays: list[Any], addresses: list[int]) -> list[Any]:
        """A tracer or a counter must see the product. A plan's types are fixed, so autocast must not."""
        if not internals.is_traced():
            return pipeline.launch(call, launcher, arrays, addresses)
        with torch.autocast(arrays[0].device.type, enabled=False):
            return _through_operator(call)

    def shortcut(self, call: Call, launcher: Launcher) -> Shortcut | None:
        return None if internals.is_traced() or internals.any_autocast() else shortcut_of(call, launcher)


REGISTERED[__name__] = PyTorch()
