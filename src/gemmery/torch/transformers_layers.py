"""Recognises transformers' layers, and runs GPT-2's Conv1D. Importing this imports transformers, of any version."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations, pytorch_utils

from gemmery.interop.torch.replay import repeated
from gemmery.torch.activations import MODULES
from gemmery.torch.fp8.dense import fp8_linear
from gemmery.torch.linear import linear

IMPLEMENTATION = "gemmery"
_WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    **dict.fromkeys(("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"), "gelu_tanh"),
}
MODULES.update({getattr(activations, kind): name for kind, name in _ACTIVATIONS.items() if hasattr(activations, kind)})


def _conv1d(_: None, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return linear(None, x, weight.mT, bias)


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    """A linear layer whose weight is (in, out)."""

    def forward(self, x: Tensor) -> Any:
        return repeated(_conv1d, None, x, self.weight, self.bias)


def _fp8_conv1d(_: None, x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return fp8_linear(None, x, weight.mT, bias)


class Fp8Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Any:
        return repeated(_fp8_conv1d, None, x, self.weight, self.bias)


def is_stock_conv1d(module: nn.Module) -> bool:
    return type(module) is pytorch_utils.Conv1D


def is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for experts, with weights that no other library has quantised."""
    described = all(hasattr(module, name) for name in ("config", "has_gate", "has_bias", "is_transposed", "down_proj"))
    return described and getattr(module.down_proj, "dtype", None) in _WEIGHT_TYPES


def runs_on_gemmery(module: Any) -> bool:
    return isinstance(module, Conv1D) or (
        is_experts(module) and module.config._experts_implementation == IMPLEMENTATION
    )
