"""Layers that are given one input, such as q, k and v, quantise it once.

A copy lasts for one call of the module that holds the layers, in one thread. That module's `forward` must show that
the input cannot change meanwhile: it only hands it to those layers or asks for its shape, and writes nothing in place
between them. A version counter alone would not do, since inference tensors have none and `.data` goes round it.
"""

from __future__ import annotations

import dis
import inspect
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gemmery.interop.torch import internals
from gemmery.interop.torch.replay import repeated
from gemmery.interop.torch.tensors import PLAIN
from gemmery.torch.subclasses import Forward, become, subclass_with

FEW_TOKENS = 128
"""Up to so many, a product waits for its weight, and a launch that quantises the input is not repaid."""
_DESCRIBING = r"\.(?:shape|size|ndim|dim|dtype|device)"
_WRITING = re.compile(r"<write>|\.\w*[^_\W]_ |'(out|inplace)'")


class _Sharers(NamedTuple):
    name: str
    place: int
    """Of the parameter, after self."""
    layers: tuple[str, ...]
    few: int
    """The elements of FEW_TOKENS."""


class _Scope(threading.local):
    current: tuple[Tensor, dict[Any, list[Tensor]]] | None = None


_scope = _Scope()


def is_shared(x: Any) -> bool:
    return not is_dynamo_compiling() and (current := _scope.current) is not None and current[0] is x


def copy_of(x: Tensor, make: Callable[[Any, Tensor], list[Tensor]], setting: Hashable) -> list[Tensor]:
    """make(setting, x), for an x that is shared."""
    assert _scope.current
    stream = internals.current_stream(x.get_device()) if x.is_cuda else None
    key, copies = (make, setting, stream, internals.version_of(x)), _scope.current[1]
    if key not in copies:
        copies[key] = repeated(make, setting, x)
    return copies[key]


def _words(function: FunctionType) -> Iterator[str]:
    """Its instructions, in a form that is the same in each version of Python."""
    for each in dis.get_instructions(function):
        name = each.opname
        if "FAST" in name:
            yield from (f"${local}" for local in (each.argval if isinstance(each.argval, tuple) else [each.argval]))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            yield f".{each.argval}"
        elif name in ("STORE_SUBSCR", "STORE_SLICE") or (name == "BINARY_OP" and each.argrepr.endswith("=")):
            yield "<write>"
        elif name in ("KW_NAMES", "LOAD_CONST") and each.arg is not None:
            yield repr(function.__code__.co_consts[each.arg]).replace("$", "")
        elif name not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG"):
            yield f"({each.arg})" if name == "CALL" else name


def _sharers_in(module: nn.Module) -> _Sharers | None:
    layers = {name: each for name, each in module.named_children() if getattr(each, "quantizes_input", False)}
    forward = inspect.unwrap(type(module).forward)
    if len(layers) < 2 or type(forward) is not FunctionType or (code := forward.__code__).co_argcount < 2:
        return None
    text, (own, *parameters) = " ".join([*_words(forward), ""]), code.co_varnames[: code.co_argcount]
    for place, name in enumerate(parameters):
        found = re.finditer(rf"\${own} \.(\w+) \${name} \(1\) ", text)
        calls = [call for call in found if call[1] in layers]
        if len(calls) < 2 or name in code.co_cellvars:
            continue
        span = text if "JUMP_BACKWARD" in text else text[calls[0].start() : calls[-1].end()]
        uses = len(re.findall(rf"\${name} (?!{_DESCRIBING} )", text))
        if uses == len(calls) and not _WRITING.search(span):
            names = tuple(call[1] for call in calls)
            return _Sharers(name, place, names, FEW_TOKENS * layers[names[0]].in_features)
    return None


def _is_safe(module: Any, x: Tensor, arguments: list[Any]) -> bool:
    """Whether only the layers themselves can reach x's memory."""
    layers = [getattr(module, name) for name in module._gemmery_sharers.layers]
    if not all(getattr(each, "quantizes_input", False) for each in layers) or internals.may_be_hooked(layers):
        return False
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not (all(type(each) in PLAIN for each in tensors) and internals.are_dense(tensors)):
        return False
    return sum(each.untyped_storage() is x.untyped_storage() for each in tensors) == 1


def _sharing(own: Any, own_forward: Forward) -> Forward:
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        name, place, _, few = self._gemmery_sharers
        x = args[place] if len(args) > place else keywords.get(name)
        is_worth_it = not is_dynamo_compiling() and type(x) in PLAIN and x.numel() > few  # type: ignore[union-attr]
        if not (is_worth_it and own.forward is own_forward and _is_safe(self, x, [*args, *keywords.values()])):
            return own.forward(self, *args, **keywords)
        outer, _scope.current = _scope.current, (x, {})
        try:
            return own_forward(self, *args, **keywords)
        finally:
            _scope.current = outer

    return forward


def share_inputs(module: nn.Module) -> None:
    """Of a module whose layers have their final classes. One that has been given a `forward` of ours is left."""
    own: Any = type(module)
    is_pickled_as_usual = own.__reduce__ is object.__reduce__ and own.__reduce_ex__ is object.__reduce_ex__
    if is_pickled_as_usual and (sharers := _sharers_in(module)):
        become(module, subclass_with(_sharing, own))
        module._gemmery_sharers = sharers
