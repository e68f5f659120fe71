"""Registers gemmery as an implementation of the experts in transformers 5."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from transformers.integrations import moe

from gemmery.api.products import ragged_matmul
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.internals import may_be_hooked
from gemmery.torch.activations import name_of_module
from gemmery.torch.experts import gated_experts, sorted_pairs, spread
from gemmery.torch.foresight import Layer
from gemmery.torch.linear import can_multiply
from gemmery.torch.transformers_layers import IMPLEMENTATION

_DEFAULT_GATE = getattr(moe, "_default_apply_gate", None)


def take_over(experts: Any) -> None:
    """With a config of its own, so that other layers keep their implementation."""
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = IMPLEMENTATION
    experts._gemmery_forward = experts_forward  # Loading a pickle then imports this module, which registers the name.


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """The usual gate is fused into the products. Any other runs between them, as the module's own code."""
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, name), module.down_proj
    if not can_multiply(hidden_states, up):
        return moe.batched_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    x, normalises = hidden_states.to(autocast_type(up)), getattr(module, "has_post_expert_norm", False)
    if not (module.has_bias or normalises) and (activation := _fusable_activation(module)):
        return gated_experts(activation, x, top_k_index, top_k_weights, up, down).to(hidden_states.dtype)

    up_bias, down_bias = (
        getattr(module, f"{each}_bias")[:, None] if module.has_bias else None for each in (name, "down_proj")
    )
    order, places, ends = sorted_pairs(top_k_index, len(down))
    rows = spread(x, order, top_k_index.shape[-1])
    hidden = (module._apply_gate if module.has_gate else module.act_fn)(ragged_matmul(rows, up.mT, ends, c=up_bias))
    rows = ragged_matmul(hidden.to(x.dtype), down.mT, ends, c=down_bias)
    if normalises:
        rows = module._apply_post_expert_norm(rows, top_k_index.reshape(-1)[order].clamp(max=len(down) - 1))
    return (rows[places] * top_k_weights[..., None]).sum(dim=1).to(hidden_states.dtype)


def described(module: Any) -> Layer | None:
    """Only the fused form is rehearsed, and only where the config says how many experts a token takes."""
    activation, choices = _fusable_activation(module), getattr(module.config, "num_experts_per_tok", None)
    if module.has_bias or module.is_transposed or not (activation and choices):
        return None
    return Layer(_rehearsed, (activation, choices), module.down_proj.shape[1], [module.gate_up_proj, module.down_proj])


def _rehearsed(setting: tuple[str, int], x: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    shares = x.new_empty(*x.shape[:-1], setting[1]).requires_grad_(x.requires_grad)
    return gated_experts(setting[0], x, shares.long(), shares, gate_up, down)


def _fusable_activation(module: Any) -> str | None:
    usual = module.has_gate and type(module)._apply_gate is _DEFAULT_GATE and "_apply_gate" not in module.__dict__
    activation = name_of_module(module.act_fn) if usual else None
    return None if activation is None or may_be_hooked([module.act_fn]) else activation


moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
