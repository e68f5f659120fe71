"""Gated MLPs, dense and as a mixture of experts: down(activation(gate(x)) * up(x)).

Both passes are written out, so that the gating and its derivative each ride in a product's epilogue.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.api.products import matmul, ragged_matmul
from gemmery.errors import DTypeError, ShapeError
from gemmery.expr.derivative import derivative_of
from gemmery.interop.torch.internals import may_be_hooked
from gemmery.interop.torch.operator import autocast_type, refuse_second_derivative
from gemmery.torch.linear import ACTIVATIONS, Activation, Linear, activation_function, checked_activation

_LINEAR_FORWARD = Linear.forward


def _product(a: Any, b: Any, ends: Tensor | None, **keywords: Any) -> Any:
    return matmul(a, b, **keywords) if ends is None else ragged_matmul(a, b, ends, **keywords)


def _hidden(
    x: Tensor, gate: Tensor, up: Tensor, shares: Tensor | None, ends: Tensor | None, activation: Activation, saves: bool
) -> Any:
    def epilogue(g: Any, u: Any, *share: Any) -> Any:
        hidden = activation(g) * u * share[0] if share else activation(g) * u
        return (hidden, g, u) if saves else hidden

    # The named activations' derivatives bear 16-bit arguments, as in PyTorch. Any other gets them unrounded.
    saved = (
        x.dtype
        if any([activation is named for named in ACTIVATIONS.values()])
        else torch.promote_types(x.dtype, torch.float32)
    )
    args, types = () if shares is None else (shares,), (x.dtype, saved, saved) if saves else x.dtype
    return _product(x, (gate.mT, up.mT), ends, epilogue=epilogue, args=args, out_dtype=types)


def _hidden_gradients(
    dy: Tensor, down: Tensor, saved: tuple[Tensor, ...], ends: Tensor | None, activation: Activation
) -> tuple[Tensor, ...]:
    """Of the gate and the up projection, side by side in one array, and of each term of a row's share if it has one."""

    def epilogue(dh: Any, g: Any, u: Any, *share: Any) -> Any:
        gate, scaled = activation(g), dh * share[0] if share else dh
        return scaled * u * derivative_of(activation, g), scaled * gate, *([dh * gate * u] if share else [])

    rows, width = saved[0].shape
    if torch.compiler.is_compiling():
        d_gate, d_up, *rest = _product(dy, down, ends, epilogue=epilogue, args=saved)
        return torch.cat([d_gate, d_up], dim=1), *rest
    both, rest = dy.new_empty(rows, 2 * width), [dy.new_empty(rows, width) for _ in saved[2:]]
    _product(dy, down, ends, epilogue=epilogue, args=saved, out=(both[:, :width], both[:, width:], *rest))
    return both, *rest


class _Dense(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: Activation) -> Any:
        hidden, g, u = _hidden(x, gate, up, None, None, activation, True)
        ctx.activation = activation
        ctx.save_for_backward(x, gate, up, down, hidden, g, u)
        return matmul(hidden, down.mT)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        (x, gate, up, down, hidden, g, u), needs = ctx.saved_tensors, ctx.needs_input_grad
        d_gate, d_up = _hidden_gradients(dy, down, (g, u), None, ctx.activation)[0].chunk(2, dim=1)
        dx = matmul(d_up, up, c=matmul(d_gate, gate)) if needs[0] else None
        pairs = ((d_gate, x), (d_up, x), (dy, hidden))
        return dx, *(matmul(left.mT, right) if needs[1 + i] else None for i, (left, right) in enumerate(pairs)), None


def _is_plain(layer: nn.Module) -> bool:
    """Whether its weight says all that it does: it is not quantised, wrapped by an adapter, or hooked."""
    plain = type(layer) is Linear and layer.bias is None and layer.activation is None
    return plain and Linear.forward is _LINEAR_FORWARD and not may_be_hooked(layer)


def _gating(g: Tensor, u: Tensor, activation: Activation) -> Any:
    """By itself, as the epilogue of a product with K = 0."""
    no_a, no_b = g.new_empty(*g.shape[:-1], 0), g.new_empty(0, g.shape[-1])
    return matmul(no_a, no_b, epilogue=lambda _, g, u: activation(g) * u, args=(g, u))


