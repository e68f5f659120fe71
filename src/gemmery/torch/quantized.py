"""The quantised linear layer, and the gated MLP of such layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gemmery.api.products import matmul
from gemmery.api.quantizing import dequantize, quantize
from gemmery.errors import ConfigError, ShapeError
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.autograd import needs_gradient
from gemmery.interop.torch.internals import is_transformed, may_be_hooked
from gemmery.interop.torch.replay import directly, repeated
from gemmery.interop.torch.tensors import PLAIN
from gemmery.problem.operands import Scaled
from gemmery.problem.problem import SCALE_BLOCK
from gemmery.torch import sharing
from gemmery.torch.activations import Activation, gate_function
from gemmery.torch.dequantized import dequantized
from gemmery.torch.foresight import Layer, look_ahead
from gemmery.torch.gating import hidden_of
from gemmery.torch.holder import HALVES, Holder, another_format, in_16_bits, read_like
from gemmery.torch.linear import Linear, affine, as_rows, can_multiply
from gemmery.torch.packed import PER_ROW, SCALE, VALUES, Packed, Storage, halves, operands, quantized, with_one_order
from gemmery.torch.saved_tensors import NAMES, Saved, written

_LARGEST_CODES = {"float8_e4m3fn": 0x7E, "float8_e5m2": 0x7B, "float8_e4m3fnuz": 0x7F, "float8_e5m2fnuz": 0x7F}


Setting = tuple[tuple[Storage, ...], Activation | None, bool, torch.dtype]


def _linear(setting: Setting, x: Any, *tensors: Tensor) -> Any:
    storages, activation, _, dense_type = setting
    if activation is None and not can_multiply(x, tensors[0]):
        weight, *bias = operands(storages, tensors)
        return nn.functional.linear(x, dequantize(weight, dense_type), *bias)
    look_ahead(x)
    return _product(setting, x, *tensors)


def _is_rounded(x: Tensor, *others: Tensor) -> bool:
    """Whether a layer that may round its input to fp8 does. That has no derivative, and few tokens do not repay it.

    A wider input takes a launch to be rounded either way.
    """
    if needs_gradient([x, *others]) or is_transformed([x, *others]):
        return False
    return autocast_type(x) not in HALVES or bool(x.numel() > sharing.FEW_TOKENS * x.shape[-1])


def _rounded(format: str, x: Tensor) -> list[Tensor]:
    rows = quantize(as_rows(x), format, block=PER_ROW)
    return [rows.values, rows.scale]


def _product(setting: Setting, x: Tensor, *tensors: Tensor) -> Any:
    storages, activation, quantizes_input, _ = setting
    if quantizes_input and _is_rounded(x, *tensors):
        return _rounded_product(setting, x, *_rounded(storages[0].format, x), *tensors)
    weight, *biases = operands(storages, tensors)
    return affine(in_16_bits(x), weight, biases[0] if biases else None, activation, autocast_type(x))


def _rounded_product(setting: Setting, x: Tensor, values: Tensor, scale: Tensor, *tensors: Tensor) -> Any:
    storages, activation, _, _ = setting
    weight, *biases = operands(storages, tensors)
    y = affine(Scaled(values, scale), weight, biases[0] if biases else None, activation, autocast_type(x))
    return y.reshape(*x.shape[:-1], storages[0].rows)


class QuantizedLinear(Holder, Linear):
    """A linear layer with a frozen weight of 4 or 8 bits. `convert` and `from_pretrained` make these.

    Its state dict has the layout of compressed-tensors. Reading `weight` gives a copy of the values, and assigning to
    it quantises anew.
    """

    quantizes_input = False
    """Whether each row of the input may be rounded to the weight's fp8 format on the way in."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise ConfigError("a QuantizedLinear is made from an nn.Linear, by convert(layer, quantize_to=...)")

    def forward(self, input: Tensor) -> Tensor:
        activation, bias, arrays = self.activation, self.bias, self.arrays()
        run = repeated if activation is None or type(activation) is str else directly
        setting = self.storages, activation, self.quantizes_input, self.dense_type
        if bias is not None:
            arrays.append(bias)
        if self.quantizes_input and sharing.is_shared(input) and _is_rounded(input, *arrays):
            look_ahead(input)
            copy = sharing.copy_of(input, _rounded, self.storages[0].format)
            return run(_rounded_product, setting, input, *copy, *arrays)
        return run(_linear, setting, input, *arrays)

    def described(self) -> Layer | None:
        setting = self.storages, self.activation, self.quantizes_input, self.dense_type
        tensors = self.arrays() if self.bias is None else [*self.arrays(), self.bias]
        layer = Layer(_product, setting, self.in_features, tensors, self.dense_type)
        return None if callable(self.activation) else layer

    @property
    def format(self) -> Any:
        """The type of an 8-bit weight, or the name of a 4-bit format."""
        storage = self.storages[0]
        return storage.format if storage.coding else getattr(torch, storage.format)

    @property
    def weight(self) -> Tensor:
        packed, dtype = self.held()[""], self.dense_type
        shape = self.out_features, self.in_features
        return dequantized(partial(packed.dense, dtype), shape, dtype, packed.arrays[VALUES].device)

    @property
    def weight_scale(self) -> Tensor:
        return self.saved()["weight_scale"]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)  # type: ignore[no-any-return]
        if not isinstance(value, Tensor) or value.dim() != 2:
            raise ShapeError("a quantised layer's weight can be replaced only by a matrix")
        own, value = self.storages[0], value.clone() if type(value) not in PLAIN else value
        self.hold({"": quantized(value, own.format, own.block)})
        self.out_features, self.in_features = value.shape

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"

    def saved(self) -> dict[str, Tensor]:
        return written(self.held()[""])

    def loaded(self, state: dict[str, Tensor], prefix: str) -> dict[str, Packed] | None:
        own = self.storages[0]
        tensors = {name: state.pop(prefix + name) for name in NAMES if prefix + name in state}
        if own.format in _LARGEST_CODES:
            tensors |= _of_earlier_file(state, prefix, own.format)
        return {"": read_like(Saved(prefix, tensors, own.rows, own.columns), own)} if tensors else None


