"""Recognises transformers' layers, and runs GPT-2's Conv1D. Importing this imports transformers, of any version."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import pytorch_utils

from gemmery.torch.linear import affine, can_multiply

IMPLEMENTATION = "gemmery"
_WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Conv1D(pytorch_utils.Conv1D):  # type: ignore[misc]
    """A linear layer whose weight is (in, out)."""

    def forward(self, x: Tensor) -> Any:
        return affine(x, self.weight.mT, self.bias, None) if can_multiply(x, self.weight) else super().forward(x)


def is_stock_conv1d(module: nn.Module) -> bool:
    return type(module) is pytorch_utils.Conv1D


def is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for experts, with weights that are not quantised."""
    described = all(hasattr(module, name) for name in ("config", "has_gate", "has_bias", "is_transposed", "down_proj"))
    return described and getattr(module.down_proj, "dtype", None) in _WEIGHT_TYPES


def runs_on_gemmery(module: Any) -> bool:
    return isinstance(module, Conv1D) or (
        is_experts(module) and module.config._experts_implementation == IMPLEMENTATION
    )
