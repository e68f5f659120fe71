"""What each converted module will compute, for foresight.py to rehearse."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from torch import Tensor, nn

from gemmery.torch.foresight import Describe, Layer, expect
from gemmery.torch.fp8.dense import Fp8Linear, described_fp8_mlp
from gemmery.torch.fusion import is_fused
from gemmery.torch.gating import gated_mlp
from gemmery.torch.linear import Linear, are_bare, dense_linear
from gemmery.torch.quantized import QuantizedLinear, described_mlp


def expect_layers(modules: Sequence[nn.Module]) -> None:
    parts = {getattr(each, name) for each in modules if is_fused(each) for name in each._gemmery_roles.layers}
    expect((module, describe) for module in modules if module not in parts and (describe := _describer(module)))


def _describer(module: nn.Module) -> Describe | None:
    if type(module) is Linear or is_fused(module):
        return _of_mlp if is_fused(module) else _of_linear
    if type(module) in (QuantizedLinear, Fp8Linear):
        return methodcaller("described")
    if "transformers" in sys.modules:
        from gemmery.torch import transformers_layers as layers

        if isinstance(module, layers.Conv1D):
            return _of_conv1d if type(module) is layers.Conv1D else None
        if layers.runs_on_gemmery(module):
            from gemmery.torch.transformers_experts import described

            return described
    return None


def _of_linear(module: Any) -> Layer | None:
    if type(module) is not Linear or callable(module.activation):
        return None
    return Layer(
        dense_linear, module.activation, module.in_features, [module.weight, *[module.bias] * (module.bias is not None)]
    )


def _conv1d(_: None, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return dense_linear(None, x, weight.mT, bias)


def _of_conv1d(module: Any) -> Layer:
    return Layer(_conv1d, None, len(module.weight), [module.weight, module.bias])


def _of_mlp(module: Any) -> Layer | None:
    names, activation, _ = module._gemmery_roles
    layers = [getattr(module, name) for name in names]
    if not are_bare(layers):
        return described_mlp(activation, layers) or described_fp8_mlp(activation, layers)
    return Layer(gated_mlp, activation, layers[0].in_features, [layer.weight for layer in layers])