_FORWARD = QuantizedLinear.forward


def _of_earlier_file(state: dict[str, Tensor], prefix: str, own: str) -> dict[str, Tensor]:
    """Those hold the buffers as they are, and do not name the format. But each row reaches its largest code."""
    found = {}
    if (bits := state.pop(prefix + VALUES, None)) is not None:
        if not bits.is_meta and bits.numel() and (largest := (bits & 0x7F).amax(dim=-1)).any():
            formats = [name for name, code in _LARGEST_CODES.items() if code == largest[largest > 0].median()]
            if formats and own not in formats:
                raise another_format(prefix, formats, own)
        found["weight"] = bits.view(getattr(torch, own))
    if (bits := state.pop(prefix + SCALE, None)) is not None:
        found["weight_scale"] = bits.view(torch.float32)
    return found


def _mlp(setting: tuple[tuple[Storage, ...], Activation, bool, bool], x: Tensor, *tensors: Tensor) -> Any:
    look_ahead(x)
    storages, activation, shares_order, quantizes_input = setting
    *first, down = operands(storages, tensors)
    pair = halves(first[0]) if len(first) == 1 else with_one_order(*first) if shares_order else first
    if quantizes_input and _is_rounded(x):

        def epilogue(g: Any, u: Any) -> Any:
            return quantize(gate_function(activation)(g, u), storages[-1].format, block=(1, SCALE_BLOCK))

        rows = Scaled(*_rounded(storages[0].format, x))
        hidden = matmul(rows, (pair[0].mT, pair[1].mT), epilogue=epilogue)
        return matmul(hidden, down.mT, out_dtype=autocast_type(x)).reshape(*x.shape[:-1], storages[-1].rows)
    return matmul(hidden_of(activation, in_16_bits(x), pair), down.mT, out_dtype=autocast_type(x))


def described_mlp(activation: Activation, layers: Sequence[Any]) -> Layer | None:
    """The layers are gate, up and down, or the first two as one. None if they must run one by one."""
    storages: tuple[Storage, ...] = ()
    arrays = []
    for layer in layers:
        if type(layer) is not QuantizedLinear or layer.quantizes_input != layers[0].quantizes_input:
            return None
        if layer._parameters["bias"] is not None or layer.activation is not None:
            return None
        storages += layer.storages
        arrays += layer.arrays()
    gate, up = layers[0], layers[-2]
    pairs = storages[0].has_halves if len(layers) == 2 else storages[0] == storages[1] and gate.orders == up.orders
    if not pairs or QuantizedLinear.forward is not _FORWARD or may_be_hooked(layers):
        return None
    setting = storages, activation, storages[0].ordered, gate.quantizes_input
    return Layer(_mlp, setting, gate.in_features, arrays, gate.dense_type)


def quantized_mlp(activation: Activation, x: Any, layers: Sequence[Any]) -> Any:
    """None if the layers must run one by one."""
    if (mlp := described_mlp(activation, layers)) is None or not can_multiply(x, mlp.weights[0]):
        return None
    return (repeated if type(activation) is str else directly)(_mlp, mlp.setting, x, *mlp.weights)
