"""The linear layer, with its bias and activation fused."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmery.api.products import matmul
from gemmery.errors import ConfigError, DTypeError
from gemmery.interop.torch.autocast import autocast_operand
from gemmery.interop.torch.autograd import Passes, differentiated, stand_in, takes_own_passes
from gemmery.interop.torch.internals import may_be_hooked
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.routines import autocast_input, column_sums
from gemmery.interop.torch.tensors import PLAIN, WRAPPERS
from gemmery.torch.activations import Activation, activation_function, checked_activation
from gemmery.torch.foresight import look_ahead


def can_multiply(x: Any, weight: Any) -> bool:
    """False for what is not a dense tensor with values: meta, a subclass, jagged, or an fx proxy."""
    if not (
        (type(x) in PLAIN or type(x).__name__ in WRAPPERS)
        and (type(weight) in PLAIN or type(weight).__name__ in WRAPPERS)
    ):
        return False
    return not (x.is_meta or x.is_nested) and x.layout == weight.layout == torch.strided


def of_one_type(x: Any, *weights: Any) -> list[Any]:
    """A product would promote unequal floats, and run slowly. As in PyTorch, a layer refuses them."""
    for weight in weights:
        if weight.dtype != x.dtype and min(weight.dtype.itemsize, x.dtype.itemsize) > 1:
            raise DTypeError(
                f"the input is {x.dtype} and a weight is {weight.dtype}: convert one of them, or use autocast"
            )
    return [x, *weights]


def affine(x: Any, weight: Any, bias: Tensor | None, activation: Activation | None, out_dtype: Any = None) -> Any:
    if activation is None and (bias is None or _is_split_along_k(weight)):
        result = matmul(x, weight.mT, out_dtype=out_dtype)
        return result if bias is None else result + bias.to(result.dtype)

    def epilogue(acc: Any, *bias: Any) -> Any:
        acc = acc + bias[0] if bias else acc
        return acc if activation is None else activation_function(activation)(acc)

    return matmul(x, weight.mT, epilogue=epilogue, args=() if bias is None else (bias,), out_dtype=out_dtype)


def _is_split_along_k(weight: Any) -> bool:
    """A DTensor's partial sums cannot go through an epilogue. They take the bias after their one all-reduce."""
    return type(weight) not in PLAIN and any([each.is_shard(1) for each in getattr(weight, "placements", ())])


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


class _Setting(NamedTuple):
    needed: tuple[bool, ...]
    bias_type: torch.dtype | None


def _forward(setting: _Setting, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return affine(x, weight, bias, None), (x if setting.needed[1] else stand_in(x), weight)


def _backward(setting: _Setting, x: Tensor, weight: Tensor, dy: Tensor, sums: Any = column_sums) -> list[Tensor | None]:
    return [
        matmul(dy, weight) if setting.needed[0] else None,
        matmul(as_rows(dy).mT, as_rows(x)) if setting.needed[1] else None,
        *(sums(as_rows(dy), setting.bias_type) if wanted else None for wanted in setting.needed[2:]),
    ]


_PASSES = Passes(_forward, _backward, partial(_backward, sums=lambda rows, dtype: rows.sum(dim=0, dtype=dtype)))
"""Those of any product would do, but autograd would then take a node for the weight's transpose too."""


def linear(activation: Activation | None, x: Any, weight: Any, bias: Tensor | None = None) -> Any:
    if activation is None and not (can_multiply(x, weight) and (bias is None or can_multiply(x, bias))):
        return nn.functional.linear(x, weight, bias)
    look_ahead(x)
    return dense_linear(activation, x, weight, bias)


def dense_linear(activation: Activation | None, x: Any, weight: Any, bias: Tensor | None = None) -> Any:
    """Always on our kernels. A rehearsal calls it on meta tensors."""
    given = [x, weight] if bias is None else [x, weight, bias]
    if (
        activation is not None
        or torch.compiler.is_dynamo_compiling()
        or not takes_own_passes(given)
        or weight.stride(1) != 1
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        x, weight = of_one_type(autocast_input(x), autocast_input(weight))
        return affine(x, weight, bias, activation)
    inputs = [*of_one_type(autocast_operand(x), autocast_operand(weight)), *given[2:]]
    setting = _Setting(tuple(each.requires_grad for each in inputs), None if bias is None else bias.dtype)
    return differentiated(_PASSES, setting, inputs, repeats=True)


class Linear(nn.Linear):  # type: ignore[misc]
    """nn.Linear, with its bias and an optional activation fused into the product."""

    activation: Activation | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else checked_activation(activation)

    def forward(self, input: Tensor) -> Tensor:
        activation, bias = self.activation, self.bias
        run = repeated if activation is None or type(activation) is str else directly
        return (
            run(linear, activation, input, self.weight)
            if bias is None
            else run(linear, activation, input, self.weight, bias)
        )


_FORWARD = Linear.forward


def are_bare(layers: Sequence[Any], kind: Any = Linear, forward: Any = _FORWARD) -> bool:
    """Whether their weights say all that they do: none is quantised, wrapped by an adapter, or hooked.

    They must be of the class `kind`, whose `forward` must still be the given one.
    """
    for layer in layers:
        if type(layer) is not kind or layer.bias is not None or layer.activation is not None:
            return False
    return kind.forward is forward and not may_be_hooked(layers)


def bare_weights(x: Any, layers: Sequence[Any]) -> list[Tensor]:
    """Empty unless the layers are bare, and a fused product can take `x` and their weights."""
    if not are_bare(layers):
        return []
    weights = [layer.weight for layer in layers]
    for weight in weights:
        if type(weight) not in PLAIN and (type(weight).__name__ not in WRAPPERS or hasattr(weight, "placements")):
            return []
    return weights if can_multiply(x, weights[0]) else []


def _refuse_adapters(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """peft keeps the layer that it adapts as `base_layer`, and adds to that layer's result."""
    if name == "base_layer" and isinstance(layer, Linear) and layer.activation is not None:
        raise ConfigError(
            "an adapter would be added after this layer's fused activation, and before it once merged: "
            "make the Linear without activation=, and apply the activation after it"
        )


nn.modules.module.register_module_module_registration_hook(_refuse_adapters)
