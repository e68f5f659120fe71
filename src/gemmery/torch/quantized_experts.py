"""Experts with quantised weights: how they are held, run and saved.

Each has a stack of (N, K) matrices for the gate, the up and the down projection, or only for the last two. The state
dict has each expert's own layers, as checkpoints do. Only gpt-oss's MXFP4 keeps that model's stacked tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.errors import ConfigError
from gemmery.interop.torch.autocast import autocast_type
from gemmery.interop.torch.autograd import needs_gradient
from gemmery.interop.torch.internals import is_transformed
from gemmery.interop.torch.replay import directly, repeated
from gemmery.problem.coding import MXFP4
from gemmery.torch.activations import Gating
from gemmery.torch.dequantized import dequantized
from gemmery.torch.experts import plain_experts, routed_experts
from gemmery.torch.holder import Holder, in_16_bits, read_like
from gemmery.torch.linear import as_rows
from gemmery.torch.packed import VALUES, Packed, described, operands, stacked, with_one_order
from gemmery.torch.saved_tensors import NAMES, Saved, read, written

SLOTS = ("gate_", "up_", "down_")
USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")
MXFP4_GROUP = 32


class Layout(NamedTuple):
    """How a module of experts holds its dense weights, and what a checkpoint calls them."""

    experts: int
    width: int
    hidden: int
    has_gate: bool = True
    is_transposed: bool = False
    alternates: bool = False
    """Whether the gate's and the up projection's rows do."""
    names: tuple[str, ...] | None = None
    """Of one expert's layers, if transformers reads such layers for this model."""

    @property
    def parameters(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"

    @property
    def slots(self) -> dict[str, tuple[str, int, int]]:
        """Each with its name in a checkpoint, its rows and its columns."""
        first, shapes = 1 - self.has_gate, [(self.hidden, self.width)] * 2 + [(self.width, self.hidden)]
        parts = zip(SLOTS[first:], self.names or USUAL_NAMES[first:], shapes[first:], strict=True)
        return {slot: (name, *shape) for slot, name, shape in parts}

    def split(self, both: Tensor, dim: int) -> Sequence[Tensor]:
        """Into the gate's part and the up projection's. `dim` counts from the start."""
        if not self.has_gate:
            return [both]
        return both.unflatten(dim, (-1, 2)).unbind(dim + 1) if self.alternates else both.chunk(2, dim)  # type: ignore[no-any-return]

    def joined(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return torch.stack(parts, dim + 1).flatten(dim, dim + 1) if self.alternates else torch.cat(parts, dim)


def layout_of(module: Any) -> Layout:
    """Of ours or of transformers', before it is quantised."""
    is_transposed = getattr(module, "is_transposed", False)
    experts, width, hidden = (module.down_proj.mT if is_transposed else module.down_proj).shape
    alternates = not getattr(module, "is_concatenated", True)
    return Layout(experts, width, hidden, getattr(module, "has_gate", True), is_transposed, alternates)


def quantized_experts(setting: tuple[Any, ...], x: Tensor, ids: Tensor, weights: Tensor, *tensors: Tensor) -> Any:
    gating, storages, shares_order, layout = setting
    gate, up, down, *biases = operands(storages, tensors)
    inputs = [in_16_bits(as_rows(x)), as_rows(ids), as_rows(weights)]
    run = plain_experts if needs_gradient([*inputs, *biases]) or is_transformed([*inputs, *biases]) else routed_experts
    pair = with_one_order(gate, up) if shares_order else (gate, up)
    of_biases = [tuple(layout.split(biases[0], 1)), biases[1]] if biases else []
    return run(gating, *inputs, pair, down, *of_biases).reshape(x.shape).to(autocast_type(x))


class QuantizedExperts(Holder):
    """Joins the class of a module of experts. Reading one of its former parameters gives a copy of the values."""

    layout: Layout

    def hold(self, weights: dict[str, Packed]) -> None:
        if "gate_" in weights and (gate := weights["gate_"].storage) != (up := weights["up_"].storage):
            raise ConfigError(f"the experts' gate is {described(gate)}, but their up projection is {described(up)}")
        super().hold(weights)

    def gated(self, gating: Gating, repeats: bool, x: Tensor, ids: Tensor, weights: Tensor, *biases: Tensor) -> Any:
        """`repeats` says whether `gating` fixes what it computes."""
        run = repeated if repeats else directly
        return run(quantized_experts, self.setting(gating), x, ids, weights, *self.arrays(), *biases)

    def setting(self, gating: Gating) -> tuple[Any, ...]:
        return gating, self.storages, self.storages[0].ordered and self.orders[0] == self.orders[1], self.layout

    def __getattr__(self, name: str) -> Any:
        layout = self.__dict__.get("layout")
        if layout is None or name not in layout.parameters:
            return super().__getattr__(name)
        *first, down = self.held().values()
        parts, dtype = [down] if name == "down_proj" else first, self.dense_type
        sizes = len(parts) * parts[0].storage.rows, parts[0].storage.columns

        def dense() -> Tensor:
            found = layout.joined([each.dense(dtype) for each in parts], 1)
            return found.mT if layout.is_transposed else found

        shape = layout.experts, *(sizes[::-1] if layout.is_transposed else sizes)
        return dequantized(dense, shape, dtype, down.arrays[VALUES].device)

    @property
    def saves_blocks(self) -> bool:
        """Whether the state dict is gpt-oss's."""
        return self.layout.alternates and all(x.format == MXFP4 and not x.columns % MXFP4_GROUP for x in self.storages)

    def saved(self) -> dict[str, Tensor]:
        layout = self.layout
        each = [[written(packed.of_expert(e)) for e in range(layout.experts)] for packed in self.held().values()]
        if not self.saves_blocks:
            return {
                f"{index}.{name}.{key}": tensor
                for (name, _, _), experts in zip(layout.slots.values(), each, strict=True)
                for index, tensors in enumerate(experts)
                for key, tensor in tensors.items()
            }
        found: dict[str, Tensor] = {}
        for name, parts in zip(layout.parameters, (each[:-1], each[-1:]), strict=True):
            pairs, scales = (
                layout.joined([torch.stack([tensors[key] for tensors in part]) for part in parts], 1)
                for key in ("weight_packed", "weight_scale")
            )
            found |= {f"{name}_blocks": pairs.unflatten(-1, (-1, MXFP4_GROUP // 2)), f"{name}_scales": scales}
        return found

    def loaded(self, state: dict[str, Tensor], prefix: str) -> dict[str, Packed] | None:
        layout, own = self.layout, dict(zip(self._slots, self.storages, strict=True))
        if self.saves_blocks:
            tensors = {name: state.pop(prefix + name) for name in block_names(layout) if prefix + name in state}
            return from_blocks(layout, prefix, tensors) if tensors else None
        for name in layout.parameters:
            if prefix + name in state:
                raise ConfigError(f"{prefix}{name} is not quantised, but this layer holds {self.storages[0].format}")
        if not any(key.startswith(prefix) and key[len(prefix) :][:1].isdigit() for key in state):
            return None

        def matrix(slot: str, index: int) -> tuple[str, Packed]:
            name, rows, columns = layout.slots[slot]
            stem = f"{prefix}{index}.{name}."
            tensors = {key: state.pop(stem + key) for key in NAMES if stem + key in state}
            return f"{stem}weight", read_like(Saved(stem, tensors, rows, columns), own[slot])

        return from_matrices(layout, matrix)


def from_matrices(layout: Layout, matrix: Callable[[str, int], tuple[str, Packed]]) -> dict[str, Packed]:
    """`matrix` gives a slot's named weight of one expert."""
    count = layout.experts
    return {slot: stacked((matrix(slot, index) for index in range(count)), count) for slot in layout.slots}


def block_names(layout: Layout) -> list[str]:
    return [f"{name}_{kind}" for name in layout.parameters for kind in ("blocks", "scales")]


def from_blocks(layout: Layout, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Packed]:
    """From gpt-oss's tensors."""
    parts: dict[str, tuple[Tensor, Tensor]] = {}
    *first, down = layout.slots
    for name, slots in zip(layout.parameters, (first, [down]), strict=True):
        _, rows, columns = layout.slots[slots[0]]
        saved, shape = Saved(prefix, tensors, len(slots) * rows, columns), (layout.experts, len(slots) * rows)
        blocks = saved.take(f"{name}_blocks", [torch.uint8], (*shape, columns // MXFP4_GROUP, MXFP4_GROUP // 2))
        scales = saved.take(f"{name}_scales", [torch.uint8], (*shape, columns // MXFP4_GROUP))
        pieces = [layout.split(each, 1) if len(slots) > 1 else [each] for each in (blocks.flatten(-2), scales)]
        parts.update(zip(slots, zip(*pieces, strict=True), strict=True))

    def matrix(slot: str, index: int) -> tuple[str, Packed]:
        own = {"weight_packed": parts[slot][0][index], "weight_scale": parts[slot][1][index]}
        return prefix, read(Saved(prefix, own, *layout.slots[slot][1:]), MXFP4)

    return from_matrices(layout, matrix)
