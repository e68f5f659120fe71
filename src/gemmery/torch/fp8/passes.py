"""The forward and backward passes of a linear layer and of a gated MLP, for rows of either kind.

A forward pass saves only fp8: the transposed copies that the gradients need, and a gated MLP's pre-activations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gemmery.errors import ConfigError
from gemmery.expr.derivative import gradients_of
from gemmery.interop import is_column_major
from gemmery.interop.torch import internals
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.autograd import Passes, differentiated
from gemmery.interop.torch.routines import column_sums
from gemmery.interop.torch.tensors import PLAIN
from gemmery.problem.map_quantize import COLUMNS, ROWS, SUMS
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.torch.activations import Gate, gate_function
from gemmery.torch.fp8.copies import Copies, Results, arrays_of, copies_of_weight, operands_of, quantized_results
from gemmery.torch.fp8.rows import Rows

BETWEEN = torch.bfloat16
"""The type of what a gated MLP's products leave for the next quantising pass. It has the range of f32."""


class Input(NamedTuple):
    """What the backward pass must know of one."""

    needed: bool
    dtype: torch.dtype
    is_column_major: bool = False


class Setting(NamedTuple):
    gating: Any
    dtype: torch.dtype
    """Of the result."""
    x: Input
    weights: tuple[Input, ...]
    extra: Input | None
    """A linear layer's bias, or the routing's weights."""

    @property
    def is_differentiated(self) -> bool:
        return any([each is not None and each.needed for each in (self.x, *self.weights, self.extra)])

    @property
    def needs_extra(self) -> bool:
        return self.extra is not None and self.extra.needed


