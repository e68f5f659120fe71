"""`summary`: how much of a model runs on gemmery, and why the rest does not."""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from gemmery.torch.fusion import is_fused
from gemmery.torch.gated import Experts
from gemmery.torch.holder import Holder
from gemmery.torch.linear import Linear
from gemmery.torch.packed import VALUES

SKIPPED = "_gemmery_skipped"
"""The attribute by which `convert` marks a layer that it was told to leave."""


class Row(NamedTuple):
    name: str
    """Of like modules, with * for their numbers."""
    kind: str
    modules: int
    parameters: int
    left_because: str | None


@dataclass(frozen=True, repr=False)
class Summary:
    rows: list[Row]
    share: float
    """The fraction of the matrix parameters, embeddings aside, that run on gemmery."""
    fused: int
    """How many of the model's own gated MLPs `convert` has fused."""

    def __repr__(self) -> str:
        table = Table("modules", "class", "count", "parameters", "runs on", box=None, pad_edge=False)
        for row in self.rows:
            where = f"PyTorch: {row.left_because}" if row.left_because else "gemmery"
            table.add_row(*map(Text, (row.name, row.kind, str(row.modules), f"{row.parameters:,}", where)))
        with (console := Console(width=200, color_system=None)).capture() as printed:
            console.print(table)
        fused = f"; fused gated MLPs: {self.fused}" * bool(self.fused)
        return f"{printed.get()}{self.share:.1%} of the matrix parameters run on gemmery{fused}"


def summary(model: nn.Module) -> Summary:
    """A printable table of the modules that hold matrices. A tied matrix counts once towards the share."""
    modules: Counter[tuple[str, str, str | None]] = Counter()
    parameters = modules.copy()
    sizes: dict[int, int] = {}
    ours: set[int] = set()
    for name, module in model.named_modules():
        matrices = {id(each): each.numel() for each in module.parameters(recurse=False) if each.dim() > 1}
        for storage, arrays in module.held().values() if isinstance(module, Holder) else ():
            matrices[id(arrays[VALUES])] = arrays[VALUES].shape[:-2].numel() * storage.rows * storage.columns
        if matrices and not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            key = re.sub(r"\b\d+\b", "*", name) or "(the model)", type(module).__name__, _left_because(module)
            modules[key] += 1
            parameters[key] += sum(matrices.values())
            sizes.update(matrices)
            ours.update(() if key[2] else matrices)
    rows = [Row(name, kind, count, parameters[name, kind, why], why) for (name, kind, why), count in modules.items()]
    share = sum(map(sizes.__getitem__, ours)) / (sum(sizes.values()) or 1)
    return Summary(rows, share, sum(map(is_fused, model.modules())))


def _left_because(module: nn.Module) -> str | None:
    if isinstance(module, Linear | Experts):
        return None
    convertible = type(module) is nn.Linear
    if convertible and module.weight.is_complex():
        return "complex layers are not converted"
    if "transformers" in sys.modules:
        from gemmery.torch import transformers_layers as layers

        if layers.runs_on_gemmery(module):
            return None
        convertible = convertible or layers.is_stock_conv1d(module) or layers.is_experts(module)
    if convertible:
        return "skipped" if getattr(module, SKIPPED, False) else "not converted"
    return "a subclass may compute something else" if isinstance(module, nn.Linear) else "gemmery has no such layer"
