"""Starts on all the kernels of a converted model's step, as soon as its first layer shows how many tokens there are.

Each kind of layer is rehearsed on meta tensors, in a thread of its own, while the first kernel compiles.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gemmery.interop.torch import internals
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.rehearsal import rehearse
from gemmery.interop.torch.tensors import PLAIN
from gemmery.runtime.cuda.driver import gpu
from gemmery.runtime.hosts import NUMPY, host_backend


class Layer(NamedTuple):
    """It computes function(setting, x, *weights), where x has rows of `width`."""

    function: Callable[..., Tensor]
    setting: Hashable
    width: int
    weights: list[Tensor]
    dtype: torch.dtype | None = None
    """Of x, if that is not the first weight's."""


Describe = Callable[[Any], Layer | None]

_layers: WeakKeyDictionary[nn.Module, Describe] = WeakKeyDictionary()
_foreseen: set[Any] = set()


def expect(layers: Iterable[tuple[nn.Module, Describe]]) -> None:
    _layers.update(layers)
    _foreseen.clear()


def look_ahead(x: Any) -> None:
    """`x` is a layer's input. Only the first of each power of two of tokens counts."""
    if internals.is_traced() or not _layers or type(x) not in PLAIN or not internals.is_unwatched([x]) or not x.dim():
        return
    device, trains, host = x.device, torch.is_grad_enabled(), host_backend.get()
    key = x.shape[:-1].numel().bit_length(), device, trains, autocast_type(x), host
    if key in _foreseen or (x.is_cpu and host is NUMPY):
        return
    _foreseen.add(key)
    if x.is_cuda:
        gpu(device.index)  # One thread alone starts the driver.
    kinds = dict.fromkeys(filter(None, (_kind(*each, device) for each in list(_layers.items()))))
    work = partial(rehearse, partial(_run, list(kinds), x.shape[:-1], trains), device)
    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="gemmery rehearsal").start()


def _kind(module: nn.Module, describe: Describe, device: torch.device) -> tuple[Any, ...] | None:
    with suppress(AttributeError):  # A wrapper may have taken its weights away.
        if (layer := describe(module)) and all(weight.device == device for weight in layer.weights):
            # Autocast leaves a bias as it is.
            types = [autocast_type(each) if each.dim() > 1 else each.dtype for each in layer.weights]
            facts = [
                (w.shape, w.stride(), dtype, w.requires_grad) for w, dtype in zip(layer.weights, types, strict=True)
            ]
            dtype = types[0] if layer.dtype is None else autocast_type(torch.empty(0, dtype=layer.dtype, device=device))
            return layer.function, layer.setting, layer.width, dtype, *facts
    return None


def _run(kinds: list[tuple[Any, ...]], tokens: torch.Size, trains: bool) -> None:
    """Every forward pass comes before the backward ones, as in a step. A layer that fails is left to its real call."""
    results = []
    for function, setting, width, of_x, *facts in kinds:
        with suppress(Exception):
            weights = [
                torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=trains and learns)
                for shape, strides, dtype, learns in facts
            ]
            x = torch.empty(*tokens, width, dtype=of_x, device="meta", requires_grad=trains)
            results.append(function(setting, x, *weights))
    for result in reversed(results if trains else []):
        with suppress(Exception):
            result.backward(torch.empty_like(result))
