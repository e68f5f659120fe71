"""The modules for gated MLPs, dense and as a mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.api.products import matmul
from gemmery.errors import ConfigError, DTypeError, ShapeError
from gemmery.torch.activations import Activation, Gate, activation_function, checked_activation
from gemmery.torch.experts import products_of
from gemmery.torch.fp8.dense import fp8_mlp
from gemmery.torch.gating import gated_mlp
from gemmery.torch.linear import Linear, bare_weights
from gemmery.torch.quantized import quantized_mlp
from gemmery.torch.quantized_experts import QuantizedExperts


def _gating(g: Tensor, u: Tensor, activation: Activation) -> Any:
    """By itself, as the epilogue of a product with K = 0."""
    no_a, no_b = g.new_empty(*g.shape[:-1], 0), g.new_empty(0, g.shape[-1])
    return matmul(no_a, no_b, epilogue=lambda _, g, u: activation_function(activation)(g) * u, args=(g, u))


def fused_mlp(activation: Activation, x: Any, layers: Sequence[Any]) -> Any:
    """None if the layers must run one by one."""
    if weights := bare_weights(x, layers):
        return gated_mlp(activation, x, *weights)
    found = quantized_mlp(activation, x, layers)
    return fp8_mlp(activation, x, layers) if found is None else found


class GatedMLP(nn.Module):  # type: ignore[misc]
    """Its state dict is that of a Llama-style MLP: gate_proj, up_proj and down_proj, without biases."""

    def __init__(
        self, width: int, hidden: int, *, activation: Activation = "silu", device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.activation = checked_activation(activation)
        self.gate_proj = Linear(width, hidden, False, device, dtype)
        self.up_proj = Linear(width, hidden, False, device, dtype)
        self.down_proj = Linear(hidden, width, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if (found := fused_mlp(self.activation, x, (self.gate_proj, self.up_proj, self.down_proj))) is not None:
            return found
        return self.down_proj(_gating(self.gate_proj(x), self.up_proj(x), self.activation))


class Experts(nn.Module):  # type: ignore[misc]
    """`gate_up_proj` is (experts, 2·hidden, width), the gate's rows first. `down_proj` is (experts, width, hidden).

    A state dict may instead hold each expert's own gate_proj, up_proj and down_proj weights. With `bias`, there are
    `gate_up_proj_bias` and `down_proj_bias` too. `gate`, a function of the two projections that is written like an
    epilogue, takes the place of activation(gate) * up.
    """

    gate: Callable[[Any, Any], Any] | None = None

    def __init__(
        self,
        experts: int,
        width: int,
        hidden: int,
        *,
        activation: Activation = "silu",
        gate: Callable[[Any, Any], Any] | None = None,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if gate is not None and (not callable(gate) or activation != "silu"):
            raise ConfigError("gate is a function such as lambda g, u: gm.ops.silu(g) * u, and replaces activation")
        self.activation, self.gate = checked_activation(activation), gate
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * hidden, width, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(experts, width, hidden, device=device, dtype=dtype))
        for name, size in (("gate_up_proj_bias", 2 * hidden), ("down_proj_bias", width)) if bias else ():
            setattr(self, name, nn.Parameter(torch.empty(experts, size, device=device, dtype=dtype)))
        self.reset_parameters()

    def _biases(self) -> list[Tensor]:
        return [self.gate_up_proj_bias, self.down_proj_bias] if hasattr(self, "down_proj_bias") else []

    def _weights_and_biases(self) -> list[Tensor]:
        return [self.gate_up_proj, self.down_proj, *self._biases()]

    def reset_parameters(self) -> None:
        """As nn.Linear does."""
        for index, each in enumerate(parameters := self._weights_and_biases()):
            bound = 1 / math.sqrt(parameters[index % 2].shape[-1])
            nn.init.uniform_(each, -bound, bound)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        keys = [
            [f"{prefix}{e}.{name}_proj.weight" for e in range(len(self.down_proj))] for name in ("gate", "up", "down")
        ]
        if all(key in state_dict for column in keys for key in column):
            gate, up, down = (torch.stack([state_dict.pop(key) for key in column]) for column in keys)
            state_dict.update({f"{prefix}gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}down_proj": down})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """For each token, the weighted sum of its chosen experts' outputs. An id out of range adds nothing."""
        width = self.layout.width if isinstance(self, QuantizedExperts) else self.down_proj.shape[1]
        if topk_ids.shape != topk_weights.shape or topk_ids.shape[:-1] != x.shape[:-1] or x.shape[-1] != width:
            raise ShapeError(
                f"x must be (..., {width}), and topk_ids and topk_weights both (..., k), "
                f"but they are {tuple(x.shape)}, {tuple(topk_ids.shape)} and {tuple(topk_weights.shape)}"
            )
        if topk_ids.is_floating_point() or topk_ids.dtype == torch.bool or not topk_weights.is_floating_point():
            raise DTypeError(
                f"topk_ids must be integers and topk_weights floats, not {topk_ids.dtype} and {topk_weights.dtype}"
            )
        gating = self.activation if self.gate is None else Gate(self.gate)
        if isinstance(self, QuantizedExperts):
            return self.gated(gating, self.gate is None, x, topk_ids, topk_weights, *self._biases())
        return products_of(self).gated(gating, x, topk_ids, topk_weights, *self._weights_and_biases())
