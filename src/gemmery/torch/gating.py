"""down(activation(gate(x)) * up(x)), dense and as a mixture of experts.

Both passes are written out, so that the gating and its derivative each ride in a product's epilogue. Higher derivatives
and torch.func take the plain composition of the same products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmery.api.products import matmul, ragged_matmul
from gemmery.expr.derivative import derivative_of
from gemmery.interop.torch.autocast import autocast_operand
from gemmery.interop.torch.autograd import Passes, differentiated, needs_gradient, pulled_back, takes_own_passes
from gemmery.interop.torch.internals import is_transformed
from gemmery.interop.torch.replay import directly, repeated
from gemmery.torch.activations import Activation, activation_function
from gemmery.torch.foresight import look_ahead
from gemmery.torch.linear import as_rows


class _Setting(NamedTuple):
    activation: Activation
    needed: tuple[bool, ...]
    """For each input, whether it needs a gradient."""


def _with_gradient(passes: Passes, activation: Activation, inputs: Sequence[Tensor]) -> Any:
    setting = _Setting(activation, tuple([each.requires_grad for each in inputs]))
    return differentiated(passes, setting, inputs, isinstance(activation, str))


def _product(a: Any, b: Any, ends: Tensor | None, **keywords: Any) -> Any:
    return matmul(a, b, **keywords) if ends is None else ragged_matmul(a, b, ends, **keywords)


def _hidden(
    activation: Activation, x: Tensor, weights: Sequence[Tensor], routing: Sequence[Tensor] = (), saves: bool = False
) -> Any:
    """`weights` are the gate's and the up projection's, or both as one. `routing` is the ends and the rows' shares."""

    def epilogue(g: Any, u: Any, *share: Any) -> Any:
        hidden = activation_function(activation)(g) * u
        hidden = hidden * share[0] if share else hidden
        return (hidden, g, u) if saves else hidden

    # The named activations' derivatives bear 16-bit arguments, as in PyTorch. Any other gets them unrounded.
    saved = x.dtype if isinstance(activation, str) else torch.promote_types(x.dtype, torch.float32)
    gate, up = weights if len(weights) == 2 else weights[0].chunk(2, dim=-2)
    ends, types = routing[0] if routing else None, (x.dtype, saved, saved) if saves else x.dtype
    return _product(x, (gate.mT, up.mT), ends, epilogue=epilogue, args=routing[1:], out_dtype=types)


