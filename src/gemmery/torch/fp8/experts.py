"""Experts that train in fp8. The pass that quantises the tokens gathers them too."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.routines import combine, elementwise, route
from gemmery.torch.activations import Gating, gate_function
from gemmery.torch.experts import AS_TYPED, Products, sorted_pairs, spread
from gemmery.torch.fp8 import passes
from gemmery.torch.fp8.passes import Setting, are_ordinary, setting_of
from gemmery.torch.fp8.rows import Groups
from gemmery.torch.linear import as_rows


def _layer_forward(setting: Setting, x: Tensor, weight: Tensor, *rest: Tensor) -> Any:
    """The rest are any bias, and the ends."""
    groups = Groups.of(rest[-1], x)
    copies = groups.copies(x, True, setting.weights[0].needed)
    y, saved = passes.linear_forward(setting, groups, copies, weight, None if setting.extra is None else rest[0])
    return y, (*groups, *saved)


def _layer_backward(setting: Setting, *tensors: Tensor) -> list[Any]:
    return [*passes.linear_backward(setting, Groups(*tensors[:3]), tensors[3:-1], tensors[-1]), None]


_LAYER = passes.passes_of(_layer_forward, _layer_backward)


def _ragged_layer(x: Tensor, weight: Tensor, ends: Tensor, bias: Tensor | None) -> Any:
    inputs = [x, weight, ends] if bias is None else [x, weight, bias, ends]
    if not are_ordinary(*inputs):
        return AS_TYPED.layer(x, weight, ends, bias)
    return passes.run(_LAYER, setting_of(None, x, [weight], bias), inputs)


def _forward(setting: Setting, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Any:
    tokens, places, ends, shares = route(ids, weights, parameters[-1].shape[0])
    groups = Groups.of(ends, tokens)
    copies = groups.copies(x, True, passes.learns_first(setting), tokens)
    rows, saved = passes.gated_forward(setting, groups, copies, parameters, shares)
    return combine(rows, places), (tokens, places, shares, *groups, *saved)


def _backward(setting: Setting, tokens: Tensor, places: Tensor, shares: Tensor, *tensors: Tensor) -> list[Any]:
    groups = Groups(*tensors[:3])
    dy = groups.copies(tensors[-1], passes.needs_hidden_gradient(setting), setting.weights[-1].needed, tokens)
    dx, *of_parameters, of_shares = passes.gated_backward(setting, groups, tensors[3:-1], dy, shares)
    return [
        None if dx is None else combine(dx, places),
        None,
        None if of_shares is None else combine(of_shares.view(-1, 1), places.view(-1, 1)).view(places.shape),
        *of_parameters,
    ]


_PASSES = passes.passes_of(_forward, _backward)


def _with_biases(gating: Gating, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Any:
    gate_up, down, first_bias, last_bias = parameters
    order, places, ends = sorted_pairs(ids, down.shape[0])
    both = _ragged_layer(spread(x, order, ids.shape[1]), gate_up, ends, first_bias[:, None])
    hidden = elementwise(gate_function(gating), both.chunk(2, 1), out_dtype=both.dtype)
    rows = _ragged_layer(hidden, down, ends, last_bias[:, None])
    return (rows[places] * weights[..., None]).sum(dim=1).to(autocast_type(x))


def _experts(gating: Gating, x: Tensor, ids: Tensor, weights: Tensor, *given: Tensor) -> Any:
    """Always in fp8. A rehearsal calls it on meta tensors."""
    inputs = [as_rows(x), as_rows(ids), as_rows(weights)]
    if len(given) > 2:
        return _with_biases(gating, *inputs, *given).view(x.shape)
    parameters = passes.with_whole_blocks(given)
    return passes.run(_PASSES, setting_of(gating, x, parameters, weights), [*inputs, *parameters]).view(x.shape)


def _gated_experts(gating: Gating, *tensors: Tensor) -> Any:
    if not are_ordinary(*tensors):
        return AS_TYPED.gated(gating, *tensors)
    return (repeated if isinstance(gating, str) else directly)(_experts, gating, *tensors)


IN_FP8 = Products(_gated_experts, _ragged_layer, _experts)
