"""down(activation(gate(x)) * up(x)), and the parts of it that experts.py shares.

Both passes are written out, so that the gating and its derivative each ride in a product's epilogue. Higher derivatives
and torch.func take the plain composition of the same products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.api.products import matmul, ragged_matmul
from gemmery.expr.derivative import gradients_of
from gemmery.interop.torch.autograd import Passes, differentiated, pulled_back, takes_own_passes
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.routines import autocast_input
from gemmery.problem.operands import Gathered
from gemmery.torch.activations import Activation, Gating, gate_function
from gemmery.torch.foresight import look_ahead
from gemmery.torch.linear import as_rows, of_one_type


class Setting(NamedTuple):
    gating: Gating
    needed: tuple[bool, ...]
    """For each input, whether it needs a gradient."""


def with_gradient(passes: Passes, gating: Gating, inputs: Sequence[Tensor]) -> Any:
    setting = Setting(gating, tuple([each.requires_grad for each in inputs]))
    return differentiated(passes, setting, inputs, isinstance(gating, str))


def hidden_of(
    gating: Gating, x: Any, weights: Sequence[Any], routing: Sequence[Tensor] = (), saves: bool = False
) -> Any:
    """`weights` are the gate's and the up projection's, or both as one. The two may be quantised.

    `routing` is the ends, the rows' shares, and maybe the bias of each half.
    """

    def epilogue(g: Any, u: Any, *more: Any) -> Any:
        if len(more) == 3:
            g, u = g + more[1], u + more[2]
        hidden = gate_function(gating)(g, u) * more[0] if more else gate_function(gating)(g, u)
        return (hidden, g, u) if saves else hidden

    # The named activations' derivatives bear 16-bit arguments, as in PyTorch. Any other gets them unrounded.
    dtype = (weights[0] if isinstance(weights[0], Tensor) else x.values if type(x) is Gathered else x).dtype
    saved = dtype if isinstance(gating, str) else torch.promote_types(dtype, torch.float32)
    gate, up = weights if len(weights) == 2 else weights[0].chunk(2, dim=-2)
    product, types = ragged_matmul if routing else matmul, (dtype, saved, saved) if saves else dtype
    return product(x, (gate.mT, up.mT), *routing[:1], epilogue=epilogue, args=routing[1:], out_dtype=types)


def side_by_side(product: Callable[..., Any], shape: Any, like: Tensor, others: Sequence[tuple[Any, Any]] = ()) -> Any:
    """Runs a product whose first two results, of this shape, become halves of one array. Then come the others."""
    if torch.compiler.is_compiling():
        left, right, *rest = product(out_dtype=(like.dtype, like.dtype, *[dtype for _, dtype in others]))
        return torch.cat([left, right], dim=1), *rest
    both, rest = like.new_empty(shape[0], 2 * shape[1]), [like.new_empty(own, dtype=dtype) for own, dtype in others]
    product(out=(both[:, : shape[1]], both[:, shape[1] :], *rest))
    return both, *rest


def _plain_mlp(activation: Activation, x: Tensor, *weights: Tensor) -> Any:
    return matmul(hidden_of(activation, x, weights[:-1]), weights[-1].mT)


def _mlp_forward(setting: Setting, x: Tensor, *weights: Tensor) -> Any:
    hidden, g, u = hidden_of(setting.gating, x, weights[:-1], saves=True)
    return matmul(hidden, weights[-1].mT), (x, *weights, g, u, *[hidden][: setting.needed[-1]])


def _mlp_backward(setting: Setting, x: Tensor, *rest: Tensor) -> list[Tensor | None]:
    needed, count = setting.needed, len(setting.needed) - 1
    (*weights, down), (g, u, *hidden, dy) = rest[:count], [as_rows(each) for each in rest[count:]]
    of_down, dx = matmul(dy.mT, hidden[0]) if hidden else None, None
    if not any(needed[:-1]):
        return [*[None] * count, of_down]

    def epilogue(dh: Any, g: Any, u: Any) -> Any:
        return tuple(gradients_of(gate_function(setting.gating), (g, u), dh))

    product = partial(matmul, dy, down, epilogue=epilogue, args=(g, u))
    parts = product() if len(weights) == 2 else side_by_side(product, g.shape, dy)
    for part, weight in zip(parts, weights, strict=True):
        dx = matmul(part, weight, c=dx) if needed[0] else None
    rows = as_rows(x)
    of_weights = [matmul(part.mT, rows) if needed[1 + index] else None for index, part in enumerate(parts)]
    return [None if dx is None else dx.view(x.shape), *of_weights, of_down]


def by_autograd(plain: Callable[..., Tensor], setting: Setting, *tensors: Tensor) -> list[Tensor | None]:
    return pulled_back(partial(plain, setting.gating), tensors[: len(setting.needed)], tensors[-1])


_MLP = Passes(_mlp_forward, _mlp_backward, partial(by_autograd, _plain_mlp))


def _mlp(activation: Activation, *given: Tensor) -> Any:
    look_ahead(given[0])
    inputs = of_one_type(*[autocast_input(each) for each in given])
    if takes_own_passes(inputs):
        return with_gradient(_MLP, activation, inputs)
    return _plain_mlp(activation, *inputs)


def gated_mlp(activation: Activation, x: Tensor, *weights: Tensor) -> Any:
    """The weights are gate, up and down, or the first two as one, with the gate's rows first."""
    return (repeated if isinstance(activation, str) else directly)(_mlp, activation, x, *weights)
