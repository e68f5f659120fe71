"""Linear layers, and the conversion of a model's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gemmery import ops
from gemmery.api import matmul
from gemmery.errors import ConfigError
from gemmery.frameworks.torch import DTYPES
from gemmery.operands import Scaled
from gemmery.problem.dtypes import FP8, dtype_of
from gemmery.quantizing import quantize

Activation = Callable[[Any], Any]
Model = TypeVar("Model", bound=nn.Module)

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


def _affine(
    x: Any, weight: Any, bias: Tensor | None, activation: Activation | str | None, out_dtype: Any = None
) -> Any:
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
        return _affine(input, self.weight, self.bias, self.activation)


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    """For serving. Weights are fp8 with a scale for each output, and each row of the input is quantised on the way in.

    `convert` makes these. The buffers hold raw bits, so that `model.half()` and its kin leave them alone.
    """

    activation: Activation | str | None = None
    weight = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and input.requires_grad:
            raise ConfigError(
                "a quantised layer has no gradient: run the model under torch.no_grad() or inference_mode()"
            )
        rows = quantize(input.reshape(-1, self.in_features), self.format, block=(1, None))
        weight = Scaled(self.weight_bits.view(self.format), self.scale_bits.view(torch.float32))
        bias = None if self.bias is None else self.bias.detach()
        return _affine(rows, weight, bias, self.activation, input.dtype).reshape(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self.format}"


def convert(model: Model, *, quantize_to: Any = None) -> Model:
    """Turns a model's nn.Linear layers into gemmery's, in place, and returns the model.

    Each layer stays the same object, with its parameters, ties and hooks. Subclasses of nn.Linear
    are left as they are. With `quantize_to`, an fp8 format, they become QuantizedLinear instead.
    """
    target = None if quantize_to is None else DTYPES[dtype_of(quantize_to, "quantize_to", FP8)]
    layers = [module for module in model.modules() if type(module) in (nn.Linear, Linear)]
    if target is None:
        for layer in layers:
            layer.__class__ = Linear
        return model
    # Every weight is quantised before any layer changes, so that a failure leaves the model whole.
    weights = {id(layer.weight): layer.weight for layer in layers}
    quantised = {key: quantize(weight.detach(), target, block=(1, None)) for key, weight in weights.items()}
    bits = {key: (each.values.view(torch.uint8), each.scale.view(torch.int32)) for key, each in quantised.items()}
    for layer in layers:
        weight_bits, scale_bits = bits[id(layer.weight)]
        del layer.weight
        layer.__class__, layer.format = QuantizedLinear, target
        layer.register_buffer("weight_bits", weight_bits)
        layer.register_buffer("scale_bits", scale_bits)
    return model
