"""Finds a model's own gated MLPs by what their `forward` does, and fuses them in place.

A `forward` must have no branch, and name nothing but its module's children and a few of PyTorch's functions. It then
runs once on stand-ins, which know only the steps of a gated MLP.
"""

from __future__ import annotations

import dis
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from gemmery.interop.torch.internals import may_be_hooked
from gemmery.torch.activations import name_of_function, name_of_module
from gemmery.torch.fp8.dense import Fp8Linear
from gemmery.torch.gated import fused_mlp
from gemmery.torch.linear import Linear
from gemmery.torch.quantized import QuantizedLinear
from gemmery.torch.subclasses import Forward, subclass_with

_LAYERS = Linear, QuantizedLinear, Fp8Linear
_HARMLESS = frozenset(("torch", "nn", "functional", "F", "chunk", "silu", "gelu", "relu", "sigmoid", "tanh"))


class Roles(NamedTuple):
    layers: tuple[str, ...]
    """The names of gate, up and down, or of the first two as one and of down."""
    activation: str
    activation_module: str | None


class _Step:
    """Stands for a tensor, as the expression that made it."""

    def __init__(self, *expression: Any) -> None:
        self.expression = expression

    def __mul__(self, other: _Step) -> _Step:
        return _Step("*", self.expression, other.expression)

    def chunk(self, chunks: int, dim: int = 0) -> list[_Step]:
        return [_Step("chunk", (index, chunks, dim), self.expression) for index in range(chunks)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), keywords: Any = None) -> _Step:
        (x,), options = args, {name: value for name, value in (keywords or {}).items() if name != "inplace"}
        return _Step("activation", name_of_function(function, **options), None, x.expression)


def _stand_in(name: str, child: nn.Module, x: _Step) -> _Step:
    if type(child) in _LAYERS:
        return _Step("layer", name, x.expression)
    return _Step("activation", name_of_module(child), name, x.expression)


def _roles_of(module: nn.Module) -> Roles | None:
    children = {name: partial(_stand_in, name, child) for name, child in module.named_children()}
    forward = type(module).forward
    if (
        type(forward) is not FunctionType
        or forward.__closure__
        or set(forward.__code__.co_names) - {*children, *_HARMLESS}
    ):
        return None
    if any(instruction.opcode in dis.hasjrel for instruction in dis.get_instructions(forward)):
        return None
    try:
        found = forward(SimpleNamespace(**children), _Step("x")).expression
    except Exception:  # It is a stranger's code, and may fail on the stand-ins in any way.
        return None
    match found:
        case ("layer", down, ("*", ("activation", str(name), by, gate), up)) | (
            "layer",
            down,
            ("*", up, ("activation", str(name), by, gate)),
        ):
            match gate, up:
                case ("layer", first, ("x",)), ("layer", second, ("x",)) if first != second:
                    return Roles((first, second, down), name, by)
                case ("chunk", (0, 2, -1), ("layer", both, ("x",)) as whole), ("chunk", (1, 2, -1), same) if (
                    same == whole
                ):
                    return Roles((both, down), name, by)
    return None


def _fused(own: Any, own_forward: Forward) -> Forward:
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        """The module's own runs if any part has since been replaced, wrapped or hooked."""
        layers, activation, by = self._gemmery_roles
        if len(args) == 1 and not keywords and own.forward is own_forward:
            module = None if by is None else getattr(self, by)
            if module is None or (name_of_module(module) == activation and not may_be_hooked([module])):
                found = fused_mlp(activation, args[0], [getattr(self, name) for name in layers])
                if found is not None:
                    return found
        return own.forward(self, *args, **keywords)

    return forward


def is_fused(module: nn.Module) -> bool:
    return "_gemmery_roles" in vars(module)


def fusion_of(module: nn.Module) -> tuple[type, Roles] | None:
    """The class for a module to take, and its parts. Its linear layers must have been converted."""
    layers = [child for child in module.children() if type(child) in _LAYERS]
    if not 2 <= len(layers) <= 3 or is_fused(module) or any(layer.bias is not None for layer in layers):
        return None
    own: Any = type(module)
    if own.__reduce__ is not object.__reduce__:  # It is pickled in a way of its own.
        return None
    roles = _roles_of(module)
    if roles is None or len({getattr(module, name).weight.shape for name in roles.layers[:-1]}) > 1:
        return None
    return subclass_with(_fused, own), roles