class GatedMLP(nn.Module):  # type: ignore[misc]
    """Its state dict is that of a Llama-style MLP: gate_proj, up_proj and down_proj, without biases."""

    def __init__(
        self, width: int, hidden: int, *, activation: Activation | str = "silu", device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.activation = checked_activation(activation)
        self.gate_proj = Linear(width, hidden, False, device, dtype)
        self.up_proj = Linear(width, hidden, False, device, dtype)
        self.down_proj = Linear(hidden, width, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        layers, activation = (self.gate_proj, self.up_proj, self.down_proj), activation_function(self.activation)
        if not all(map(_is_plain, layers)):
            return self.down_proj(_gating(self.gate_proj(x), self.up_proj(x), activation))
        rows, gate, up, down = (
            each.to(autocast_type(each)) for each in (x.reshape(-1, x.shape[-1]), *(layer.weight for layer in layers))
        )
        if torch.is_grad_enabled() and any(each.requires_grad for each in (rows, gate, up, down)):
            return _Dense.apply(rows, gate, up, down, activation).reshape(x.shape)
        return matmul(_hidden(rows, gate, up, None, None, activation, False), down.mT).reshape(x.shape)


def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the (token, choice) pairs by expert. Gives the order, each pair's place in it, and the groups' ends.

    Pairs with an id out of range sort past the last end, where rows come out zero.
    """
    flat = ids.reshape(-1).long()
    keys = torch.where((flat >= 0) & (flat < experts), flat, experts).to(torch.uint8 if experts < 256 else torch.int32)
    keys, order = keys.sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device, dtype=keys.dtype), right=True)
    return order, places.view(ids.shape), ends


def _combine(rows: Tensor, places: Tensor) -> Tensor:
    """Each token gathers and adds its own rows, in a fixed order. A scatter would need atomics."""
    return nn.functional.embedding_bag(places, rows, mode="sum")


def _experts_forward(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation, saves: bool
) -> Any:
    order, places, ends = route(ids, len(down))
    tokens, shares = order // ids.shape[1], weights.reshape(-1)[order, None]
    rows = x.index_select(0, tokens)
    gate, up = gate_up.chunk(2, dim=1)
    found = _hidden(rows, gate, up, shares, ends, activation, saves)
    result = _combine(ragged_matmul(found[0] if saves else found, down.mT, ends), places)
    return (result, (rows, tokens, places, ends, shares, *found)) if saves else result


class _Routed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
    ) -> Any:
        result, saved = _experts_forward(x, ids, weights, gate_up, down, activation, True)
        ctx.activation = activation
        ctx.save_for_backward(gate_up, down, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        gate_up, down, rows, tokens, places, ends, shares, hidden, g, u = ctx.saved_tensors
        needs, dy = ctx.needs_input_grad, dy.index_select(0, tokens)
        both, of_shares = _hidden_gradients(dy, down, (g, u, shares), ends, ctx.activation)
        return (
            _combine(ragged_matmul(both, gate_up, ends), places) if needs[0] else None,
            None,
            of_shares.sum(dim=1, dtype=shares.dtype)[places] if needs[2] else None,
            ragged_matmul(both.mT, rows, ends) if needs[3] else None,
            ragged_matmul(dy.mT, hidden, ends) if needs[4] else None,
            None,
        )


def gated_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Any:
    rows, gate_up, down = (each.to(autocast_type(each)) for each in (x.reshape(-1, x.shape[-1]), gate_up, down))
    ids, weights = (each.reshape(-1, each.shape[-1]) for each in (ids, weights))
    if torch.is_grad_enabled() and any(each.requires_grad for each in (rows, weights, gate_up, down)):
        return _Routed.apply(rows, ids, weights, gate_up, down, activation).reshape(x.shape)
    return _experts_forward(rows, ids, weights, gate_up, down, activation, False).reshape(x.shape)


class Experts(nn.Module):  # type: ignore[misc]
    """`gate_up_proj` is (experts, 2·hidden, width), the gate's rows first. `down_proj` is (experts, width, hidden).

    A state dict may instead hold each expert's own gate_proj, up_proj and down_proj weights.
    """

    def __init__(
        self,
        experts: int,
        width: int,
        hidden: int,
        *,
        activation: Activation | str = "silu",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.activation = checked_activation(activation)
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * hidden, width, device=device, dtype=dtype))
        self.down_proj = nn.Parameter(torch.empty(experts, width, hidden, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As nn.Linear does."""
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.uniform_(weight, -1 / math.sqrt(weight.shape[-1]), 1 / math.sqrt(weight.shape[-1]))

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
        if (
            topk_ids.shape != topk_weights.shape
            or topk_ids.shape[:-1] != x.shape[:-1]
            or x.shape[-1] != self.down_proj.shape[1]
        ):
            raise ShapeError(
                f"x must be (..., {self.down_proj.shape[1]}), and topk_ids and topk_weights both (..., k), "
                f"but they are {tuple(x.shape)}, {tuple(topk_ids.shape)} and {tuple(topk_weights.shape)}"
            )
        if topk_ids.is_floating_point() or topk_ids.dtype == torch.bool or not topk_weights.is_floating_point():
            raise DTypeError(
                f"topk_ids must be integers and topk_weights floats, not {topk_ids.dtype} and {topk_weights.dtype}"
            )
        activation = activation_function(self.activation)
        return gated_experts(x, topk_ids, topk_weights, self.gate_up_proj, self.down_proj, activation)
