"""A quantised weight as a module holds it: integer tensors, which no cast of the model touches, and what they mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.api.quantizing import dequantize, quantize
from gemmery.errors import ConfigError
from gemmery.lowbit.packing import pack
from gemmery.problem.coding import BAND_ROWS, INT4, LOW_BIT_FORMATS, MIDDLE, Coding
from gemmery.problem.operands import Block, LowBit, Scaled

VALUES, SCALE, ORDER, DIVISOR = "weight_bits", "scale_bits", "order", "divisor_bits"
GROUPS = (128, 64, 32)
"""Of int4, the best first."""
_INTEGERS = {2: torch.int16, 4: torch.int32}

PER_TENSOR, PER_ROW = (None, None), (1, None)


class Storage(NamedTuple):
    format: str
    """One of LOW_BIT_FORMATS, or the name of an 8-bit type."""
    rows: int
    columns: int
    block: Block
    """The rows and columns that share a scale, with None for all of them."""
    coding: Coding | None
    scale: torch.dtype | None
    """The type of a Scaled's scale, or of a LowBit's further factor."""
    ordered: bool = False

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of those that a product reads."""
        return VALUES, *[SCALE] * (self.scale is not None), *[ORDER] * self.ordered

    def operand(self, arrays: Sequence[Tensor]) -> Any:
        scale = None if self.scale is None else arrays[1].view(self.scale)
        if self.coding is None:
            return Scaled(arrays[0].view(getattr(torch, self.format)), scale)
        return LowBit(arrays[0], self.coding, self.rows, self.columns, scale, arrays[-1] if self.ordered else None)

    @property
    def has_halves(self) -> bool:
        """Whether each half of its rows is a weight by itself."""
        return not self.rows % (2 * (BAND_ROWS if self.coding else self.block[0] or 1))


class Packed(NamedTuple):
    storage: Storage
    arrays: dict[str, Tensor]
    """In NVFP4 they include DIVISOR, which is what is saved: the inverse of its inverse may be another number."""

    @property
    def operand(self) -> Any:
        return self.storage.operand([self.arrays[name] for name in self.storage.arrays])

    def dense(self, dtype: torch.dtype) -> Any:
        return dequantize(self.operand, dtype)

    def of_expert(self, index: int) -> Packed:
        return Packed(self.storage, {name: each[index] for name, each in self.arrays.items()})

    def to(self, device: Any, copy: bool = False) -> Packed:
        return Packed(self.storage, {name: each.to(device, copy=copy) for name, each in self.arrays.items()})


def of_scaled(values: Tensor, scale: Tensor, block: Block) -> Packed:
    format, (rows, columns) = str(values.dtype).removeprefix("torch."), values.shape
    scale = scale.reshape(1, 1) if block == PER_TENSOR else scale
    arrays = {VALUES: values.view(torch.uint8), SCALE: scale.view(_INTEGERS[scale.itemsize])}
    storage = Storage(format, rows, columns, block, None, scale.dtype)
    return Packed(storage, {name: each.detach().contiguous() for name, each in arrays.items()})


def of_low_bit(weight: LowBit, divisor: Tensor | None = None) -> Packed:
    """An NVFP4 weight's factor becomes the inverse of its divisor, so that it is the same after saving and loading."""
    arrays, coding = {VALUES: weight.data}, weight.coding
    if weight.scale is not None:
        divisor = (1 / weight.scale if divisor is None else divisor).float().reshape(1, 1)
        arrays |= {SCALE: (1 / divisor).view(torch.int32), DIVISOR: divisor.view(torch.int32)}
    if weight.order is not None:
        arrays[ORDER] = weight.order
    is_usual_group = coding.group in GROUPS and coding.group == weight.columns
    is_whole_row = coding.format == INT4 and coding.group >= weight.columns and not is_usual_group
    block = PER_ROW if is_whole_row else (1, coding.group)
    scale = None if weight.scale is None else torch.float32
    return Packed(Storage(coding.format, weight.rows, weight.columns, block, coding, scale, ORDER in arrays), arrays)


def quantized(weight: Tensor, format: str, block: Block, symmetric: bool = False) -> Packed:
    """Of one matrix, which may be on the meta device. `symmetric` leaves int4's zero points out."""
    weight = weight.detach()
    if format == INT4 and symmetric:
        return of_low_bit(_symmetric_int4(weight, block[1]))
    if format in LOW_BIT_FORMATS:
        coded: Any = quantize(weight, format, block=block if format == INT4 else None)
        return of_low_bit(coded)
    if weight.is_meta:
        counts = [-(-extent // (size or max(extent, 1))) for extent, size in zip(weight.shape, block, strict=True)]
        return of_scaled(weight.to(getattr(torch, format)), weight.new_empty(counts, dtype=torch.float32), block)
    found = quantize(weight, format, block=block)
    return of_scaled(found.values, found.scale, block)


def _symmetric_int4(weight: Tensor, group: int | None) -> LowBit:
    """`group` divides the columns."""
    groups, dtype = weight.float().unflatten(1, (-1, group or weight.shape[1])), weight.dtype
    dtype = dtype if dtype.itemsize == 2 else torch.float32
    scales = (groups.abs().amax(dim=-1) / (MIDDLE - 0.5)).clamp(min=torch.finfo(dtype).tiny).to(dtype)
    codes = (groups / scales[..., None]).round_().add_(MIDDLE).clamp_(0, 15).nan_to_num_().to(torch.uint8)
    return pack(codes.flatten(1), scales, None, INT4, group)


def stacked(experts: Iterable[tuple[str, Packed]], count: int) -> Packed:
    """Of `count` named matrices, only one of which is alive at a time."""
    whole = None
    for index, (name, (storage, arrays)) in enumerate(experts):
        whole = whole or Packed(storage, {key: each.new_empty(count, *each.shape) for key, each in arrays.items()})
        if storage != whole.storage:
            raise ConfigError(f"{name} is {described(storage)}, but the first expert's is {described(whole.storage)}")
        for key, each in arrays.items():
            whole.arrays[key][index] = each
    if whole is None:
        raise ConfigError("a layer with no experts cannot be quantised")
    return whole


def described(storage: Storage) -> str:
    coding = storage.coding
    more = " with zero points" * bool(coding and coding.zeros) + " in act-order" * storage.ordered
    scale = coding.scale if coding else storage.scale
    return f"{storage.format}{more}, with {scale} scales for blocks of {storage.block}"


def operands(storages: Sequence[Storage], tensors: Sequence[Tensor]) -> list[Any]:
    """The operands whose arrays come first among the tensors, and then the other tensors."""
    found, start = [], 0
    for storage in storages:
        found.append(storage.operand(tensors[start : start + len(storage.arrays)]))
        start += len(storage.arrays)
    return [*found, *tensors[start:]]


def halves(weight: Any) -> tuple[Any, Any]:
    """Of a matrix whose storage has them."""
    if type(weight) is LowBit:
        first, second = [replace(weight, data=each, rows=weight.rows // 2) for each in weight.data.chunk(2)]
        return first, second
    values, scales = weight.values.chunk(2), weight.scale.chunk(2)
    return Scaled(values[0], scales[0]), Scaled(values[1], scales[-1])


def with_one_order(gate: LowBit, up: LowBit) -> tuple[LowBit, LowBit]:
    """For two whose orders are equal. A product then permutes its input once."""
    return gate, LowBit(up.data, up.coding, up.rows, up.columns, up.scale, gate.order)