def is_needed(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def setting_of(gating: Any, x: Tensor, weights: Sequence[Tensor], extra: Tensor | None = None) -> Setting:
    of_weights = tuple([Input(is_needed(each), each.dtype, is_column_major(each)) for each in weights])
    of_extra = None if extra is None else Input(is_needed(extra), extra.dtype)
    return Setting(gating, autocast_type(x), Input(is_needed(x), x.dtype), of_weights, of_extra)


def are_ordinary(*tensors: Any) -> bool:
    """Whether the passes can take them. Any other tensor goes the way of a layer that is only converted."""
    is_plain = all([type(each) in PLAIN for each in tensors])
    return is_plain and internals.are_dense(tensors) and not torch.jit.is_tracing()


def _refuse(*_: Any) -> NoReturn:
    raise ConfigError(
        "a layer that trains in fp8 has no second derivative and no batched gradient, since it saves only rounded "
        "copies: leave it out with skip=, or convert without train_in"
    )


def passes_of(forward: Callable[..., Any], backward: Callable[..., Any]) -> Passes:
    return Passes(forward, backward, _refuse)


def run(passes: Passes, setting: Setting, inputs: Sequence[Tensor]) -> Any:
    if not setting.is_differentiated:
        return passes.forward(setting, *inputs)[0]
    repeats = not (callable(setting.gating) or type(setting.gating) is Gate)
    return differentiated(passes, setting, inputs, repeats)


def _of_weight(rows: Rows, weight: Input, dy: Any, x: Any) -> Any:
    """From transposed copies, in the weight's own layout."""
    if not weight.needed:
        return None
    return (
        rows.outer_product(x, dy, weight.dtype).mT
        if weight.is_column_major
        else rows.outer_product(dy, x, weight.dtype)
    )


def linear_forward(setting: Setting, rows: Rows, x: Copies, weight: Tensor, bias: Tensor | None) -> Any:
    own = copies_of_weight(weight, setting.x.needed)
    return rows.product(x.plain, own.plain, setting.dtype, bias), arrays_of(x.transposed, own.transposed)


def linear_backward(setting: Setting, rows: Rows, saved: Sequence[Tensor], given: Tensor) -> list[Any]:
    """For x, the weight, and any bias."""
    of_x, (of_weight,), of_bias = setting.x, setting.weights, setting.extra
    x, weight = operands_of(saved, (of_weight.needed, of_x.needed))
    dy = rows.copies(given, of_x.needed, of_weight.needed)
    return [
        rows.product(dy.plain, weight, of_x.dtype) if of_x.needed else None,
        _of_weight(rows, of_weight, dy.transposed, x),
        *([] if of_bias is None else [rows.sums(given, of_bias.dtype) if of_bias.needed else None]),
    ]


def with_whole_blocks(weights: Sequence[Tensor]) -> list[Tensor]:
    """Gate and up stay one weight only if no block would span both."""
    *first, down = weights
    return [*first, down] if len(first) == 2 or not down.shape[-1] % SCALE_BLOCK else [*first[0].chunk(2, -2), down]


def learns_first(setting: Setting) -> bool:
    """Whether the gate or the up projection does."""
    return any([each.needed for each in setting.weights[:-1]])


def needs_hidden_gradient(setting: Setting) -> bool:
    return setting.x.needed or learns_first(setting) or setting.needs_extra


def gated_forward(setting: Setting, rows: Rows, x: Copies, weights: Sequence[Tensor], *shares: Tensor) -> Any:
    """`shares` may be a column, of the weight that each row's output takes."""
    gate, goes_back = gate_function(setting.gating), needs_hidden_gradient(setting)
    first = [copies_of_weight(each, setting.x.needed) for each in weights[:-1]]
    found = [rows.product(x.plain, each.plain, BETWEEN) for each in first]

    def function(g: Any, u: Any, *share: Any) -> Any:
        return gate(g, u) * share[0] if share else gate(g, u), g, u

    targets = (ROWS, (0,)), (COLUMNS, (0,) if setting.weights[-1].needed else ()), (ROWS, (1, 2) if goes_back else ())
    halves = found if len(found) == 2 else found[0].chunk(2, 1)
    hidden, transposed, both = quantized_results(function, halves, targets, columns=shares, spans=rows.spans)
    down = copies_of_weight(weights[-1], goes_back)
    saved = arrays_of(
        x.transposed,
        None if transposed is None else transposed.parts(1)[0],
        None if both is None else both.whole,
        down.transposed,
        *[each.transposed for each in first],
    )
    return rows.product(hidden.parts(1)[0], down.plain, setting.dtype), saved


def gated_backward(setting: Setting, rows: Rows, saved: Sequence[Tensor], dy: Copies, *shares: Tensor) -> list[Any]:
    """For the rows of x, for each weight, and for the shares."""
    of_x, (*of_first, of_down), gate = setting.x, setting.weights, gate_function(setting.gating)
    learns, goes_back = learns_first(setting), needs_hidden_gradient(setting)
    present = learns, of_down.needed, goes_back, goes_back, *[of_x.needed] * len(of_first)
    x, hidden, both, down, *first = operands_of(saved, present)
    d_down = _of_weight(rows, of_down, dy.transposed, hidden)
    if not goes_back:
        return [None, *[None] * len(of_first), d_down, None]

    def function(dh: Any, g: Any, u: Any, *share: Any) -> Any:
        return *gradients_of(gate, (g, u), dh * share[0] if share else dh), dh * gate(g, u)

    def for_each_weight(results: Any) -> Any:
        return [None] * len(first) if results is None else results.parts(2) if len(first) == 2 else [results.whole]

    matrices = rows.product(dy.plain, down, BETWEEN), *Results(both, down.shape[-2]).parts(2)
    targets = (
        (ROWS, (0, 1) if of_x.needed else ()),
        (COLUMNS, (0, 1) if learns else ()),
        (SUMS, (2,) if setting.needs_extra else ()),
    )
    plain, transposed, sums = quantized_results(function, matrices, targets, columns=shares, spans=rows.spans)
    dx = None
    for part, weight in zip(for_each_weight(plain), first, strict=True):
        dx = rows.product(part, weight, of_x.dtype, dx) if of_x.needed else None
    d_first = [_of_weight(rows, own, part, x) for own, part in zip(of_first, for_each_weight(transposed), strict=True)]
    return [dx, *d_first, d_down, None if sums is None else column_sums(sums, torch.float32)]
