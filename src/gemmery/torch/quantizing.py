"""Gives a model's layers quantised weights, one at a time, so that each dense one is freed before the next is made."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gemmery.errors import ConfigError
from gemmery.problem.coding import INT4, LOW_BIT_FORMATS
from gemmery.problem.dtypes import FP8, I8, dtype_of
from gemmery.problem.operands import Block
from gemmery.torch.packed import GROUPS, PER_ROW, Packed, quantized
from gemmery.torch.quantized import QuantizedLinear
from gemmery.torch.quantized_experts import Layout, QuantizedExperts, from_matrices, layout_of
from gemmery.torch.saved_config import owners_in, record_in_configs
from gemmery.torch.subclasses import become, joined_with


def checked_format(given: Any) -> str:
    if isinstance(given, str) and given.strip().lower() in LOW_BIT_FORMATS:
        return given.strip().lower()
    return dtype_of(given, "quantize_to", (*FP8, I8), LOW_BIT_FORMATS).name


def quantize_modules(model: nn.Module, layers: Sequence[Any], experts: Sequence[Any], format: str) -> None:
    """If it fails on the way, as for lack of memory, the model still works, and its config tells what it holds."""
    layouts = _layouts(model, experts)
    columns = {each.in_features for each in layers} | {size for x in layouts.values() for size in (x.width, x.hidden)}
    # Some readers of a saved model know one size of group, and most know no partial group.
    group = next(size for size in GROUPS if not any(each % size for each in columns if not each % GROUPS[-1]))

    def block(*sizes: int) -> Block:
        return (1, group) if format == INT4 and not any(each % group for each in sizes) else PER_ROW

    tied: dict[int, list[Any]] = {}
    for layer in layers:
        tied.setdefault(id(layer.weight), []).append(layer)
    try:
        for users in tied.values():
            with _weights_in_place(users[0]):
                dtype, packed = users[0].weight.dtype, quantized(users[0].weight, format, block(users[0].in_features))
            for layer in users:
                hold_in_linear(layer, packed, dtype, format.startswith("float8"))
        for module, layout in layouts.items():
            with _weights_in_place(module):
                dtype, weights = module.down_proj.dtype, _of_experts(module, layout, format, block(*layout[1:3]))
            hold_in_experts(module, layout, weights, dtype)
    finally:
        record_in_configs(model)


def _layouts(model: nn.Module, experts: Sequence[Any]) -> dict[Any, Layout]:
    layouts = {module: layout_of(module) for module in experts}
    if layouts and "transformers.integrations.moe" in sys.modules:
        from gemmery.torch.transformers_names import Names

        for owner in reversed(owners_in(model)):
            names = Names(owner)
            for path, module in owner.named_modules():
                if (layout := layouts.get(module)) and (found := names.of_experts(path, layout.has_gate)):
                    layouts[module] = layout._replace(names=found)
    return layouts


def _of_experts(module: Any, layout: Layout, format: str, block: Block) -> dict[str, Packed]:
    first, down = (getattr(module, name).detach() for name in layout.parameters)
    first, down = (first.mT, down.mT) if layout.is_transposed else (first, down)
    stacks = dict(zip(layout.slots, (*layout.split(first, 1), down), strict=True))
    symmetric = layout.names is not None  # transformers reads no zero points of experts.
    return from_matrices(layout, lambda slot, index: (slot, quantized(stacks[slot][index], format, block, symmetric)))


def hold_in_linear(layer: Any, packed: Packed, dtype: torch.dtype, quantizes_input: bool) -> None:
    del layer.weight
    become(layer, QuantizedLinear)
    layer.dense_type, layer.quantizes_input = dtype, quantizes_input
    layer.hold({"": packed})
    if quantizes_input and layer.bias is not None:
        layer.bias.requires_grad_(False)  # Or the layer would run in 16 bits whenever gradients are enabled.


def hold_in_experts(module: Any, layout: Layout, weights: dict[str, Packed], dtype: torch.dtype) -> None:
    for name in layout.parameters:
        delattr(module, name)
    own: type = type(module)
    become(module, joined_with(QuantizedExperts, own))
    module.dense_type, module.layout = dtype, layout
    module.hold(weights)


@contextlib.contextmanager
def _weights_in_place(layer: nn.Module) -> Iterator[None]:
    """accelerate keeps an offloaded weight on the meta device between calls, and its hook brings it back."""
    hook = getattr(layer, "_hf_hook", None)
    if hook is None or not any(each.is_meta for each in layer.parameters(recurse=False)):
        yield
        return
    if any(getattr(each, "offload_buffers", False) for each in getattr(hook, "hooks", [hook])):
        raise ConfigError("a quantised weight cannot be offloaded: offload this model without offload_buffers")
    hook.pre_forward(layer)
    try:
        yield
    finally:
        hook.post_forward(layer, None)