def _hidden_gradients(
    activation: Activation, dy: Tensor, down: Tensor, saved: tuple[Tensor, ...], ends: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Of the gate and the up projection, side by side in one array, and of each term of a row's share if it has one."""
    function = activation_function(activation)

    def epilogue(dh: Any, g: Any, u: Any, *share: Any) -> Any:
        gate, scaled = function(g), dh * share[0] if share else dh
        return scaled * u * derivative_of(function, g), scaled * gate, *([dh * gate * u] if share else [])

    rows, width = saved[0].shape
    if torch.compiler.is_compiling():
        d_gate, d_up, *rest = _product(dy, down, ends, epilogue=epilogue, args=saved)
        return torch.cat([d_gate, d_up], dim=1), *rest
    both, rest = dy.new_empty(rows, 2 * width), [dy.new_empty(rows, width) for _ in saved[2:]]
    _product(dy, down, ends, epilogue=epilogue, args=saved, out=(both[:, :width], both[:, width:], *rest))
    return both, *rest


def _plain_mlp(activation: Activation, x: Tensor, *weights: Tensor) -> Any:
    return matmul(_hidden(activation, x, weights[:-1]), weights[-1].mT)


def _mlp_forward(setting: _Setting, x: Tensor, *weights: Tensor) -> Any:
    hidden, g, u = _hidden(setting.activation, x, weights[:-1], saves=True)
    return matmul(hidden, weights[-1].mT), (x, *weights, g, u, *[hidden][: setting.needed[-1]])


def _mlp_backward(setting: _Setting, x: Tensor, *rest: Tensor) -> list[Tensor | None]:
    needed, count = setting.needed, len(setting.needed) - 1
    (*weights, down), (g, u, *hidden, dy) = rest[:count], [as_rows(each) for each in rest[count:]]
    of_down, dx = matmul(dy.mT, hidden[0]) if hidden else None, None
    if not any(needed[:-1]):
        return [*[None] * count, of_down]
    parts = _hidden_gradients(setting.activation, dy, down, (g, u))[0].chunk(len(weights), dim=1)
    for part, weight in zip(parts, weights, strict=True):
        dx = matmul(part, weight, c=dx) if needed[0] else None
    rows = as_rows(x)
    of_weights = [matmul(part.mT, rows) if needed[1 + index] else None for index, part in enumerate(parts)]
    return [None if dx is None else dx.view(x.shape), *of_weights, of_down]


def _by_autograd(plain: Callable[..., Tensor], setting: _Setting, *tensors: Tensor) -> list[Tensor | None]:
    return pulled_back(partial(plain, setting.activation), tensors[: len(setting.needed)], tensors[-1])


_MLP = Passes(_mlp_forward, _mlp_backward, partial(_by_autograd, _plain_mlp))


def _mlp(activation: Activation, *given: Tensor) -> Any:
    look_ahead(given[0])
    inputs = [autocast_operand(each) for each in given]
    if takes_own_passes(inputs):
        return _with_gradient(_MLP, activation, inputs)
    return _plain_mlp(activation, *inputs)


def gated_mlp(activation: Activation, x: Tensor, *weights: Tensor) -> Any:
    """The weights are gate, up and down, or the first two as one, with the gate's rows first."""
    return (repeated if isinstance(activation, str) else directly)(_mlp, activation, x, *weights)


def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the (token, choice) pairs by expert. Gives the order, each pair's place in it, and the groups' ends.

    Pairs with an id out of range sort past the last end, where rows come out zero.
    """
    flat = ids.reshape(-1).long()
    keys = torch.where((flat >= 0) & (flat < experts), flat, experts).to(torch.uint8 if experts < 256 else torch.int32)
    keys, order = keys.sort(stable=True)
    places = order.scatter(0, order, torch.arange(len(order), device=ids.device))
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device, dtype=keys.dtype), right=True)
    return order, places.view(ids.shape), ends


def _combine(rows: Tensor, places: Tensor) -> Tensor:
    """Each token gathers and adds its own rows, in a fixed order. A scatter would need atomics."""
    return nn.functional.embedding_bag(places, rows, mode="sum")


def spread(x: Tensor, order: Tensor, choices: int) -> Tensor:
    """Each pair's row, through a copy for each choice, so that no two rows' gradients race to add to one token."""
    return x[:, None].expand(-1, choices, -1)[order // choices, order % choices]


def _plain_experts(
    activation: Activation, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Any:
    order, places, ends = route(ids, len(down))
    hidden = _hidden(activation, spread(x, order, ids.shape[1]), [gate_up], (ends, weights.reshape(-1)[order, None]))
    return ragged_matmul(hidden, down.mT, ends)[places].sum(dim=1).to(x.dtype)


def _experts_forward(setting: _Setting, *inputs: Tensor) -> Any:
    (x, ids, weights, gate_up, down), saves = inputs, any(setting.needed)
    order, places, ends = route(ids, len(down))
    tokens, shares = order // ids.shape[1], weights.reshape(-1)[order, None]
    rows = x.index_select(0, tokens)
    found = _hidden(setting.activation, rows, [gate_up], (ends, shares), saves)
    result = _combine(ragged_matmul(found[0] if saves else found, down.mT, ends), places)
    return (result, (*inputs, rows, tokens, places, ends, shares, *found)) if saves else result


def _experts_backward(setting: _Setting, *tensors: Tensor) -> list[Tensor | None]:
    *_, gate_up, down, rows, tokens, places, ends, shares, hidden, g, u, dy = tensors
    needed, dy = setting.needed, dy.index_select(0, tokens)
    both, of_shares = _hidden_gradients(setting.activation, dy, down, (g, u, shares), ends)
    return [
        _combine(ragged_matmul(both, gate_up, ends), places) if needed[0] else None,
        None,
        of_shares.sum(dim=1, dtype=shares.dtype)[places] if needed[2] else None,
        ragged_matmul(both.mT, rows, ends) if needed[3] else None,
        ragged_matmul(dy.mT, hidden, ends) if needed[4] else None,
    ]


_EXPERTS = Passes(_experts_forward, _experts_backward, partial(_by_autograd, _plain_experts))


def _experts(activation: Activation, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Any:
    inputs = [
        autocast_operand(as_rows(x)),
        as_rows(ids),
        as_rows(weights),
        autocast_operand(gate_up),
        autocast_operand(down),
    ]
    if takes_own_passes(inputs):
        return _with_gradient(_EXPERTS, activation, inputs).reshape(x.shape)
    if needs_gradient(inputs) or is_transformed(inputs):
        return _plain_experts(activation, *inputs).reshape(x.shape)
    return _experts_forward(_Setting(activation, ()), *inputs).reshape(x.shape)


def gated_experts(
    activation: Activation, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Any:
    return (repeated if isinstance(activation, str) else directly)(_experts, activation, x, ids, weights, gate_up, down)
