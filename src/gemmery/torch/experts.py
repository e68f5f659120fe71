"""A mixture of gated MLPs, with both passes written out.

One kernel routes, the products gather their own rows, and one kernel adds up each token's. Only x, the pre-activations
and the routing are saved. Higher derivatives and torch.func take the plain composition.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery import reduce
from gemmery.api.products import ragged_matmul
from gemmery.expr.derivative import gradients_of
from gemmery.interop.torch.autograd import Passes, needs_gradient, takes_own_passes
from gemmery.interop.torch.internals import is_transformed
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.routines import autocast_input, combine, route
from gemmery.problem.operands import Gathered
from gemmery.torch.activations import Gating, gate_function
from gemmery.torch.gating import Setting, by_autograd, hidden_of, side_by_side, with_gradient
from gemmery.torch.linear import as_rows, of_one_type


def sorted_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """What `route` does, in PyTorch's own operations. Gives the order, each pair's place in it, and the ends."""
    flat = ids.reshape(-1).long()
    keys = torch.where((flat >= 0) & (flat < experts), flat, experts).to(torch.uint8 if experts < 256 else torch.int32)
    keys, order = keys.sort(stable=True)
    places = order.scatter(0, order, torch.arange(len(order), device=ids.device))
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device, dtype=keys.dtype), right=True)
    return order, places.view(ids.shape), ends


def spread(x: Tensor, order: Tensor, choices: int) -> Tensor:
    """Each pair's row, through a copy for each choice, so that no two rows' gradients race to add to one token."""
    return x[:, None].expand(-1, choices, -1)[order // choices, order % choices]


def _pair(both: Any) -> Any:
    return both if type(both) is tuple else both.chunk(2, dim=1)


def _outputs(
    gating: Gating, rows: Any, ends: Tensor, shares: Tensor, parameters: Sequence[Any], saves: bool = False
) -> tuple[Any, ...]:
    """Each row's weighted output, and with `saves` its pre-activations. gate_up and its bias may each be a pair."""
    gate_up, down, *biases = parameters
    of_halves = [each[:, None] for each in _pair(biases[0])] if biases else ()
    found = hidden_of(gating, rows, _pair(gate_up), (ends, shares, *of_halves), saves)
    hidden, *saved = found if saves else [found]
    if not biases:
        return ragged_matmul(hidden, down.mT, ends), *saved
    args = shares, biases[1][:, None]
    return ragged_matmul(hidden, down.mT, ends, epilogue=lambda y, share, bias: y + share * bias, args=args), *saved


def plain_experts(gating: Gating, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Any) -> Any:
    order, places, ends = sorted_pairs(ids, parameters[1].shape[0])
    (rows,) = _outputs(gating, spread(x, order, ids.shape[1]), ends, weights.reshape(-1)[order, None], parameters)
    return rows[places].sum(dim=1).to(x.dtype)


def _forward(setting: Setting, *inputs: Any) -> Any:
    (x, ids, weights, *parameters), saves = inputs, any(setting.needed)
    tokens, places, ends, shares = route(ids, weights, parameters[1].shape[0])
    rows, *saved = _outputs(setting.gating, Gathered(x.contiguous(), tokens), ends, shares, parameters, saves)
    result = combine(rows, places)
    return (result, (*inputs, tokens, places, ends, shares, *saved)) if saves else result


def routed_experts(gating: Gating, *inputs: Any) -> Any:
    """The same as `plain_experts`, in four launches, with no gradient."""
    return _forward(Setting(gating, ()), *inputs)


def _backward(setting: Setting, *tensors: Tensor) -> list[Tensor | None]:
    x, _, _, gate_up, down, *biases, tokens, places, ends, shares, g, u, given = tensors
    needed, gate, dy = setting.needed, gate_function(setting.gating), Gathered(given.contiguous(), tokens)

    def epilogue(dh: Any, g: Any, u: Any, share: Any) -> Any:
        hidden = gate(g, u)
        return *gradients_of(gate, (g, u), dh * share), hidden * share, reduce.sum(dh * hidden, axis=-1)

    wide = torch.promote_types(x.dtype, torch.float32)
    both, hidden, of_shares = side_by_side(
        partial(ragged_matmul, dy, down, ends, epilogue=epilogue, args=(g, u, shares)),
        g.shape,
        given,
        [(g.shape, x.dtype), (g.shape[:1], wide)],
    )
    found = [
        combine(ragged_matmul(both, gate_up, ends), places) if needed[0] else None,
        None,
        None,
        ragged_matmul(both.mT, Gathered(x.contiguous(), tokens), ends) if needed[3] else None,
        ragged_matmul(dy.mT, hidden, ends) if needed[4] else None,
    ]
    if needed[2]:
        if biases:
            of_shares = ragged_matmul(dy, biases[1][:, :, None].to(x.dtype), ends, c=of_shares[:, None], out_dtype=wide)
        found[2] = combine(of_shares.view(-1, 1), places.view(-1, 1)).view(places.shape)
    if biases:
        found.append(
            ragged_matmul(both.new_ones(1, len(both)), both, ends, out_dtype=wide)[:, 0] if needed[5] else None
        )
        found.append(ragged_matmul(shares.to(x.dtype).mT, dy, ends, out_dtype=wide)[:, 0] if needed[6] else None)
    return found


_PASSES = Passes(_forward, _backward, partial(by_autograd, plain_experts))


def _experts(
    gating: Gating, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor
) -> Any:
    rows, *parameters = of_one_type(autocast_input(as_rows(x)), autocast_input(gate_up), autocast_input(down))
    inputs = [rows, as_rows(ids), as_rows(weights), *parameters, *biases]
    if takes_own_passes(inputs):
        return with_gradient(_PASSES, gating, inputs).reshape(x.shape)
    if needs_gradient(inputs) or is_transformed(inputs):
        return plain_experts(gating, *inputs).reshape(x.shape)
    return routed_experts(gating, *inputs).reshape(x.shape)


def gated_experts(gating: Gating, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Tensor) -> Any:
    """The parameters are gate_up and down, and then maybe the bias of each."""
    return (repeated if isinstance(gating, str) else directly)(_experts, gating, x, ids, weights, *parameters)


def _ragged_layer(x: Tensor, weight: Any, ends: Tensor, bias: Tensor | None) -> Any:
    return ragged_matmul(x, weight.mT, ends, c=bias)


class Products(NamedTuple):
    """How a module of experts multiplies. One that has its own holds them as `_gemmery_products`."""

    gated: Callable[..., Any]
    """Like `gated_experts`."""
    layer: Callable[[Tensor, Any, Tensor, Tensor | None], Any]
    """A linear layer for each group, from the rows, the weights, the ends and any bias, of (experts, 1, outputs)."""
    rehearsed: Callable[..., Any]
    """Like `gated`, on meta tensors."""


AS_TYPED = Products(gated_experts, _ragged_layer, gated_experts)


def products_of(module: Any) -> Products:
    found: Products = module._gemmery_products if "_gemmery_products" in module.__dict__ else AS_TYPED
    return found
