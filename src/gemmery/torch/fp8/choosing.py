"""Which layers `train_in` takes. Output heads and routers keep their own types, since errors there count most."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from gemmery.errors import ConfigError, DTypeError
from gemmery.problem.dtypes import E4M3, dtype_of
from gemmery.torch.fp8.dense import Fp8Linear
from gemmery.torch.fp8.experts import IN_FP8
from gemmery.torch.subclasses import become

_HEADS = re.compile(r"(lm_|output_)?head|output|classifier|score|qa_outputs|embed_out")
_ROUTERS = re.compile(r"(.*_)?(gate|gating)|wg")
"""Beside experts. Elsewhere, a gate is part of an MLP."""


def check_format(train_in: Any, quantize_to: Any) -> None:
    try:
        dtype_of(train_in, "train_in", (E4M3,))
    except DTypeError:
        raise DTypeError(
            f"train_in must be {E4M3.name}, not {train_in!r}. To train in 16 bits, leave it out and use autocast"
        ) from None
    if quantize_to is not None:
        raise ConfigError(
            "give train_in or quantize_to, not both: train_in keeps the weights and trains them, and quantize_to "
            "freezes them. Train first, and then quantise"
        )


def _heads(model: nn.Module) -> Iterator[Any]:
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    for module in model.modules():
        if isinstance(module, nn.Linear) and id(module._parameters.get("weight")) in embeddings:
            yield module
        is_model = hasattr(type(module), "get_output_embeddings")
        if is_model:
            yield module.get_output_embeddings()
        if is_model or module is model:
            yield from (child for name, child in module.named_children() if _HEADS.fullmatch(name))


def _routers(model: nn.Module, experts: set[Any]) -> Iterator[nn.Module]:
    for module in model.modules():
        children = dict(module.named_children())
        counts = [len(each.down_proj) for each in children.values() if each in experts]
        counts += [len(each) for each in [children.get("experts")] if isinstance(each, nn.ModuleList | nn.ModuleDict)]
        for name, child in children.items():
            is_beside_experts = bool(counts) or "experts" in children
            looks_like_one = _ROUTERS.fullmatch(name) or getattr(child, "out_features", None) in counts
            if "router" in name or (is_beside_experts and looks_like_one):
                yield child


def train_in_fp8(model: nn.Module, layers: Sequence[Any], experts: Sequence[Any], kept: set[nn.Module]) -> None:
    """The layers and the experts have been converted. Those that are `kept` stay as they are."""
    apart = [each for each in (*_heads(model), *_routers(model, set(experts))) if isinstance(each, nn.Module)]
    kept = kept | {module for each in apart for module in each.modules()}
    for layer in layers:
        if layer not in kept:
            become(layer, Fp8Linear if isinstance(layer, nn.Linear) else _conv1d_class())
    for module in experts:
        if module not in kept:
            module._gemmery_products = IN_FP8


def _conv1d_class() -> type:
    from gemmery.torch.transformers_layers import Fp8Conv1D

    return Fp8Conv1D
