"""`linear_cross_entropy`: its arguments, and when its gradients are computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.errors import ConfigError, DeviceError, DTypeError, ShapeError
from gemmery.interop.torch import internals
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.autograd import must_be_differentiable, needs_gradient, pulled_back
from gemmery.interop.torch.tensors import PLAIN
from gemmery.torch.linear import linear
from gemmery.torch.loss_passes import Head, Setting

REDUCTIONS = ("mean", "sum", "none")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Any:
    """cross_entropy(linear(x, weight, bias), target), without ever holding all the logits. The loss is f32, or f64.

    x is (..., width), weight (classes, width) and target (...). `softcap` turns each logit s into
    softcap·tanh(s / softcap).
    """
    if softcap is not None and not 0 < softcap < math.inf:
        raise ConfigError(f"softcap must be a positive number or None, not {softcap!r}")
    scales = (1.0, 0.0) if softcap is None else (1 / softcap, float(softcap))
    return scaled_cross_entropy(x, weight, target, bias, ignore_index, reduction, label_smoothing, scales)


def scaled_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    scales: tuple[float, float],
) -> Any:
    """`scales` are a Setting's inner and outer ones."""
    reduction = f"{reduction}".strip().lower()
    _check(x, weight, target, bias, reduction, smoothing)
    setting = Setting(ignore_index, float(smoothing), *scales, autocast_type(weight))
    given = [x.reshape(target.numel(), x.shape[-1]), weight, *([] if bias is None else [bias])]
    labels = target.reshape(-1).long()
    divisor = (labels != ignore_index).sum() if reduction == "mean" else 1
    if internals.is_transformed([*given, labels]) or not all([type(each) in PLAIN for each in given]):
        losses = _plain(setting, labels, *given)
    elif not needs_gradient(given):
        losses = _losses(setting, labels, *given)
    elif reduction == "none" or setting.dtype == torch.float16:  # f16 needs the loss's scale first.
        losses = _Late.apply(setting, labels, *given)
    else:
        share = labels.new_ones((), dtype=setting.wide) / divisor
        return (_Traced if internals.is_traced() else _Early).apply(setting, labels, share, *given)
    return losses.view(target.shape) if reduction == "none" else losses.sum() / divisor


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, reduction: str, smoothing: float) -> None:
    if reduction not in REDUCTIONS:
        raise ConfigError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ConfigError(f"label_smoothing must lie between 0 and 1, not {smoothing!r}")
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise DTypeError(f"target must hold the classes' numbers as integers, not {target.dtype}")
    if autocast_type(x) != autocast_type(weight) or weight.dtype not in _FLOATS:
        raise DTypeError(f"x and weight must have one float type of 16 bits or more, not {x.dtype} and {weight.dtype}")
    if weight.dim() != 2 or not len(weight) or x.shape != (*target.shape, weight.shape[1]):
        raise ShapeError(
            "x must be (..., width), weight (classes, width) and target (...), "
            f"but they are {tuple(x.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"bias must be ({len(weight)},), not {tuple(bias.shape)}")
    if any([each.device != x.device for each in (weight, target, x if bias is None else bias)]):
        raise DeviceError("x, weight, target and bias are on different devices: move them to one")


def _plain(setting: Setting, target: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """With all the logits, for higher derivatives, torch.func and tensor subclasses."""
    logits = linear(None, x.to(setting.dtype), weight.to(setting.dtype), bias).to(setting.wide) * setting.inner
    logits = setting.outer * logits.tanh() if setting.outer else logits
    options = {"ignore_index": setting.ignore_index, "label_smoothing": setting.smoothing}
    return nn.functional.cross_entropy(logits, target, reduction="none", **options)


def _losses(setting: Setting, target: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if internals.is_traced():
        from gemmery.torch import loss_operators  # Registering them would slow a first call that needs none.

        return loss_operators.losses(
            x.detach(), weight.detach(), None if bias is None else bias.detach(), target, *setting
        )
    return Head(setting, x, weight, bias, target).losses()


def _gradients(
    setting: Setting, target: Tensor, weights: Tensor, needed: Sequence[bool], given: Sequence[Tensor]
) -> Any:
    """The losses, and then the gradient of each input."""
    x, weight, bias, *_ = *given, None
    if internals.is_traced():
        from gemmery.torch import loss_operators

        losses, *found = loss_operators.gradients(x, weight, bias, target, weights, [*needed, False][:3], *setting)
    else:
        losses, *found = Head(setting, x, weight, bias, target).all_gradients(weights, [*needed, False])
    return losses, *[each if wanted else None for each, wanted in zip(found, needed, strict=False)]


def _computed_anew(ctx: Any, weights: Tensor, target: Tensor, given: Sequence[Tensor]) -> Any:
    if must_be_differentiable([weights]):
        return pulled_back(partial(_plain, ctx.setting, target), given, weights)
    return _gradients(ctx.setting, target, weights, ctx.needs_input_grad[-len(given) :], given)[1:]


class _Late(torch.autograd.Function):  # type: ignore[misc]
    """Computes the logits again in the backward pass, once each token's weight is known."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, target: Tensor, *given: Tensor) -> Any:
        ctx.setting = setting
        ctx.save_for_backward(target, *given)
        return _losses(setting, target, *given)

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> Any:
        target, *given = ctx.saved_tensors
        return None, None, *_computed_anew(ctx, of_losses, target, given)


class _Early(torch.autograd.Function):  # type: ignore[misc]
    """Computes the gradients in the forward pass, up to a factor. Only the first backward pass can use them."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, target: Tensor, share: Tensor, *given: Tensor) -> Any:
        """`share` is every token's weight. With none to count it is infinite, and the mean NaN, as in PyTorch."""
        x, weight, bias, *_ = *given, None
        ctx.setting, needed = setting, (*ctx.needs_input_grad[3:], False)
        losses, *ctx.pending = Head(setting, x, weight, bias, target).gradients(share, needed)
        ctx.save_for_backward(target, share, *given)
        return losses.sum() * share

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:
        (target, share, *given), pending, ctx.pending = ctx.saved_tensors, ctx.pending, None
        if pending is None or must_be_differentiable([factor]):
            del pending
            weights = (share.nan_to_num(posinf=0) * factor).expand(target.shape)
            return None, None, None, *_computed_anew(ctx, weights, target, given)
        of_x, of_weight, of_bias = pending
        of_x, of_bias = (None if each is None else each.mul_(factor) for each in (of_x, of_bias))
        return (None, None, None, of_x, of_weight(factor), of_bias)[: 3 + len(given)]


class _Traced(torch.autograd.Function):  # type: ignore[misc]
    """The same for a tracer, which must see all that is kept as tensors."""

    @staticmethod
    def forward(ctx: Any, setting: Setting, target: Tensor, share: Tensor, *given: Tensor) -> Any:
        losses, *found = _gradients(setting, target, share, [each.requires_grad for each in given], given)
        ctx.save_for_backward(*found)
        return losses.sum() * share

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:
        return None, None, None, *[None if each is None else each * factor for each in ctx.saved_tensors]
