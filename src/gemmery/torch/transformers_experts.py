"""Registers gemmery as an implementation of the experts in transformers 5."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations import moe

from gemmery import ops
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.internals import may_be_hooked
from gemmery.torch.activations import Gate, name_of_module
from gemmery.torch.experts import AS_TYPED, products_of, sorted_pairs, spread
from gemmery.torch.foresight import Layer
from gemmery.torch.holder import in_16_bits
from gemmery.torch.linear import can_multiply
from gemmery.torch.packed import operands
from gemmery.torch.quantized_experts import QuantizedExperts, quantized_experts
from gemmery.torch.transformers_layers import IMPLEMENTATION

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)


def take_over(experts: Any) -> None:
    """With a config of its own, so that other layers keep their implementation."""
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = IMPLEMENTATION
    experts._gemmery_forward = experts_forward  # Loading a pickle then imports this module, which registers the name.


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """The usual gate is fused into the products. Any other runs between them, as the module's own code."""
    name, routing = "gate_up_proj" if module.has_gate else "up_proj", (top_k_index, top_k_weights)
    is_quantized = isinstance(module, QuantizedExperts)
    first = module.arrays()[0] if is_quantized else getattr(module, name)
    if not can_multiply(hidden_states, first):
        return moe.batched_mm_experts_forward(module, hidden_states, *routing)
    biases = [getattr(module, f"{each}_bias") for each in (name, "down_proj")] if module.has_bias else []
    normalises = getattr(module, "has_post_expert_norm", False)
    products = AS_TYPED if is_quantized else products_of(module)
    if is_quantized:
        if not normalises and (gating := _fusable_activation(module) or _gate_of_gpt_oss(module)):
            return module.gated(gating, True, hidden_states, *routing, *biases).to(hidden_states.dtype)
        x, (*ups, down) = in_16_bits(hidden_states), operands(module.storages, module.arrays())
    else:
        up, down = (first.mT, module.down_proj.mT) if module.is_transposed else (first, module.down_proj)
        x, ups = hidden_states.to(autocast_type(up)), [up]
        if not (biases or normalises) and (activation := _fusable_activation(module)):
            return products.gated(activation, x, *routing, up, down).to(hidden_states.dtype)

    up_bias, down_bias = [each[:, None] for each in biases] or (None, None)
    order, places, ends = sorted_pairs(top_k_index, down.shape[0])
    rows = spread(x, order, top_k_index.shape[-1])
    of_ups = [up_bias] * len(ups) if up_bias is None or len(ups) == 1 else module.layout.split(up_bias, 2)
    parts = [products.layer(rows, each, ends, bias) for each, bias in zip(ups, of_ups, strict=True)]
    both = parts[0] if len(parts) == 1 else module.layout.joined(parts, 1)
    hidden = (module._apply_gate if module.has_gate else module.act_fn)(both)
    rows = products.layer(hidden.to(x.dtype), down, ends, down_bias)
    if normalises:
        rows = module._apply_post_expert_norm(rows, top_k_index.reshape(-1)[order].clamp(max=down.shape[0] - 1))
    return (rows[places] * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def _gate_of_gpt_oss(module: Any) -> Gate | None:
    is_stock = type(module).__name__ == "GptOssExperts" and "_apply_gate" not in module.__dict__
    if is_stock and type(module)._apply_gate.__code__.co_filename.endswith("modeling_gpt_oss.py"):
        return Gate(_ClampedGate(module.alpha, module.limit))  # type: ignore[arg-type]
    return None


class _ClampedGate(NamedTuple):
    """Equal for equal numbers, so that it can key a shortcut."""

    alpha: float
    limit: float

    def __call__(self, gate: Any, up: Any) -> Any:
        gate = ops.minimum(gate, self.limit)
        return (ops.clamp(up, -self.limit, self.limit) + 1) * gate * ops.sigmoid(gate * self.alpha)


def described(module: Any) -> Layer | None:
    """Only the fused form is rehearsed, and only where the config says how many experts a token takes."""
    activation, choices = _fusable_activation(module), getattr(module.config, "num_experts_per_tok", None)
    if module.has_bias or module.is_transposed or not (activation and choices):
        return None
    if isinstance(module, QuantizedExperts):
        setting = quantized_experts, module.setting(activation), choices
        return Layer(_rehearsed, setting, module.layout.width, module.arrays(), module.dense_type)
    weights = [module.gate_up_proj, module.down_proj]
    return Layer(_rehearsed, (products_of(module).rehearsed, activation, choices), module.down_proj.shape[1], weights)


def _rehearsed(setting: tuple[Any, Any, int], x: Tensor, *weights: Tensor) -> Any:
    function, own, choices = setting
    shares = x.new_empty(*x.shape[:-1], choices).requires_grad_(x.requires_grad)
    return function(own, x, shares.long(), shares, *weights)


def _fusable_activation(module: Any) -> str | None:
    usual = module.has_gate and type(module)._apply_gate is _DEFAULT_GATE and "_apply_gate" not in module.__dict__
    activation = name_of_module(module.act_fn) if usual else None
    return None if activation is None or may_be_hooked([module.act_fn]) else activation


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
