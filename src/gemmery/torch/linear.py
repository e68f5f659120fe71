"""The linear layer, with its bias and activation fused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmery import ops
from gemmery.api.products import matmul
from gemmery.errors import ConfigError
from gemmery.interop.torch.tensors import PLAIN, WRAPPERS

Activation = Callable[[Any], Any]

ACTIVATIONS = {name: getattr(ops, name) for name in ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")}


def checked_activation(given: Activation | str) -> Activation | str:
    """A name stays a name, so that the module can be pickled."""
    if callable(given):
        return given
    if str(given).strip().lower() not in ACTIVATIONS:
        raise ConfigError(f"activation must be a function of gm.ops, or one of {', '.join(ACTIVATIONS)}, not {given!r}")
    return given.strip().lower()


def activation_function(given: Activation | str) -> Activation:
    function: Activation = ACTIVATIONS[given] if isinstance(given, str) else given
    return function


def can_multiply(x: Any, weight: Any) -> bool:
    """False for what is not a dense tensor with values: meta, a subclass, jagged, or an fx proxy."""
    if not (
        (type(x) in PLAIN or type(x).__name__ in WRAPPERS)
        and (type(weight) in PLAIN or type(weight).__name__ in WRAPPERS)
    ):
        return False
    return not (x.is_meta or x.is_nested) and x.layout == weight.layout == torch.strided


def affine(x: Any, weight: Any, bias: Tensor | None, activation: Activation | str | None, out_dtype: Any = None) -> Any:
    if bias is None and activation is None:
        return matmul(x, weight.mT, out_dtype=out_dtype)

    def epilogue(acc: Any, *bias: Any) -> Any:
        acc = acc + bias[0] if bias else acc
        return acc if activation is None else activation_function(activation)(acc)

    return matmul(x, weight.mT, epilogue=epilogue, args=() if bias is None else (bias,), out_dtype=out_dtype)


class Linear(nn.Linear):  # type: ignore[misc]
    """nn.Linear, with its bias and an optional activation fused into the product."""

    activation: Activation | str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation | str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else checked_activation(activation)

    def forward(self, input: Tensor) -> Tensor:
        if self.activation is None and not can_multiply(input, self.weight):
            return nn.functional.linear(input, self.weight, self.bias)
        return affine(input, self.weight, self.bias, self.activation)


def _refuse_adapters(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """peft keeps the layer that it adapts as `base_layer`, and adds to that layer's result."""
    if name == "base_layer" and isinstance(layer, Linear) and layer.activation is not None:
        raise ConfigError(
            "an adapter would be added after this layer's fused activation, and before it once merged: "
            "make the Linear without activation=, and apply the activation after it"
        )


nn.modules.module.register_module_module_registration_hook(_refuse_adapters)
