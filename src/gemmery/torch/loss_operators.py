"""The passes of the loss as custom ops, so that a tracer does not unroll their chunks or copy their buffers."""

import torch
from torch import Tensor

from gemmery.interop.torch.flops import count_flops
from gemmery.torch.loss_passes import Head, Setting


@torch.library.custom_op("gemmery::cross_entropy", mutates_args=())  # type: ignore[untyped-decorator]
def losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
    ignore_index: int, smoothing: float, inner: float, outer: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    with torch.no_grad():
        return Head(Setting(ignore_index, smoothing, inner, outer, dtype), x, weight, bias, target).losses()


@torch.library.custom_op("gemmery::cross_entropy_gradients", mutates_args=())  # type: ignore[untyped-decorator]
def gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, weights: Tensor, needed: list[bool],
    ignore_index: int, smoothing: float, inner: float, outer: float, dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """The losses first. A gradient that is not needed is empty."""
    with torch.no_grad():
        head = Head(Setting(ignore_index, smoothing, inner, outer, dtype), x, weight, bias, target)
        return [x.new_empty(0) if each is None else each for each in head.all_gradients(weights, needed)]


def _fake_losses(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.promote_types(x.dtype, torch.float32))


def _fake_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, weights: Tensor, needed: list[bool], *_: object
) -> list[Tensor]:
    found = [x.new_empty(x.shape), weight.new_empty(weight.shape), weights.new_empty(weight.shape[0])]
    return [_fake_losses(x), *(each if wanted else x.new_empty(0) for each, wanted in zip(found, needed, strict=True))]


def _flops(x: Tensor, weight: Tensor, *rest: object, out_val: object) -> int:
    needed = rest[3] if isinstance(rest[3], list) else []
    return int(2 * x.shape[0] * weight.numel() * (1 + sum(needed[:2])))


count_flops(torch.ops.gemmery.cross_entropy, _flops)
count_flops(torch.ops.gemmery.cross_entropy_gradients, _flops)
losses.register_fake(_fake_losses)
gradients.register_fake(_fake_gradients)
