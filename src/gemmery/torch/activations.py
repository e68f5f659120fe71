"""Activations: by name, as users' functions, and as PyTorch's own modules and functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gemmery import ops
from gemmery.errors import ConfigError

Activation = Callable[[Any], Any] | str
"""A name fixes what it computes. A function may follow a closure, so it is traced on every call."""


class Gate(NamedTuple):
    """Takes the place of activation(gate) * up."""

    function: Callable[[Any, Any], Any]


Gating = Activation | Gate

_NAMED = {name: getattr(ops, name) for name in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")}
MODULES: dict[type, str] = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
"""Exact classes. Those of transformers join when it is met."""
_FUNCTIONS = {
    **dict.fromkeys((functional.relu, torch.relu), "relu"),
    functional.silu: "silu",
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
}


def checked_activation(given: Activation) -> Activation:
    if callable(given):
        return next((name for name, function in _NAMED.items() if function is given), given)
    if str(given).strip().lower() not in _NAMED:
        raise ConfigError(f"activation must be a function of gm.ops, or one of {', '.join(_NAMED)}, not {given!r}")
    return given.strip().lower()


def activation_function(given: Activation) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = _NAMED[given] if isinstance(given, str) else given
    return function


def gate_function(given: Gating) -> Callable[[Any, Any], Any]:
    return given.function if isinstance(given, Gate) else lambda gate, up: activation_function(given)(gate) * up


def name_of_module(module: Any) -> str | None:
    return (
        name_of_function(functional.gelu, module.approximate) if type(module) is nn.GELU else MODULES.get(type(module))
    )


def name_of_function(function: Any, approximate: str = "none") -> str | None:
    if function is functional.gelu:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return _FUNCTIONS.get(function)
