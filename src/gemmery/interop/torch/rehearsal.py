"""Runs code on meta tensors, to learn which kernels it will need and start compiling them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch

from gemmery.interop.torch.script import RECORDING
from gemmery.interop.torch.tensors import DTYPES, TENSORS
from gemmery.problem.view import WIDEST_ACCESS
from gemmery.runtime import pipeline
from gemmery.runtime.arrays import layout_of
from gemmery.runtime.call import Call
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.request import Request


class _Rehearsal:
    """It takes a recorder's place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return function(*args, **keywords)

    def launch(self, call: Call) -> list[Any]:
        layouts = tuple(
            layout_of(x.dtype, x.shape, x.stride(), x.storage_offset() * x.itemsize % WIDEST_ACCESS, self._device)
            for x in call.inputs + (call.outs or [])
        )
        job = pipeline.foresee(Request(call.signature, call.config, call.members, TENSORS, layouts, host_backend.get()))
        return call.outs or [call.inputs[0].new_empty(x.shape, dtype=DTYPES[x.dtype]) for x in job.members[0].outs]


def rehearse(function: Callable[[], Any], device: torch.device) -> None:
    """As if its tensors were on `device`. It must make no grouped call."""
    RECORDING[get_ident()] = _Rehearsal(device)
    try:
        function()
    finally:
        del RECORDING[get_ident()]
