"""The linear layer and the gated MLP that train in fp8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gemmery.errors import ShapeError
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.routines import elementwise
from gemmery.torch import sharing
from gemmery.torch.activations import Activation, activation_function
from gemmery.torch.foresight import Layer, look_ahead
from gemmery.torch.fp8 import passes
from gemmery.torch.fp8.copies import FORMAT, Copies, arrays_of, copies_of, operands_of
from gemmery.torch.fp8.passes import Setting, are_ordinary, is_needed, setting_of
from gemmery.torch.fp8.rows import AllRows
from gemmery.torch.linear import Linear, are_bare, as_rows, linear

_ALL = AllRows()


def _linear_forward(setting: Setting, x: Tensor, weight: Tensor, *rest: Tensor) -> Any:
    """The rest are any bias, and then any copies of x that another layer has made."""
    learns, given = setting.weights[0].needed, rest[setting.extra is not None :]
    copies = Copies(*operands_of(given, (True, learns))) if given else copies_of(x, learns)
    return passes.linear_forward(setting, _ALL, copies, weight, None if setting.extra is None else rest[0])


def _linear_backward(setting: Setting, *tensors: Tensor) -> list[Any]:
    return passes.linear_backward(setting, _ALL, tensors[:-1], tensors[-1])


def _shared_backward(setting: Setting, *tensors: Tensor) -> list[Any]:
    return [*_linear_backward(setting, *tensors), *[None] * (4 if setting.weights[0].needed else 2)]


_LINEAR = passes.passes_of(_linear_forward, _linear_backward)
_SHARED = passes.passes_of(_linear_forward, _shared_backward)


def _checked_rows(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(f"this layer takes an input of (..., {weight.shape[-1]}), not {tuple(x.shape)}")
    return as_rows(x)


def _product(activation: Activation | None, x: Tensor, weight: Tensor, *rest: Tensor) -> Any:
    """Always in fp8. A rehearsal calls it on meta tensors. A copy is two arrays, so an odd one is the bias."""
    setting = setting_of(None, x, [weight], rest[0] if len(rest) % 2 else None)
    y = passes.run(_SHARED if len(rest) > 1 else _LINEAR, setting, [_checked_rows(x, weight), weight, *rest])
    y = y if activation is None else elementwise(activation_function(activation), [y], out_dtype=y.dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


def fp8_linear(activation: Activation | None, x: Any, weight: Any, *rest: Any) -> Any:
    if not are_ordinary(x, weight, *rest):
        return linear(activation, x, weight, *rest[: len(rest) % 2])
    look_ahead(x)
    return _product(activation, x, weight, *rest)


def _copy_arrays(transposed: bool, x: Tensor) -> list[Tensor]:
    return arrays_of(*copies_of(as_rows(x.detach()), transposed))


class Fp8Linear(Linear):
    """`convert(train_in=...)` makes these."""

    quantizes_input = True

    def forward(self, input: Tensor) -> Tensor:
        activation, weight, bias = self.activation, self.weight, self.bias
        rest = [] if bias is None else [bias]
        if sharing.is_shared(input):
            rest += sharing.copy_of(input, _copy_arrays, is_needed(weight))
        return (directly if callable(activation) else repeated)(fp8_linear, activation, input, weight, *rest)

    def described(self) -> Layer | None:
        weights = [self.weight] if self.bias is None else [self.weight, self.bias]
        return None if callable(self.activation) else Layer(_product, self.activation, self.in_features, weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, train_in={FORMAT}"


_FORWARD = Fp8Linear.forward


def _mlp_forward(setting: Setting, x: Tensor, *weights: Tensor) -> Any:
    return passes.gated_forward(setting, _ALL, copies_of(x, passes.learns_first(setting)), weights)


def _mlp_backward(setting: Setting, *tensors: Tensor) -> list[Any]:
    dy = _ALL.copies(tensors[-1], passes.needs_hidden_gradient(setting), setting.weights[-1].needed)
    return passes.gated_backward(setting, _ALL, tensors[:-1], dy)[:-1]


_MLP = passes.passes_of(_mlp_forward, _mlp_backward)


def _mlp(activation: Activation, x: Tensor, *given: Tensor) -> Any:
    look_ahead(x)
    weights = passes.with_whole_blocks(given)
    y = passes.run(_MLP, setting_of(activation, x, weights), [_checked_rows(x, given[0]), *weights])
    return y.view(*x.shape[:-1], given[-1].shape[0])


def described_fp8_mlp(activation: Activation, layers: Sequence[Any]) -> Layer | None:
    """The layers are gate, up and down, or the first two as one. None if they must run one by one."""
    if not are_bare(layers, Fp8Linear, _FORWARD):
        return None
    return Layer(_mlp, activation, layers[0].in_features, [layer.weight for layer in layers])


def fp8_mlp(activation: Activation, x: Any, layers: Sequence[Any]) -> Any:
    """None if the layers must run one by one."""
    if (mlp := described_fp8_mlp(activation, layers)) is None or not are_ordinary(x, *mlp.weights):
        return None
    return (directly if callable(activation) else repeated)(_mlp, activation, x, *mlp.weights)
